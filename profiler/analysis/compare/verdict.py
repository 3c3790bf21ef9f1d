"""Judges one configuration against its base."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from profiler.analysis.compare.capacity import like_capacities
from profiler.analysis.compare.causes import (
    LOG_STEP_BYTES,
    Shifts,
    Split,
    shifts_between,
    split_change,
)
from profiler.analysis.compare.differences import Difference, differences_between
from profiler.analysis.compare.repeats import Repeats, in_like_cache_state
from profiler.core.figures import Outcome
from profiler.core.search import LIMIT
from profiler.core.thresholds import CAPACITY, HIGHER_IS_BETTER, Threshold

_MOST_NOISE_IN_LOGS = 0.02
"""Logs that hide settings may not be repeats at all, so their spread excuses little."""


class Status(StrEnum):
    REGRESSED = "regressed"
    REMOVED = "removed"
    IMPROVED = "improved"
    ADDED = "added"
    UNCHANGED = "unchanged"


class Movement(NamedTuple):
    """One figure, against its threshold."""

    figure: str
    base: float | None
    new: float | None
    noise: float
    threshold: Threshold

    @property
    def change(self) -> float | None:
        return None if self.base is None or self.new is None else self.new - self.base

    @property
    def status(self) -> Status:
        if self.base is None:
            return Status.UNCHANGED
        if self.change is None:  # a figure that went missing must not pass
            return Status.REGRESSED
        if abs(self.change) <= max(self.noise, self.threshold.allowance(self.base)) * (1 + 1e-9):
            return Status.UNCHANGED
        is_better = (self.change > 0) == (self.figure in (LIMIT, *HIGHER_IS_BETTER))
        return Status.IMPROVED if is_better else Status.REGRESSED


@dataclass(frozen=True)
class Comparison:
    status: Status
    base: Repeats | None
    new: Repeats | None
    movements: Mapping[str, Movement] = field(default_factory=dict)
    split: Split = Split({})  # noqa: RUF009
    shifts: Shifts = Shifts({})  # noqa: RUF009
    differences: tuple[Difference, ...] = ()

    @property
    def subject(self) -> Repeats:
        subject = self.new or self.base
        assert subject is not None
        return subject

    @property
    def capacity(self) -> Movement | None:
        return self.movements.get(CAPACITY)

    @property
    def token_change(self) -> int | None:
        change = self.capacity.change if self.capacity else None
        return None if change is None else round(change)


def compare_repeats(base: Repeats, new: Repeats, thresholds: Mapping[str, Threshold]) -> Comparison:
    """`thresholds` has one for capacity."""
    if _was_skipped(new):
        return Comparison(Status.UNCHANGED if _was_skipped(base) else Status.REMOVED, base, new)
    by_outcome = _by_outcome(base, new)
    base, new = in_like_cache_state(base, new)
    old, now = base.typical, new.typical
    shifts = shifts_between(old, now)
    movements, split = {}, Split({})
    if _has_figures(base) and _has_figures(new):
        movements = {name: _movement(name, base, new, each) for name, each in thresholds.items()}
        if old.search and now.search:
            limit = _movement(LIMIT, base, new, thresholds[CAPACITY])
            doubts = (each.doubt for each in (old.search, now.search))
            movements[LIMIT] = limit._replace(noise=max(limit.noise, *doubts))
        before, after = like_capacities(old, now)
        movements[CAPACITY] = movements[CAPACITY]._replace(
            base=before and before.tokens,
            new=after and after.tokens,
            noise=max(movements[CAPACITY].noise, *(c.resolution for c in (before, after) if c), 0),
        )
        if before and after:
            split = split_change(old, now, before, after, shifts)
    found = {by_outcome, *(each.status for each in movements.values())}
    status = next(each for each in Status if each in found)
    differences = tuple(differences_between(base, new))
    return Comparison(status, base, new, movements, split, shifts, differences)


def _was_skipped(side: Repeats) -> bool:
    return all(each.outcome is Outcome.SKIPPED for each in side.records)


def _has_figures(side: Repeats) -> bool:
    """A log that was cut short may still state the pool."""
    is_cut = side.typical.outcome is Outcome.INCOMPLETE
    return bool(side.started) or (is_cut and bool(side.values(CAPACITY)))


def _by_outcome(base: Repeats, new: Repeats) -> Status:
    told = [each for each in base.records if each.outcome.is_result]
    if not told:  # the base broke or was cut short, which says nothing of its settings
        if _has_figures(base):
            return Status.UNCHANGED if _has_figures(new) else Status.REGRESSED
        return Status.ADDED
    if not base.started and not any(each.outcome.is_result for each in new.records):
        return Status.REMOVED
    tried = [each for each in new.records if each.outcome is not Outcome.SKIPPED]
    gain = len(new.started) / len(tried) - len(base.started) / len(told)
    return Status.UNCHANGED if not gain else Status.IMPROVED if gain > 0 else Status.REGRESSED


def _movement(figure: str, base: Repeats, new: Repeats, threshold: Threshold) -> Movement:
    # Only half for the new side, or starts that have turned erratic would excuse themselves.
    noise = max(base.spread(figure), new.spread(figure) / 2)
    if any(side.typical.assumed_settings for side in (base, new)):
        noise = min(noise, _MOST_NOISE_IN_LOGS * abs(base.median(figure) or 0))
    witnesses = {each.typical.sources.get(figure) for each in (base, new)}
    if figure.endswith("_bytes") and "log" in witnesses and len(witnesses) > 1:
        noise = max(noise, LOG_STEP_BYTES)
    return Movement(figure, base.median(figure), new.median(figure), noise, threshold)
