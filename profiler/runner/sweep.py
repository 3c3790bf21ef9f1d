"""Runs the points of a plan on the machine's GPUs, and reuses those that are already finished."""

import shutil
import threading
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue

from profiler.capture.leases import GpuPool, Lease
from profiler.core.errors import InputError, KvscopeError
from profiler.core.evidence import Evidence, LoadTrace
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.records.interpret import interpret
from profiler.runner.builds import Builds, key_of
from profiler.runner.commands import check_programs
from profiler.runner.host_checks import ensure_startable
from profiler.runner.measure import Progress, Supervision, measure
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun
from profiler.runner.point import finished_record, records_of_point, with_scenario_options
from profiler.scenario import Scenario
from profiler.store import (
    ResultsFolder,
    RunFolder,
    hide,
    hide_kept_result,
    keep_earlier,
)

_GPU_CHECK_S = 0.2


def default_results_path(scenario: Scenario) -> Path:
    return Path("kvscope-results", scenario.name)


def run_sweep(
    plan: Plan,
    results: ResultsFolder,
    progress: Progress,
    force: bool = False,
    jobs: int | None = None,
    builds: Builds | None = None,
) -> Generator[Record, None, None]:
    """Yield the records in the plan's order. With `force`, measure again what is already there.

    Sweeps that share `builds` take a branch or a nightly to mean the same build.
    """
    for note in plan.notes:
        progress.message(note)
    builds = builds or Builds(progress.message)
    plan = replace(plan, runs=tuple(map(builds.pinned, plan.runs)))
    if plan.is_simulated:
        from profiler.runner.simulated_sweep import simulate_sweep

        yield from simulate_sweep(plan, results, progress, force, builds)
        return
    stored = {} if force else dict(enumerate(finished_record(results, run) for run in plan.runs))
    finished = {index: record for index, record in stored.items() if record and not plan.search}
    width = min(jobs or len(plan.runs), len(plan.machine.devices) or 1)
    sweep = _Sweep(plan, results, progress, force, width, builds, finished)
    ensure_startable(sweep.runs_to_start())
    for run in sweep.runs_to_start():
        if run.choice.ready:  # the others are checked once their engine is installed
            check_programs(run)
    results.create()
    for model in (Evidence, LoadTrace, Record):  # not safe to leave to several threads
        model.model_rebuild()
    yield from sweep.records()


@dataclass(frozen=True)
class _PointRunner:
    """Gets the records of one point of a sweep: from the results folder, or by measuring."""

    plan: Plan
    position: int
    results: ResultsFolder
    force: bool
    supervision: Supervision
    builds: Builds

    def run_point(self, run: PlannedRun) -> list[Record]:
        """Empty if another kvscope is measuring it."""
        progress = self.supervision.progress
        return records_of_point(self.plan, run, self._reuse_or_measure, self.results, progress)

    def _reuse_or_measure(self, run: PlannedRun) -> Record | None:
        progress = self.supervision.progress
        self.supervision.check()
        with self.results.claim(run.id) as draft:
            if draft is None:
                progress.message(f"Skipping run {run.id}: another kvscope is measuring it.")
                return None
            earlier = finished_record(self.results, run)
            is_current = self.builds.is_current(run, earlier) if earlier else False
            if earlier and is_current and not self.force:
                return self._reused(earlier, run)
            is_check = is_current is None and not (self.force or run.skip_reason)
            if is_check:
                progress.message(
                    f"Starting {run.id} again, since only a start can show whether the engine "
                    "is still the build that was measured."
                )
            progress.run_started(run, self.position, len(self.plan.runs))
            record = with_scenario_options(self.plan, self._measure(run, draft))
            self.builds.note_start(run, record, earlier if is_check else None)
            if earlier and is_check and record.is_final and self.builds.is_current(run, earlier):
                shutil.rmtree(draft.path, ignore_errors=True)
                return self._reused(earlier, run)
            self._store(run, record, draft, earlier)
        progress.run_finished(record, was_measured_now=True)
        return record

    def _reused(self, stored: Record, run: PlannedRun) -> Record:
        record = self._refreshed(stored, run)
        self.supervision.progress.run_finished(record, was_measured_now=False)
        return record

    def _store(
        self, run: PlannedRun, record: Record, draft: RunFolder, earlier: Record | None
    ) -> None:
        say = self.supervision.progress.message
        if earlier and self.builds.is_current(run, earlier) is False:
            # Even an error takes its place, or the gate would pass on the earlier build's figures.
            kept = keep_earlier(self.results, earlier, record)
            say(
                f"The engine has changed since {run.id} was measured on {earlier.build_name}. "
                f"That result is now in {kept}"
            )
        elif earlier and not record.is_final:
            say(f"Keeping the earlier result. The failed attempt is in {draft.path}")
            return
        hide_kept_result(self.results, record)
        draft.write_record(record)
        self.results.publish(draft)

    def _measure(self, run: PlannedRun, draft: RunFolder) -> Record:
        may_restart = self.plan.search is None  # one failed workload settles a try
        measure(run, draft, self.supervision, may_restart)
        record = interpret(draft, run.calibration)
        if run.spec.compile_cache == "warm" and record.compile_cache == "cold":
            self.supervision.progress.message(f"{run.id} filled the compile cache; starting warm.")
            measure(run, draft, self.supervision, may_restart)
            record = interpret(draft, run.calibration)
        return record

    def _refreshed(self, stored: Record, run: PlannedRun) -> Record:
        """A new calibration or threshold needs no new start."""
        folder = self.results.finished(run.id)
        record = interpret(folder, run.calibration) if run.calibration else stored
        record = with_scenario_options(self.plan, record, stored.search)
        if record != stored:
            folder.write_record(record)
        if self.plan.search and record.reason and record.failure is None:
            # The next try depends on the failure's numbers, which an older record lacks.
            with suppress(InputError):
                return record.model_copy(update={"failure": interpret(folder).failure})
        return record


@dataclass
class _Sweep:
    plan: Plan
    results: ResultsFolder
    progress: Progress
    force: bool
    width: int
    """The most runs at once."""
    builds: Builds
    unchecked: dict[int, Record]
    """The finished runs, by position, that may or may not be of today's build."""
    _repeated: set[int] = field(default_factory=set)
    """The finished runs that are started again."""
    _without_a_start: set[int] = field(default_factory=set)
    _stop: threading.Event = field(default_factory=threading.Event)
    _waiting: dict[int, deque[int]] = field(default_factory=lambda: defaultdict(deque))
    """Positions in the plan, by the GPUs that they need."""
    _running: dict[int, tuple[threading.Thread, Lease]] = field(default_factory=dict)
    _ended: SimpleQueue[tuple[int, list[Record] | Exception]] = field(default_factory=SimpleQueue)
    _records: dict[int, list[Record]] = field(default_factory=dict)
    _error: Exception | None = None
    _has_reported_waiting: bool = False

    def __post_init__(self) -> None:
        self._gpus = GpuPool(self.plan.machine.devices)
        for index in range(len(self.plan.runs)):
            if index not in self.unchecked:
                self._schedule(index)
        self._check_finished_runs()

    def runs_to_start(self) -> list[PlannedRun]:
        return [self.plan.runs[index] for index in chain(*self._waiting.values())]

    def records(self) -> Iterator[Record]:
        try:
            for index, run in enumerate(self.plan.runs):
                while index not in self._records and index not in self._without_a_start:
                    self._advance()
                if index not in self._records:
                    is_finished = finished_record(self.results, run) is not None
                    run = self.builds.identified(run) if is_finished else run
                    self._records[index] = self._point_runner(index, Lease()).run_point(run)
                yield from self._records.pop(index)
        finally:
            self._stop.set()
            for thread, lease in self._running.values():
                if thread.is_alive():
                    thread.join()
                self._gpus.release(lease)

    def _schedule(self, index: int) -> None:
        run = self.plan.runs[index]
        if run.skip_reason:
            self._without_a_start.add(index)
        else:
            insort(self._waiting[len(run.machine.devices) if self.width > 1 else 0], index)

    def _check_finished_runs(self) -> None:
        """Where only a start can tell, one finished run is started again for all of its build."""
        if not self.unchecked:
            return
        pending = self._repeated.intersection(chain(self._running, *self._waiting.values()))
        due = {key_of(self.plan.runs[index]) for index in pending}
        # A run that started has figures to compare, so it goes first.
        for index, stored in sorted(
            self.unchecked.items(), key=lambda e: e[1].outcome is not Outcome.OK
        ):
            run = self.builds.identified(self.plan.runs[index])
            is_current = self.builds.is_current(run, stored)
            if is_current is None and key_of(run) in due:
                continue
            del self.unchecked[index]
            if is_current:
                self._without_a_start.add(index)
                continue
            if self.builds.has_changed_unnoticed(run):  # after Ctrl-C, nothing would show it
                with self.results.claim(run.id) as draft:
                    if draft:
                        hide(self.results, run.id)
            self._schedule(index)
            self._repeated.add(index)
            due |= set() if run.skip_reason else {key_of(run)}

    def _advance(self) -> None:
        """After an error nothing more is started, but what is running may finish."""
        if self._error is None:
            try:
                self._start_what_fits()
            except KvscopeError as error:  # an install or a pull
                self._error = error
        elif not self._running:
            raise self._error
        try:
            index, result = self._ended.get(timeout=_GPU_CHECK_S)
        except Empty:
            return
        self._gpus.release(self._running.pop(index)[1])
        if isinstance(result, Exception):
            self._error = self._error or result
        else:
            self._records[index] = result
            self._check_finished_runs()

    def _start_what_fits(self) -> None:
        # Runs with more GPUs go first. Small runs would never leave enough GPUs free at once.
        for _, queue in sorted(self._waiting.items(), reverse=True):
            while queue and len(self._running) < self.width:
                run = self.builds.ready(self.plan.runs[queue[0]])
                lease = self._gpus.acquire(run.machine.devices) if run.machine.devices else Lease()
                if lease is None:
                    break
                self._start(queue.popleft(), run, lease)
        if not (self._running or self._has_reported_waiting):
            self._has_reported_waiting = True
            self.progress.message("Waiting for GPUs that another kvscope is using.")

    def _start(self, index: int, planned: PlannedRun, lease: Lease) -> None:
        # The first card keeps the engine's own compile cache, unless other shards may use that.
        needs_own_cache = self.plan.is_shard or lease.devices[:1] != self.plan.machine.devices[:1]
        run = planned.on(lease.devices, needs_own_cache)

        def work() -> None:
            try:
                self._ended.put((index, self._point_runner(index, lease).run_point(run)))
            except Exception as error:
                self._ended.put((index, error))

        thread = threading.Thread(target=work, name=run.id, daemon=True)
        self._running[index] = thread, lease
        thread.start()

    def _point_runner(self, index: int, lease: Lease) -> _PointRunner:
        supervision = Supervision(self.progress, self._stop, lease.locks)
        return _PointRunner(
            self.plan, index + 1, self.results, self.force, supervision, self.builds
        )
