"""The changes that are worth trying after each failure, of those that the set-up has."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from profiler.analysis.diagnose.facts import LATE_FAILURES, POOL_FAILURES, Facts
from profiler.core.figures import Outcome
from profiler.core.units import GIB

LENGTH, SEQS, TOKENS = "max_model_len", "max_num_seqs", "max_num_batched_tokens"
SHARE, FIXED_POOL, RANKS = "gpu_memory_utilization", "kv_cache_memory_bytes", "tensor_parallel_size"

_HIGHEST_PERCENT = 95
"""vLLM's context and graphs need the rest."""
_LOWEST_PERCENT = 10
_MOST_RANKS = 16
_AMPERE = 8.0
_LENGTH_STEP = 256
_QUANTIZATIONS = {
    "vllm": ("fp8", "bitsandbytes"),
    "tgi": ("eetq", "bitsandbytes"),
    "transformers": ("bitsandbytes-8bit", "bitsandbytes"),
}


class Lever(NamedTuple):
    setting: str
    verb: str
    values: Sequence[Any]
    """The least drastic first. There are none where the present value is unknown."""


def levers_for(facts: Facts) -> list[Lever]:
    outcome = facts.outcome
    if outcome is Outcome.INVALID_SETTINGS:
        return [*_other_ranks(facts), shorter_context(facts)]
    if outcome is Outcome.INSUFFICIENT_FREE_MEMORY:
        return [*_smaller_share(facts)]
    if outcome is Outcome.OOM_LOAD:
        return [*_lifted_cap(facts), *_lighter_weights(facts)]
    if facts.engine == "transformers":
        batch = _halved(facts, SEQS, 1), shorter_context(facts)
        return [*_no_graphs(facts), *batch, *_lighter_weights(facts)]
    if outcome in POOL_FAILURES:
        return [
            *_larger_pool(facts),
            shorter_context(facts),
            *_smaller_steps(facts),
            *_fp8_cache(facts),
            *(_no_graphs(facts) if facts.engine == "vllm" and facts.is_at_least("0.20") else ()),
            *_lighter_weights(facts),
        ]
    if outcome in LATE_FAILURES:
        return [*_smaller_pool(facts), *_smaller_steps(facts), *_no_graphs(facts)]
    is_chunked = facts.settings.get("enable_chunked_prefill") and facts.engine == "vllm"
    return [
        *_lifted_cap(facts),
        *_smaller_steps(facts),
        *([] if is_chunked else [shorter_context(facts)]),
        *_no_compilation(facts),
        *_lighter_weights(facts),
    ]


def shorter_context(facts: Facts) -> Lever:
    below = facts.settings.get(LENGTH, 0) - 1
    return Lever(LENGTH, "Lower", range(below - below % _LENGTH_STEP, 0, -_LENGTH_STEP))


def _halved(facts: Facts, setting: str, least: int) -> Lever:
    now = facts.settings.get(setting, 0)
    powers = (2**power for power in reversed(range(now.bit_length())))
    return Lever(setting, "Lower", [each for each in powers if least <= each < now])


def _smaller_steps(facts: Facts) -> Iterator[Lever]:
    if facts.on_cpu:
        return
    if facts.engine == "vllm" or facts.outcome in LATE_FAILURES:
        yield _halved(facts, SEQS, 8)
    can_split = facts.settings.get("enable_chunked_prefill", facts.is_at_least("0.8"))
    if facts.outcome is not Outcome.OOM_GRAPH_CAPTURE and (can_split or facts.engine == "tgi"):
        yield _halved(facts, TOKENS, 512)


def _percents(facts: Facts, verb: str, last: int) -> Iterator[Lever]:
    now, step = facts.settings.get(SHARE), 1 if verb == "Raise" else -1
    shares = [n / 100 for n in range(round(100 * now) + step, last + step, step)] if now else []
    if not facts.on_cpu and (shares or now is None):
        yield Lever(SHARE, verb, shares)


def _smaller_share(facts: Facts) -> Iterator[Lever]:
    return _percents(facts, "Lower", _LOWEST_PERCENT)


def _lifted_cap(facts: Facts) -> Iterator[Lever]:
    """TGI's fraction also caps what it may allocate, and is 1 unless it is set."""
    if facts.engine == "tgi" and SHARE in facts.settings:
        yield from _percents(facts, "Raise", 100)


def _larger_pool(facts: Facts) -> Iterator[Lever]:
    now = facts.settings.get(FIXED_POOL, 0)
    if facts.engine == "tgi":
        yield from _lifted_cap(facts)
    elif "num_gpu_blocks_override" in facts.settings:
        blocks = facts.settings["num_gpu_blocks_override"]
        yield Lever("num_gpu_blocks_override", "Raise", [blocks * 2**n for n in range(1, 16)])
    elif now or (facts.on_cpu and facts.is_at_least("0.34")):
        sizes = (step * 2**power for power in range(23, 38) for step in (2, 3))
        yield Lever(FIXED_POOL, "Raise" if now else "Set", [n for n in sizes if n > now])
    elif SHARE in facts.settings or not facts.is_at_least("0.34"):  # which defaults to all of it
        yield from _percents(facts, "Raise", _HIGHEST_PERCENT)


def _smaller_pool(facts: Facts) -> Iterator[Lever]:
    if now := facts.settings.get(FIXED_POOL):
        step = GIB // 2
        yield Lever(FIXED_POOL, "Lower", range((now - 1) // step * step, 0, -step)[:400])
    elif facts.engine == "vllm":  # TGI's fraction would lower its cap along with its pool
        yield from _smaller_share(facts)


def _fp8_cache(facts: Facts) -> Iterator[Lever]:
    is_wide = facts.settings.get("kv_cache_dtype", "auto") in ("auto", "float16", "bfloat16")
    has_it = facts.engine == "vllm" or facts.is_at_least("2.4")
    if is_wide and has_it and not facts.on_cpu and (facts.capability or _AMPERE) >= _AMPERE:
        yield Lever("kv_cache_dtype", "Set", ["fp8"])


def _is_eager(facts: Facts) -> bool:
    return facts.on_cpu or facts.settings.get("enforce_eager", False)


def _no_graphs(facts: Facts) -> Iterator[Lever]:
    if _is_eager(facts) or facts.settings.get("cudagraph_mode") == "NONE":
        return
    if facts.engine == "vllm" and not facts.is_at_least("0.10.1"):
        yield Lever("enforce_eager", "Set", [True])
    elif facts.engine != "transformers" or facts.outcome is Outcome.OOM_GRAPH_CAPTURE:
        yield Lever("cudagraph_mode", "Set", ["NONE"])


def _no_compilation(facts: Facts) -> Iterator[Lever]:
    if facts.engine == "vllm" and facts.is_at_least("0.8") and not _is_eager(facts):
        yield Lever("enforce_eager", "Set", [True])


def _lighter_weights(facts: Facts) -> Iterator[Lever]:
    if facts.settings.get("dtype") == "float32":
        has_bfloat16 = facts.on_cpu or (facts.capability or 0) >= _AMPERE
        yield Lever("dtype", "Set", ["bfloat16" if has_bfloat16 else "float16"])
    if facts.on_cpu:
        return
    if facts.engine != "transformers":
        yield Lever(RANKS, "Raise", range(facts.settings.get(RANKS, 1) + 1, _MOST_RANKS + 1))
    if not facts.is_quantized:
        yield Lever("quantization", "Set", _QUANTIZATIONS.get(facts.engine, ()))


def _other_ranks(facts: Facts) -> Iterator[Lever]:
    if (now := facts.settings.get(RANKS, 1)) > 1:
        yield Lever(RANKS, "Lower", range(min(now - 1, _MOST_RANKS), 0, -1))
        yield Lever(RANKS, "Raise", range(now + 1, _MOST_RANKS + 1))
