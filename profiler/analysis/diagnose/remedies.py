"""Searches each lever for the smallest change that makes the start fit, and words it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, Literal

from profiler.analysis.diagnose import by_figures
from profiler.analysis.diagnose.by_model import Trial
from profiler.analysis.diagnose.facts import LATE_FAILURES, Facts
from profiler.analysis.diagnose.levers import (
    FIXED_POOL,
    LENGTH,
    RANKS,
    SEQS,
    SHARE,
    TOKENS,
    Lever,
    levers_for,
    shorter_context,
)
from profiler.core.diagnosis import Remedy
from profiler.core.figures import Outcome
from profiler.core.units import GIB, MIB

_Changes = dict[str, Any]

_TGI_FLAGS = {
    LENGTH: "--max-total-tokens",
    TOKENS: "--max-batch-prefill-tokens",
    SEQS: "--max-batch-size",
    SHARE: "--cuda-memory-fraction",
    RANKS: "--num-shard",
    "kv_cache_dtype": "--kv-cache-dtype",
    "cudagraph_mode": "--cuda-graphs",
    "quantization": "--quantize",
    "dtype": "--dtype",
}
_TGI_VALUES = {"fp8": "fp8_e4m3fn", "NONE": "0", "bitsandbytes": "bitsandbytes-nf4"}
# Some releases quantize only once all the weights are on the GPU, so vLLM is given a checkpoint.
_VLLM_CHECKPOINTS = {"fp8": "an 8-bit checkpoint", "bitsandbytes": "a 4-bit checkpoint"}
_SHORTEST_USEFUL_CONTEXT = 2048
_POOL_SIZES = (SHARE, FIXED_POOL)


def remedies_by_model(trial: Trial) -> Iterator[Remedy]:
    facts = trial.facts
    context = shorter_context(facts)

    def search(lever: Lever, base: _Changes) -> _Changes | None:
        value = _first(lever, lambda value: trial.would_start(base | _changes(facts, lever, value)))
        return None if value is None else base | _changes(facts, lever, value)

    needs_more = search(context, {}) is None
    for lever in levers_for(facts):
        found = search(lever, {})
        if found is None and needs_more and lever.setting != LENGTH:
            # Once the change lets it get further, the context may be what does not fit.
            pairs = (search(context, {lever.setting: value}) for value in _few_of(lever, facts))
            useful = (each for each in pairs if each and each[LENGTH] >= _SHORTEST_USEFUL_CONTEXT)
            found = next(useful, None)
        if found is not None:
            yield _remedy(facts, lever, found, "model")
        elif facts.outcome in LATE_FAILURES and lever.values and lever.setting not in _POOL_SIZES:
            yield _direction(facts, lever)  # it helps, but by less than the margin


def remedies_by_figures(facts: Facts) -> Iterator[Remedy]:
    for lever in levers_for(facts):

        def verdict(value: Any, setting: str = lever.setting) -> bool | None:
            return by_figures.would_start(facts, setting, value)

        if (value := _first(lever, verdict)) is not None:
            yield _remedy(facts, lever, _changes(facts, lever, value), "figures")
        elif facts.outcome is not Outcome.INVALID_SETTINGS and (
            verdict(lever.values[0]) is None
            if lever.values
            else lever.setting not in facts.settings and verdict(1) is None
        ):
            yield _direction(facts, lever)


def _first(lever: Lever, works: Callable[[Any], bool | None]) -> Any:
    if lever.setting != LENGTH:
        return next(filter(works, lever.values), None)
    index = bisect_left(lever.values, True, key=lambda value: bool(works(value)))
    return lever.values[index] if index < len(lever.values) else None


def _few_of(lever: Lever, facts: Facts) -> list[Any]:
    """The values to pair with a shorter context: of a fine scale, the one that helps it most."""
    values = list(lever.values)
    if facts.outcome in LATE_FAILURES:
        return values if lever.setting in _POOL_SIZES else []
    return values[-1:] if (lever.setting, lever.verb) == (SHARE, "Raise") else values


def _changes(facts: Facts, lever: Lever, value: Any) -> _Changes:
    """A step that must take a whole prompt shrinks along with the context."""
    settings = facts.settings
    is_tied = facts.engine == "tgi" or settings.get("enable_chunked_prefill") is False
    if lever.setting == LENGTH and is_tied and settings.get(TOKENS, 0) > value:
        return {LENGTH: value, TOKENS: value}
    return {lever.setting: value}


def _remedy(
    facts: Facts, lever: Lever, changes: _Changes, checked_by: Literal["model", "figures"] | None
) -> Remedy:
    clauses, settings = [], dict(changes)
    for name, value in changes.items():
        if name == "quantization" and facts.engine == "vllm":
            clauses.append(f"use {_VLLM_CHECKPOINTS[settings.pop(name)]}")
            continue
        verb = lever.verb if name == lever.setting else "lower"
        clauses.append(f"{verb.lower()} {_spelled(facts, name)} to {_shown(facts, name, value)}")
        if name == LENGTH and facts.engine == "tgi":
            clauses[-1] += f" (with --max-input-tokens {value - 1})"
    text = " and ".join(clauses)
    return Remedy(text=f"{text[0].upper()}{text[1:]}.", settings=settings, checked_by=checked_by)


def _direction(facts: Facts, lever: Lever) -> Remedy:
    if lever.setting == "quantization":
        return Remedy(text="Use quantized weights, unless they are already.")
    if lever.verb == "Set" and len(lever.values) == 1:
        return _remedy(facts, lever, {lever.setting: lever.values[0]}, None)
    now = facts.settings.get(lever.setting)
    since = f" from {_shown(facts, lever.setting, now)}" if now else ""
    return Remedy(text=f"{lever.verb} {_spelled(facts, lever.setting)}{since}.")


def _spelled(facts: Facts, setting: str) -> str:
    return _TGI_FLAGS.get(setting, setting) if facts.engine == "tgi" else setting


def _shown(facts: Facts, setting: str, value: Any) -> str:
    """As it would be typed."""
    if setting == FIXED_POOL and not value % MIB:
        return f"{value // MIB}M" if value % GIB else f"{value // GIB}G"
    text = "true" if value is True else str(value)
    return _TGI_VALUES.get(text, text) if facts.engine == "tgi" else text
