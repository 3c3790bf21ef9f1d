"""Each configuration's figures over versions or dates, and where they stepped."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from profiler.analysis.compare.causes import ROUNDING_BYTES
from profiler.analysis.compare.gate import Comparison, compare_repeats
from profiler.analysis.compare.pairing import Asked, Repeats, group_repeats, release_order, run_key
from profiler.analysis.compare.status import Status
from profiler.core.build import build_labels
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY, parse_thresholds
from profiler.core.units import MIB
from profiler.store import Found

_STEPS = parse_thresholds(
    {
        CAPACITY: "0.1%",
        "budget": "0.1%",
        "weights": "0.1%",
        "activation": "1%",
        "non_torch": "1%",
        "cuda_graph": "5%",
        "device_peak": "2%",
    }
)
FIGURES = tuple(_STEPS)


class Point(NamedTuple):
    label: str
    repeats: Repeats
    change: Comparison | None
    """From the point before."""
    stepped: tuple[str, ...]
    """The figures that moved, and `outcome` if that did."""


class History(NamedTuple):
    asked: Asked
    points: Sequence[Point]


class _Entry(NamedTuple):
    group: str
    repeats: Repeats

    @property
    def time(self) -> datetime | None:
        return self.repeats.records[0].started_at


def histories(found: Sequence[Found], order: str | None = None) -> list[History]:
    """`order` is `version` or `date`. By default it is dates where a version recurs."""
    by_group: dict[str, list[Record]] = defaultdict(list)
    for each in found:
        if each.record.model != "unknown" and each.record.outcome.is_result:
            by_group[each.group].append(each.record)
    series: dict[str, list[_Entry]] = defaultdict(list)
    for group, records in by_group.items():
        for repeats in group_repeats(records):
            series[run_key(repeats.asked)].append(_Entry(group, repeats))
    return [_history(entries, order) for entries in series.values() if _is_a_series(entries)]


def _is_a_series(entries: Sequence[_Entry]) -> bool:
    """Two starts in one set and version differ in something that their logs do not show."""
    return 1 < len(entries) == len({(each.group, each.repeats.build) for each in entries})


def _history(entries: list[_Entry], order: str | None) -> History:
    recurs = len({each.repeats.build for each in entries}) < len(entries)
    entries.sort(key=lambda each: each.time.timestamp() if each.time else 0)
    by_date = order == "date" or (order is None and recurs)
    if not by_date:
        entries.sort(key=lambda each: release_order(each.repeats.version))
    labels = _labels(entries, with_dates=by_date or recurs)
    points = [Point(labels[0], entries[0].repeats, None, ())]
    for label, (earlier, later) in zip(labels[1:], pairwise(entries), strict=True):
        change = compare_repeats(earlier.repeats, later.repeats, _STEPS)
        points.append(Point(label, later.repeats, change, _stepped(change)))
    return History(entries[0].repeats.asked, points)


def _labels(entries: Sequence[_Entry], with_dates: bool) -> list[str]:
    versions = build_labels([each.repeats.build for each in entries])
    if not with_dates:
        return versions
    for pattern in ("%Y-%m-%d", "%Y-%m-%d %H:%M", None):
        labels = [
            f"{each.time.strftime(pattern) if each.time and pattern else each.group} ({version})"
            for each, version in zip(entries, versions, strict=True)
        ]
        if len(set(labels)) == len(labels):
            break
    return labels


def _stepped(change: Comparison) -> tuple[str, ...]:
    assert change.base is not None
    base, new = change.base.typical, change.subject.typical
    moved = [
        name
        for name, each in change.changes.items()
        if each.change and each.status is not Status.UNCHANGED
        if name == CAPACITY or abs(each.change) > _least_step(name, base, new)
    ]
    return (*moved, *(["outcome"] if base.outcome is not new.outcome else []))


def _least_step(figure: str, *records: Record) -> float:
    """Rounding alone can move a logged figure by its last digit."""
    is_exact = all(each.is_unrounded(figure) for each in records)
    return MIB if is_exact else ROUNDING_BYTES
