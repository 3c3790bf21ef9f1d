"""Memory samples, cut into the phases of a run."""

from collections.abc import Sequence
from itertools import pairwise

from profiler.core.evidence import Mark
from profiler.core.figures import Phase, RankFigures
from profiler.core.record import PhaseMemory
from profiler.core.samples import Series


def split_into_phases(
    series: Series, baseline_bytes: int, marks: Sequence[Mark], duration_s: float
) -> tuple[PhaseMemory, ...]:
    def above_baseline(reading: int | None) -> int | None:
        return None if reading is None else reading - baseline_bytes

    times = [*(mark.time_s for mark in marks), duration_s]
    phases = [None, *(mark.phase for mark in marks), None]
    borders = [
        above_baseline(_reading_at_border(series, time_s, left, entered))
        for time_s, left, entered in zip(times, phases, phases[1:], strict=False)
    ]

    def peak(index: int) -> int | None:
        inside = above_baseline(series.peak(times[index], times[index + 1]))
        readings = (inside, borders[index], borders[index + 1])
        return max((reading for reading in readings if reading is not None), default=None)

    return tuple(
        PhaseMemory(
            phase=mark.phase,
            start_s=times[index],
            end_s=times[index + 1],
            start_bytes=borders[index],
            end_bytes=borders[index + 1],
            peak_bytes=peak(index),
        )
        for index, mark in enumerate(marks)
    )


def _reading_at_border(
    series: Series, time_s: float, left: Phase | None, entered: Phase | None
) -> int | None:
    """A log line falls between two samples; take the one that keeps a step in its own phase."""
    before, after = series.before(time_s), series.after(time_s)
    if left is Phase.KV_ALLOCATION:
        return after  # the pool is allocated, and torch's cache emptied, just before the line
    if left is Phase.GRAPH_CAPTURE and before is not None and after is not None:
        return min(before, after)  # the cache is emptied just before it, and refilled just after
    return after if left is None else before


def sampled_figures(rank: int, phases: Sequence[PhaseMemory]) -> RankFigures:
    def last_step(wanted: Phase) -> int | None:
        # A phase that ended in a crash shows the fall to zero, and not a step.
        whole = [
            phase
            for phase, following in pairwise(phases)
            if phase.phase is wanted and following.phase is not Phase.SHUTDOWN
        ]
        return whole[-1].step_bytes if whole else None

    peaks = [phase.peak_bytes for phase in phases if phase.peak_bytes is not None]
    if any(phase.peak_bytes is None for phase in phases if phase.phase is not Phase.SHUTDOWN):
        peaks = []  # the highest of the other phases could be far too low
    return RankFigures(
        rank=rank,
        kv_cache_bytes=last_step(Phase.KV_ALLOCATION),
        cuda_graph_bytes=last_step(Phase.GRAPH_CAPTURE),
        device_peak_bytes=max(peaks, default=None),
    )
