"""Runs the points of a plan on the machine's GPUs, and reuses those that are already finished."""

import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from profiler.capture.image import ensure_pulled
from profiler.capture.install import EngineChoice, ensure_installable, ensure_installed
from profiler.capture.leases import GpuPool, Lease
from profiler.core.errors import InputError, KvscopeError
from profiler.core.evidence import Evidence, LoadTrace
from profiler.core.record import Record
from profiler.core.spec import SearchStep
from profiler.records.interpret import interpret
from profiler.runner.limit import search_limit
from profiler.runner.measure import Progress, Supervision, measure
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun
from profiler.scenario import Scenario
from profiler.store import ResultsFolder, RunFolder, read_record

_GPU_CHECK_S = 0.2


def default_results_path(scenario: Scenario) -> Path:
    return Path("kvscope-results", scenario.name)


def run_sweep(
    plan: Plan,
    results: ResultsFolder,
    progress: Progress,
    force: bool = False,
    jobs: int | None = None,
) -> Generator[Record, None, None]:
    """Yield the records in the plan's order. With `force`, measure again what is already there."""
    for note in plan.notes:
        progress.message(note)
    is_done = [not force and finished_record(results, run) is not None for run in plan.runs]
    starts = [
        index
        for index, run in enumerate(plan.runs)
        if not run.skip_reason and (plan.search or not is_done[index])
    ]
    for choice in {plan.runs[index].choice for index in starts}:
        ensure_installable(choice)
    if any(is_done) and any(run.choice.version is None for run in plan.runs):
        progress.message(
            "The engine's version is unknown until it starts. If it has changed since the "
            "finished runs, give engine.version or --force."
        )
    results.create()
    for model in (Evidence, LoadTrace, Record):  # not safe to leave to several threads
        model.model_rebuild()
    width = min(jobs or len(plan.runs), len(plan.machine.devices) or 1)
    yield from _Sweep(plan, results, progress, force, width).records(starts)


def finished_record(results: ResultsFolder, run: PlannedRun) -> Record | None:
    try:
        record = read_record(results.finished(run.id).record)
    except InputError:  # absent or damaged
        return None
    return record if record.is_final else None


@dataclass(frozen=True)
class _PointRunner:
    """Gets the records of one point of a sweep: from the results folder, or by measuring."""

    plan: Plan
    position: int
    results: ResultsFolder
    force: bool
    supervision: Supervision

    def run_point(self, run: PlannedRun) -> list[Record]:
        """Empty if another kvscope is measuring it."""
        if self.plan.search is None:
            return list(filter(None, [self._reuse_or_measure(run)]))
        steps = search_limit(run, self.plan.search, self._reuse_or_measure)
        for record, step in steps:
            self._save_step(record.id, step)
            if step.conclusion:
                self.supervision.progress.message(step.conclusion)
                point = run.with_setting(step.setting, None).id
                if superseded := self.results.swap_answer(point, record.id):
                    self._save_step(superseded, SearchStep(setting=step.setting))
        return [record.model_copy(update={"search": step}) for record, step in steps]

    def _save_step(self, run_id: str, step: SearchStep) -> None:
        folder = self.results.finished(run_id)
        with self.results.claim(run_id) as draft, suppress(InputError):
            if draft and (stored := read_record(folder.record)).search != step:
                folder.write_record(stored.model_copy(update={"search": step}))

    def _reuse_or_measure(self, run: PlannedRun) -> Record | None:
        progress = self.supervision.progress
        self.supervision.check()
        with self.results.claim(run.id) as draft:
            if draft is None:
                progress.message(f"Skipping run {run.id}: another kvscope is measuring it.")
                return None
            earlier = finished_record(self.results, run)
            if earlier is not None and not self.force:
                record = self._refreshed(earlier, run)
            else:
                progress.run_started(run, self.position, len(self.plan.runs))
                record = self._with_scenario_options(self._measure(run, draft))
                if earlier is None or record.is_final:
                    draft.write_record(record)
                    self.results.publish(draft)
                else:
                    progress.message(
                        f"Keeping the earlier result. The failed attempt is in {draft.path}"
                    )
        progress.run_finished(record, was_measured_now=earlier is None or self.force)
        return record

    def _measure(self, run: PlannedRun, draft: RunFolder) -> Record:
        measure(run, draft, self.supervision)
        record = interpret(draft, run.calibration)
        if run.spec.compile_cache == "warm" and record.compile_cache == "cold":
            self.supervision.progress.message(f"{run.id} filled the compile cache; starting warm.")
            measure(run, draft, self.supervision)
            record = interpret(draft, run.calibration)
        return record

    def _with_scenario_options(self, record: Record, step: SearchStep | None = None) -> Record:
        search = self.plan.search
        step = (step or SearchStep(setting=search.largest)) if search else None
        return record.model_copy(update={"thresholds": dict(self.plan.thresholds), "search": step})

    def _refreshed(self, stored: Record, run: PlannedRun) -> Record:
        """A new calibration or threshold needs no new start."""
        folder = self.results.finished(run.id)
        record = interpret(folder, run.calibration) if run.calibration else stored
        record = self._with_scenario_options(record, stored.search)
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
    _stop: threading.Event = field(default_factory=threading.Event)
    _waiting: dict[int, deque[int]] = field(default_factory=lambda: defaultdict(deque))
    """Positions in the plan, by the GPUs that they need."""
    _running: dict[int, tuple[threading.Thread, Lease]] = field(default_factory=dict)
    _ended: SimpleQueue[tuple[int, list[Record] | Exception]] = field(default_factory=SimpleQueue)
    _records: dict[int, list[Record]] = field(default_factory=dict)
    _ready: set[EngineChoice] = field(default_factory=set)
    _error: Exception | None = None
    _has_reported_waiting: bool = False

    def __post_init__(self) -> None:
        self._gpus = GpuPool(self.plan.machine.devices)

    def records(self, starts: list[int]) -> Iterator[Record]:
        for index in starts:
            need = len(self.plan.runs[index].machine.devices) if self.width > 1 else 0
            self._waiting[need].append(index)
        needs_a_start = set(starts)
        try:
            for index, run in enumerate(self.plan.runs):
                if index not in needs_a_start:
                    self._records[index] = self._point_runner(index, Lease()).run_point(run)
                while index not in self._records:
                    self._advance()
                yield from self._records.pop(index)
        finally:
            self._stop.set()
            for thread, lease in self._running.values():
                if thread.is_alive():
                    thread.join()
                self._gpus.release(lease)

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

    def _start_what_fits(self) -> None:
        # Runs with more GPUs go first. Small runs would never leave enough GPUs free at once.
        for _, queue in sorted(self._waiting.items(), reverse=True):
            while queue and len(self._running) < self.width:
                run = self.plan.runs[queue[0]]
                self._make_ready(run.choice)
                lease = self._gpus.acquire(run.machine.devices) if run.machine.devices else Lease()
                if lease is None:
                    break
                self._start(queue.popleft(), lease)
        if not (self._running or self._has_reported_waiting):
            self._has_reported_waiting = True
            self.progress.message("Waiting for GPUs that another kvscope is using.")

    def _make_ready(self, choice: EngineChoice) -> None:
        if choice not in self._ready:
            ensure_installed(choice, self.progress.message)
            if choice.image:
                ensure_pulled(choice.image, self.progress.message)
            self._ready.add(choice)

    def _start(self, index: int, lease: Lease) -> None:
        # The first card keeps the engine's own compile cache, unless other shards may use that.
        needs_own_cache = self.plan.is_shard or lease.devices[:1] != self.plan.machine.devices[:1]
        run = self.plan.runs[index].on(lease.devices, needs_own_cache)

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
        return _PointRunner(self.plan, index + 1, self.results, self.force, supervision)
