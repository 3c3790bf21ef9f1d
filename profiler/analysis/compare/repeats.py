"""The runs of one configuration on one engine version, taken together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from profiler.analysis.compare.asked import Asked, asked_of, identity
from profiler.analysis.compare.capacity import capacity_of
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.search import LIMIT
from profiler.core.thresholds import CAPACITY
from profiler.core.units import GIB


@dataclass(frozen=True)
class Repeats:
    asked: Asked
    records: Sequence[Record]

    @property
    def version(self) -> str | None:
        return self.records[0].engine_version

    @cached_property
    def variant(self) -> str:
        return _variant(self.asked, self.records[0])

    @property
    def started(self) -> list[Record]:
        return [each for each in self.records if each.outcome is Outcome.OK]

    @property
    def sized(self) -> Sequence[Record]:
        """Those whose figures count: the ones that started, if any did."""
        return self.started or self.records

    @cached_property
    def typical(self) -> Record:
        """The one of median capacity. It is a real run, so its figures add up."""
        if len(self.records) == 1:
            return self.records[0]
        known = [each for each in self.sized if capacity_of(each)] or self.sized
        ordered = sorted(known, key=lambda each: figure_of(each, CAPACITY) or 0)
        return ordered[(len(ordered) - 1) // 2]

    def values(self, figure: str) -> list[float]:
        return [value for each in self.sized if (value := figure_of(each, figure)) is not None]

    def median(self, figure: str) -> float | None:
        return median_low(values) if (values := self.values(figure)) else None

    def spread(self, figure: str) -> float:
        values = self.values(figure) if len(self.records) > 1 else []
        return max(values) - min(values) if values else 0

    def in_cache_state(self, state: str) -> "Repeats":
        """Without the starts that were in another state. Failures stay."""
        kept = (r for r in self.records if r.compile_cache == state or r.outcome is not Outcome.OK)
        return Repeats(self.asked, list(kept))


def figure_of(record: Record, figure: str) -> float | None:
    if figure == CAPACITY:
        return capacity.tokens if (capacity := capacity_of(record)) else None
    if figure == LIMIT:
        return record.search.limit if record.search else None
    value: float | None = getattr(record.observed, figure)
    return value


def _variant(asked: Asked, record: Record) -> str:
    """A log may hide its settings and its GPU, but starts on other budgets are no repeats."""
    sizes = (
        () if record.made_by == "run" else (record.observed.budget_bytes, record.gpu_total_bytes)
    )
    return " ".join([identity(asked), *(f"{(size or 0) / GIB:.1f}" for size in sizes if size)])


def group_repeats(records: Iterable[Record]) -> list[Repeats]:
    groups: dict[tuple[str, str | None], tuple[Asked, list[Record]]] = {}
    for record in records:
        if record.search and not record.search.conclusion:
            continue  # a try on the way to a limit
        asked = asked_of(record)
        groups.setdefault((_variant(asked, record), record.engine_version), (asked, []))[1].append(
            record
        )
    return [Repeats(*group) for group in groups.values()]


def in_like_cache_state(base: Repeats, new: Repeats) -> tuple[Repeats, Repeats]:
    """The first repeat often compiles, and its smaller pool is no noise."""
    old, now = ({each.compile_cache for each in side.started} for side in (base, new))
    shared = next((state for state in ("warm", "cold") if state in old & now), None)
    if shared and len(old | now) > 1:
        return base.in_cache_state(shared), new.in_cache_state(shared)
    return _warm_if_mixed(base, old), _warm_if_mixed(new, now)


def _warm_if_mixed(side: Repeats, states: set[str | None]) -> Repeats:
    return side.in_cache_state("warm") if {"warm", "cold"} <= states else side
