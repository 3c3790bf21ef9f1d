"""Finds the smallest value of each adjustment that makes the start fit, and describes it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, Literal

from profiler.analysis.diagnose.checks import CorrectedModel, context_after_making_room, would_start
from profiler.core.diagnosis import Remedy
from profiler.core.figures import Outcome
from profiler.engines.base.fixes import (
    LATE_FAILURES,
    Adjustment,
    Facts,
    Fixes,
    as_typed,
    shorter_context,
    split_variables,
)

_Changes = dict[str, Any]

SHORTEST_USEFUL_CONTEXT = 2048
_POOL_SIZES = ("gpu_memory_utilization", "kv_cache_memory_bytes")


def remedies_by_model(corrected: CorrectedModel) -> Iterator[Remedy]:
    facts, fixes = corrected.facts, corrected.model.fixes
    context = shorter_context(facts)

    def search(adjustment: Adjustment, base: _Changes) -> _Changes | None:
        return _first(
            facts, fixes, adjustment, lambda each: corrected.would_start(base | each), base
        )

    needs_more, aimed = search(context, {}) is None, list(fixes.for_the_cause(facts))
    for adjustment in fixes.adjustments(facts):
        found = search(adjustment, {})
        if found is None and needs_more and adjustment.setting != "max_model_len":
            # Once the change lets it get further, the context may be what does not fit.
            pairs = (
                search(context, fixes.whole_change(facts, adjustment.setting, value))
                for value in _values_to_pair(adjustment, facts)
            )
            useful = (
                each for each in pairs if each and each["max_model_len"] >= SHORTEST_USEFUL_CONTEXT
            )
            found = next(useful, None)
        may_help = adjustment in aimed or (
            facts.outcome in LATE_FAILURES and adjustment.setting not in _POOL_SIZES
        )
        if found is not None:
            yield _remedy(fixes, adjustment, found, "model")
        elif may_help and adjustment.values:  # but by less than the margin
            remedy = direction(facts, fixes, adjustment)
            if not remedy.settings or corrected.model.starts(remedy.settings):
                yield remedy


def remedies_by_figures(facts: Facts, fixes: Fixes) -> Iterator[Remedy]:
    for adjustment in fixes.adjustments(facts):
        setting, values = adjustment.setting, adjustment.values

        def check(value: Any, setting: str = setting) -> bool | None:
            return would_start(facts, fixes, setting, value)

        if found := _first(facts, fixes, adjustment, lambda each: check(next(iter(each.values())))):
            yield _remedy(fixes, adjustment, found, "figures")
        elif facts.outcome is not Outcome.INVALID_SETTINGS and (
            any(
                check(value) is None for value in (values if setting in _POOL_SIZES else values[:1])
            )
            if values
            else setting not in facts.settings and check(1) is None
        ):
            yield direction(facts, fixes, adjustment)
        elif facts.outcome in LATE_FAILURES and setting in _POOL_SIZES:
            yield from _with_a_shorter_context(facts, fixes, adjustment)


def _with_a_shorter_context(facts: Facts, fixes: Fixes, smaller: Adjustment) -> Iterator[Remedy]:
    for value in smaller.values:
        length = context_after_making_room(facts, smaller.setting, value) or 0
        if length >= SHORTEST_USEFUL_CONTEXT:
            changes = {smaller.setting: value} | fixes.whole_change(facts, "max_model_len", length)
            yield _remedy(fixes, smaller, changes, None)
            return


def _first(
    facts: Facts,
    fixes: Fixes,
    adjustment: Adjustment,
    works: Callable[[_Changes], bool | None],
    base: _Changes | None = None,
) -> _Changes | None:
    def changes(value: Any) -> _Changes:
        return fixes.whole_change(facts, adjustment.setting, value)

    values = adjustment.values
    if adjustment.setting == "max_model_len":
        index = bisect_left(values, True, key=lambda each: bool(works(changes(each))))
        found = changes(values[index]) if index < len(values) else None
    else:
        found = next(filter(works, map(changes, values)), None)
    return found and (base or {}) | found


def _values_to_pair(adjustment: Adjustment, facts: Facts) -> list[Any]:
    """The values to pair with a shorter context: of a fine scale, the one that helps it most."""
    values = [] if adjustment.setting.startswith("env.") else list(adjustment.values)
    if facts.outcome in LATE_FAILURES:
        return values if adjustment.setting in _POOL_SIZES else []
    return (
        values[-1:]
        if (adjustment.setting, adjustment.verb) == ("gpu_memory_utilization", "Raise")
        else values
    )


def _remedy(
    fixes: Fixes,
    adjustment: Adjustment,
    changes: _Changes,
    checked_by: Literal["model", "figures"] | None,
) -> Remedy:
    clauses = []
    for name, value in changes.items():
        verb = adjustment.verb.lower() if name == adjustment.setting else "lower"
        if value is None:
            clauses.append(f"remove {fixes.option(name)}")
        elif name == "quantization" and value in fixes.checkpoints:
            clauses.append(f"use {fixes.checkpoints[value]}")
        else:
            clauses.append(f"{verb} {fixes.option(name)} to {fixes.new_value(name, value)}")
    text = ", ".join(filter(None, (adjustment.condition, " and ".join(clauses))))
    settings, env = split_variables(changes)
    text = f"{text[0].upper()}{text[1:]}."
    return Remedy(text=text, settings=settings, env=env, checked_by=checked_by)


def direction(facts: Facts, fixes: Fixes, adjustment: Adjustment) -> Remedy:
    """The advice for an adjustment whose value cannot be worked out, or that has only one."""
    if adjustment.setting == "quantization":
        return Remedy(text="Use quantized weights, unless they are already.")
    if adjustment.verb in ("Set", "Remove") and len(adjustment.values) == 1:
        changes = fixes.whole_change(facts, adjustment.setting, adjustment.values[0])
        return _remedy(fixes, adjustment, changes, None)
    now = facts.settings.get(adjustment.setting)
    since = f" from {as_typed(adjustment.setting, now)}" if now else ""
    return Remedy(text=f"{adjustment.verb} {fixes.option(adjustment.setting)}{since}.")
