"""The changes that are worth trying after each way in which vLLM fails."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from profiler.core.diagnosis import FailureCause
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.engines.base import fixes
from profiler.engines.base.fixes import POOL_FAILURES, Adjustment, Facts, Fixes
from profiler.engines.vllm.command_line import flags_of, given_arguments, without_flags
from profiler.engines.vllm.drafter import LOOKUP_METHODS
from profiler.engines.vllm.features import NO_FEATURES, SPECULATION_FLAGS, Features, features_in

_DRAFTER = "speculative_config"
_GRAPH_ESTIMATE = "env.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
_POOL_STEP_BYTES = GIB // 2
_HIGHEST_PERCENT = 95
"""The CUDA context and the graphs need the rest."""


class VllmFixes(Fixes):
    quantizations = ("fp8", "bitsandbytes")
    # Some releases quantize only once all the weights are on the GPU.
    checkpoints: Mapping[str, str] = {
        "fp8": "an FP8 checkpoint",
        "bitsandbytes": "a 4-bit bitsandbytes checkpoint",
    }

    def chunks_prefill_by_default(self, facts: Facts) -> bool:
        return facts.is_at_least("0.8")

    def has_pool_in_place(self, facts: Facts) -> bool:
        """An extensible pool has a block or two until the warm-up is over."""
        is_early = facts.outcome is Outcome.OOM_GRAPH_CAPTURE or (
            facts.outcome is Outcome.OOM_WARMUP and facts.pool is None
        )
        is_extensible = facts.accounting.subtracts_graphs and not facts.has_fixed_pool
        return super().has_pool_in_place(facts) and not (is_extensible and is_early)

    def for_the_cause(self, facts: Facts) -> Iterator[Adjustment]:
        if facts.details.cause is FailureCause.DRAFTER:
            yield from _no_drafter(facts)
        if facts.details.cause is FailureCause.MEDIA_ENCODER:
            yield from _less_media(facts)

    def lighter_weights(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _less_media(facts)
        yield from _no_drafter(facts)
        yield from super().lighter_weights(facts)

    def whole_change(self, facts: Facts, setting: str, value: Any) -> dict[str, Any]:
        if setting != _DRAFTER:
            return super().whole_change(facts, setting, value)
        given = (path[0] for path, _ in given_arguments(_flags(facts)))
        names = [name for name in given if name in (_DRAFTER, *SPECULATION_FLAGS)]
        return dict.fromkeys(names or [_DRAFTER])

    def apply(self, request: Request, changes: Mapping[str, Any]) -> Request:
        rest = without_flags(request.extra_args, changes)
        return super().apply(request.replace(extra_args=rest), changes)

    def option(self, setting: str) -> str:
        return f"the drafter ({setting})" if setting == _DRAFTER else super().option(setting)

    def after_profile_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from self._smaller_steps(facts)
        if not facts.settings.get("enable_chunked_prefill"):
            yield fixes.shorter_context(facts)
        if facts.is_at_least("0.8") and not facts.is_eager:  # compiling has a peak of its own
            yield Adjustment("enforce_eager", "Set", [True])
        yield from self.lighter_weights(facts)

    def after_pool_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _larger_pool(facts)
        is_budgeted = "kv_cache_memory_bytes" not in facts.settings and facts.has_graphs
        accounting = facts.accounting
        if is_budgeted and accounting.subtracts_graph_estimate and not accounting.subtracts_graphs:
            yield Adjustment(_GRAPH_ESTIMATE, "Set", ["0"])
        yield fixes.shorter_context(facts)
        yield from self._smaller_steps(facts)
        yield from fixes.fp8_cache(facts)
        if facts.is_at_least("0.20"):  # from then on, the graphs come out of the budget
            yield from fixes.no_graphs(facts)
        yield from self.lighter_weights(facts)

    def after_late_failure(self, facts: Facts) -> Iterator[Adjustment]:
        if self.has_pool_in_place(facts):
            yield from _smaller_pool(facts)
        yield from self._smaller_steps(facts)
        if facts.is_at_least("0.10.1"):
            yield from fixes.no_graphs(facts)
        elif facts.has_graphs:
            yield Adjustment("enforce_eager", "Set", [True])
        if not self.has_pool_in_place(facts):  # a pool would only grow into what this frees
            yield from self.lighter_weights(facts)

    def other_advice(self, facts: Facts) -> Iterator[str]:
        if facts.details.cause is FailureCause.MEDIA_ENCODER:
            yield "To go on serving images, allow smaller ones: max_pixels in mm_processor_kwargs."
        has_pool_setting = facts.is_at_least("0.34") or "kv_cache_memory_bytes" in facts.settings
        if facts.on_cpu and facts.outcome in POOL_FAILURES and not has_pool_setting:
            yield "Set VLLM_CPU_KVCACHE_SPACE to the pool's size in GiB."

    def _smaller_steps(self, facts: Facts) -> Iterator[Adjustment]:
        if not facts.on_cpu:
            yield fixes.fewer_sequences(facts)
            if facts.outcome is not Outcome.OOM_GRAPH_CAPTURE and self.chunks_prefill(facts):
                yield fixes.fewer_batched_tokens(facts)


def _flags(facts: Facts) -> tuple[str, ...]:
    return *flags_of(facts.other_settings), *facts.extra_args


def _features(facts: Facts) -> Features:
    with suppress(InputError):
        return features_in(_flags(facts))
    return NO_FEATURES


def _no_drafter(facts: Facts) -> Iterator[Adjustment]:
    speculation = _features(facts).speculative_config
    has_weights = speculation is not None and speculation.method not in LOOKUP_METHODS
    if has_weights or facts.details.cause is FailureCause.DRAFTER:
        yield Adjustment(_DRAFTER, "Remove", [None])


def _less_media(facts: Facts) -> Iterator[Adjustment]:
    """The profile run encodes the largest item that the limits allow, which is often a video."""
    is_cause = facts.details.cause is FailureCause.MEDIA_ENCODER
    features, media = _features(facts), facts.media or ("image", "video") * is_cause
    if not features.takes_any(media):
        return
    limits = {
        each.modality: each.model_dump(exclude={"modality"}, exclude_unset=True)
        for each in features.limit_mm_per_prompt
    }
    limits = {name: v["count"] if v.keys() == {"count"} else v for name, v in limits.items()}
    if "video" in facts.media and features.takes_any(["video"]):
        without_video = [limits | {"video": 0}]
        yield Adjustment("limit_mm_per_prompt", "Set", without_video, "If you send no video")
    if facts.is_at_least("0.16"):
        yield Adjustment("language_model_only", "Set", [True], "If you send only text")
    else:
        nothing = [limits | dict.fromkeys(media, 0)]
        yield Adjustment("limit_mm_per_prompt", "Set", nothing, "If you send only text")


def _larger_pool(facts: Facts) -> Iterator[Adjustment]:
    settings = facts.settings
    size = settings.get("kv_cache_memory_bytes", 0)
    if blocks := settings.get("num_gpu_blocks_override"):
        yield Adjustment("num_gpu_blocks_override", "Raise", [blocks * 2**n for n in range(1, 16)])
    elif size or (facts.on_cpu and facts.is_at_least("0.34")):
        sizes = {step * 2**power for power in range(23, 38) for step in (2, 3)}
        sizes.add(((facts.request or 0) // _POOL_STEP_BYTES + 2) * _POOL_STEP_BYTES)
        larger = sorted(each for each in sizes if each > size)
        yield Adjustment("kv_cache_memory_bytes", "Raise" if size else "Set", larger)
    elif "gpu_memory_utilization" in settings or not facts.is_at_least("0.34"):  # its default is 1
        yield from fixes.higher_utilization(facts, _HIGHEST_PERCENT)


def _smaller_pool(facts: Facts) -> Iterator[Adjustment]:
    if size := facts.settings.get("kv_cache_memory_bytes"):
        step = _POOL_STEP_BYTES
        smaller = range((size - 1) // step * step, 0, -step)[:400]
        yield Adjustment("kv_cache_memory_bytes", "Lower", smaller)
    else:
        yield from fixes.lower_utilization(facts)
