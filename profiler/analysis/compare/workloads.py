"""Compares each workload of two runs that start the server in the same way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from profiler.analysis.compare.pairing import Repeats
from profiler.analysis.compare.status import FigureChange, Status
from profiler.core.figures import Outcome
from profiler.core.record import WorkloadResult
from profiler.core.thresholds import Threshold
from profiler.core.workload import AnyWorkload, Workload

KV_USED = "kv_cache_used_peak_bytes"


@dataclass(frozen=True)
class WorkloadSide:
    """One workload's results in the repeats of a run."""

    tries: Sequence[WorkloadResult]

    @cached_property
    def served(self) -> list[WorkloadResult]:
        return [each for each in self.tries if each.outcome is Outcome.OK]

    @property
    def share_served(self) -> float:
        return len(self.served) / len(self.tries)

    @property
    def outcome(self) -> Outcome:
        return Outcome.OK if self.served else self.tries[-1].outcome

    @property
    def reason(self) -> str | None:
        return next((each.reason for each in self.tries if each.reason), None)

    @cached_property
    def kv_used(self) -> list[int]:
        sizes = (each.kv_cache_used_peak_bytes for each in self.served)
        return [size for size in sizes if size is not None]

    @property
    def kv_used_bytes(self) -> int | None:
        return median_low(self.kv_used) if self.kv_used else None

    @property
    def kv_used_spread(self) -> int:
        return max(self.kv_used) - min(self.kv_used) if self.kv_used else 0

    @property
    def preemptions(self) -> int | None:
        counts = [each.preemptions for each in self.served if each.preemptions is not None]
        return median_low(counts) if counts else None


@dataclass(frozen=True)
class WorkloadChange:
    workload: AnyWorkload
    base: WorkloadSide | None
    new: WorkloadSide | None
    threshold: Threshold | None
    """For KV used."""

    @cached_property
    def gated(self) -> FigureChange | None:
        base, new = self.base, self.new
        if not (self.threshold and base and base.served and new and new.served):
            return None
        noise = max(base.kv_used_spread, new.kv_used_spread / 2)
        return FigureChange(KV_USED, base.kv_used_bytes, new.kv_used_bytes, noise, self.threshold)

    @property
    def begins_to_preempt(self) -> bool:
        """No repeat of the base preempted, and the new median one does."""
        if not (self.base and self.new and self.new.preemptions):
            return False
        return {each.preemptions for each in self.base.served} == {0}

    @property
    def lost_its_requests(self) -> bool:
        """A load generator may exit with 0 although the server refused all of its requests."""
        base, new = self.base, self.new
        if isinstance(self.workload, Workload) or not (base and base.served and new and new.served):
            return False
        seen_now = {(each.peak_running, each.prefix_hit_rate) for each in new.served}
        return all(each.peak_running for each in base.served) and seen_now == {(0, None)}

    @cached_property
    def status(self) -> Status:
        base, new = self.base, self.new
        if base is None:
            return Status.ADDED
        if new is None:
            return Status.REMOVED
        results = [each for each in base.tries if each.outcome.is_result]
        if not results:  # a timeout or an error says nothing of the base
            return Status.ADDED if new.served else Status.UNCHANGED
        gain = new.share_served - len(base.served) / len(results)
        by_figure = self.gated.status if self.gated else Status.UNCHANGED
        # KV used cannot rise above the pool, so preemption is the only sign of a rise beyond it.
        has_risen = by_figure is Status.REGRESSED or (self.threshold and self.begins_to_preempt)
        if gain < 0 or has_risen or self.lost_its_requests:
            return Status.REGRESSED
        return Status.IMPROVED if gain > 0 else by_figure


def workload_sides(side: Repeats) -> dict[AnyWorkload, WorkloadSide]:
    """A workload that was never tried is left out."""
    tries = defaultdict(list)
    for record in side.started:
        for each in record.workload_results:
            if each.workload and each.outcome is not Outcome.SKIPPED:
                tries[each.workload].append(each)
    return {workload: WorkloadSide(results) for workload, results in tries.items()}


def compare_workloads(
    base: Repeats, new: Repeats, threshold: Threshold | None
) -> tuple[WorkloadChange, ...]:
    """There are none if a side did not start, or if the new one is a log or a watched server."""
    if not base.started or not any(each.made_by == "run" for each in new.started):
        return ()
    olds, news = workload_sides(base), workload_sides(new)
    return tuple(
        WorkloadChange(workload, olds.get(workload), news.get(workload), threshold)
        for workload in olds | news
    )
