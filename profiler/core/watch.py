"""The readings that `attach` takes of a running server over time."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from statistics import median

from profiler.core.value_types import Data

_MOST_MOMENTS_KEPT = 300


class Moment(Data):
    time_s: float
    kv_usage: float | None = None
    """From 0 to 1."""
    running: int | None = None
    preemptions: int | None = None
    """The count since the server started."""
    gpu_bytes: tuple[int | None, ...] = ()
    """The memory in use on each of its GPUs, by all processes."""


class Watch(Data):
    duration_s: float
    readings: int
    missed_readings: int
    median_kv_usage: float | None
    peak_running: int | None
    preemptions: int | None
    """The count during the watch."""
    preemptions_before: int | None
    timeline: tuple[Moment, ...]
    """A long watch is thinned to the moment with the highest KV use in each interval."""

    @classmethod
    def of(cls, moments: Sequence[Moment], missed: int) -> "Watch":
        usage = [each.kv_usage for each in moments if each.kv_usage is not None]
        running = [each.running for each in moments if each.running is not None]
        counts = _preemption_counts(moments)
        stride = ceil(len(moments) / _MOST_MOMENTS_KEPT) or 1
        stretches = (moments[start : start + stride] for start in range(0, len(moments), stride))
        is_countable = len(counts) > 1 and not counter_fell(moments)
        return cls(
            duration_s=moments[-1].time_s if moments else 0,
            readings=len(moments),
            missed_readings=missed,
            median_kv_usage=median(usage) if usage else None,
            peak_running=max(running, default=None),
            preemptions=counts[-1] - counts[0] if is_countable else None,
            preemptions_before=counts[0] if counts else None,
            timeline=tuple(max(each, key=_fullness) for each in stretches),
        )


def counter_fell(moments: Sequence[Moment]) -> bool:
    return any(later < earlier for earlier, later in pairwise(_preemption_counts(moments)))


def _preemption_counts(moments: Sequence[Moment]) -> list[int]:
    return [each.preemptions for each in moments if each.preemptions is not None]


def _fullness(moment: Moment) -> tuple[float, int]:
    return moment.kv_usage or 0, moment.running or 0
