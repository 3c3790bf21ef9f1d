"""Finds the smallest value of each adjustment that makes the start fit, and describes it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, Literal

from profiler.analysis.diagnose.checks import CorrectedModel, would_start
from profiler.core.diagnosis import Remedy
from profiler.core.figures import Outcome
from profiler.engines.base.fixes import (
    LATE_FAILURES,
    Adjustment,
    Facts,
    Fixes,
    as_typed,
    shorter_context,
)

_Changes = dict[str, Any]

_SHORTEST_USEFUL_CONTEXT = 2048
_POOL_SIZES = ("gpu_memory_utilization", "kv_cache_memory_bytes")


def remedies_by_model(corrected: CorrectedModel) -> Iterator[Remedy]:
    facts, fixes = corrected.facts, corrected.model.fixes
    context = shorter_context(facts)

    def search(adjustment: Adjustment, base: _Changes) -> _Changes | None:
        value = _first(
            adjustment,
            lambda value: corrected.would_start(base | _changes(facts, fixes, adjustment, value)),
        )
        return None if value is None else base | _changes(facts, fixes, adjustment, value)

    needs_more = search(context, {}) is None
    for adjustment in fixes.adjustments(facts):
        found = search(adjustment, {})
        if found is None and needs_more and adjustment.setting != "max_model_len":
            # Once the change lets it get further, the context may be what does not fit.
            pairs = (
                search(context, {adjustment.setting: value})
                for value in _values_to_pair(adjustment, facts)
            )
            useful = (
                each for each in pairs if each and each["max_model_len"] >= _SHORTEST_USEFUL_CONTEXT
            )
            found = next(useful, None)
        if found is not None:
            yield _remedy(fixes, adjustment, found, "model")
        elif (
            facts.outcome in LATE_FAILURES
            and adjustment.values
            and adjustment.setting not in _POOL_SIZES
        ):
            yield _direction(facts, fixes, adjustment)  # it helps, but by less than the margin


def remedies_by_figures(facts: Facts, fixes: Fixes) -> Iterator[Remedy]:
    for adjustment in fixes.adjustments(facts):

        def check(value: Any, setting: str = adjustment.setting) -> bool | None:
            return would_start(facts, fixes, setting, value)

        if (value := _first(adjustment, check)) is not None:
            yield _remedy(fixes, adjustment, _changes(facts, fixes, adjustment, value), "figures")
        elif facts.outcome is not Outcome.INVALID_SETTINGS and (
            check(adjustment.values[0]) is None
            if adjustment.values
            else adjustment.setting not in facts.settings and check(1) is None
        ):
            yield _direction(facts, fixes, adjustment)


def _first(adjustment: Adjustment, works: Callable[[Any], bool | None]) -> Any:
    if adjustment.setting != "max_model_len":
        return next(filter(works, adjustment.values), None)
    index = bisect_left(adjustment.values, True, key=lambda value: bool(works(value)))
    return adjustment.values[index] if index < len(adjustment.values) else None


def _values_to_pair(adjustment: Adjustment, facts: Facts) -> list[Any]:
    """The values to pair with a shorter context: of a fine scale, the one that helps it most."""
    values = list(adjustment.values)
    if facts.outcome in LATE_FAILURES:
        return values if adjustment.setting in _POOL_SIZES else []
    return (
        values[-1:]
        if (adjustment.setting, adjustment.verb) == ("gpu_memory_utilization", "Raise")
        else values
    )


def _changes(facts: Facts, fixes: Fixes, adjustment: Adjustment, value: Any) -> _Changes:
    """A step that must take a whole prompt shrinks along with the context."""
    settings = facts.settings
    is_tied = fixes.prefill_follows_context(facts)
    if (
        adjustment.setting == "max_model_len"
        and is_tied
        and settings.get("max_num_batched_tokens", 0) > value
    ):
        return {"max_model_len": value, "max_num_batched_tokens": value}
    return {adjustment.setting: value}


def _remedy(
    fixes: Fixes,
    adjustment: Adjustment,
    changes: _Changes,
    checked_by: Literal["model", "figures"] | None,
) -> Remedy:
    clauses, settings = [], dict(changes)
    for name, value in changes.items():
        if name == "quantization" and value in fixes.checkpoints:
            clauses.append(f"use {fixes.checkpoints[settings.pop(name)]}")
            continue
        verb = adjustment.verb if name == adjustment.setting else "lower"
        clauses.append(f"{verb.lower()} {fixes.option(name)} to {fixes.new_value(name, value)}")
    text = " and ".join(clauses)
    return Remedy(text=f"{text[0].upper()}{text[1:]}.", settings=settings, checked_by=checked_by)


def _direction(facts: Facts, fixes: Fixes, adjustment: Adjustment) -> Remedy:
    if adjustment.setting == "quantization":
        return Remedy(text="Use quantized weights, unless they are already.")
    if adjustment.verb == "Set" and len(adjustment.values) == 1:
        return _remedy(fixes, adjustment, {adjustment.setting: adjustment.values[0]}, None)
    now = facts.settings.get(adjustment.setting)
    since = f" from {as_typed(adjustment.setting, now)}" if now else ""
    return Remedy(text=f"{adjustment.verb} {fixes.option(adjustment.setting)}{since}.")
