"""Packs the runs of a plan onto the machine's GPUs, and skips those that are already done."""

import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from profiler.capture.container.pull import ensure_pulled
from profiler.capture.install import EngineChoice, ensure_installable, ensure_installed
from profiler.capture.leases import Cards, Lease
from profiler.core.errors import KvscopeError
from profiler.core.evidence import Evidence, LoadTrace
from profiler.core.record import Record
from profiler.runner.errand import Errand, finished_record
from profiler.runner.measure import Supervision
from profiler.runner.plan import Plan
from profiler.runner.progress import Progress
from profiler.scenario import Scenario
from profiler.store import ResultsFolder

_CARD_CHECK_S = 0.2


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
        if not run.obstacle and (plan.search or not is_done[index])
    ]
    for choice in {plan.runs[index].choice for index in starts}:
        ensure_installable(choice)
    if any(is_done) and any(run.choice.version is None for run in plan.runs):
        progress.message(
            "The engine's version cannot be told before it starts. If it has changed since the "
            "finished runs, give engine.version or --force."
        )
    results.create()
    for model in (Evidence, LoadTrace, Record):  # not safe to leave to several threads
        model.model_rebuild()
    width = min(jobs or len(plan.runs), len(plan.machine.devices) or 1)
    yield from _Sweep(plan, results, progress, force, width).records(starts)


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
    _has_said_why_it_waits: bool = False

    def __post_init__(self) -> None:
        self._cards = Cards(self.plan.machine.devices)

    def records(self, starts: list[int]) -> Iterator[Record]:
        for index in starts:
            need = len(self.plan.runs[index].machine.devices) if self.width > 1 else 0
            self._waiting[need].append(index)
        needs_a_start = set(starts)
        try:
            for index, run in enumerate(self.plan.runs):
                if index not in needs_a_start:
                    self._records[index] = self._errand(index, Lease()).carry_out(run)
                while index not in self._records:
                    self._advance()
                yield from self._records.pop(index)
        finally:
            self._stop.set()
            for thread, lease in self._running.values():
                if thread.is_alive():
                    thread.join()
                self._cards.give_back(lease)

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
            index, result = self._ended.get(timeout=_CARD_CHECK_S)
        except Empty:
            return
        self._cards.give_back(self._running.pop(index)[1])
        if isinstance(result, Exception):
            self._error = self._error or result
        else:
            self._records[index] = result

    def _start_what_fits(self) -> None:
        # The widest first: narrow runs fill the gaps, and would never leave one wide enough.
        for _, queue in sorted(self._waiting.items(), reverse=True):
            while queue and len(self._running) < self.width:
                run = self.plan.runs[queue[0]]
                self._make_ready(run.choice)
                lease = self._cards.take(run.machine.devices) if run.machine.devices else Lease()
                if lease is None:
                    break
                self._start(queue.popleft(), lease)
        if not (self._running or self._has_said_why_it_waits):
            self._has_said_why_it_waits = True
            self.progress.message("Waiting for GPUs that another kvscope is using.")

    def _make_ready(self, choice: EngineChoice) -> None:
        if choice not in self._ready:
            ensure_installed(choice, self.progress.message)
            if choice.image:
                ensure_pulled(choice.image, self.progress.message)
            self._ready.add(choice)

    def _start(self, index: int, lease: Lease) -> None:
        # The first card keeps the engine's own compile cache, unless other shards may use that.
        is_apart = self.plan.is_shard or lease.devices[:1] != self.plan.machine.devices[:1]
        run = self.plan.runs[index].on(lease.devices, is_apart)

        def work() -> None:
            try:
                self._ended.put((index, self._errand(index, lease).carry_out(run)))
            except Exception as error:
                self._ended.put((index, error))

        thread = threading.Thread(target=work, name=run.id, daemon=True)
        self._running[index] = thread, lease
        thread.start()

    def _errand(self, index: int, lease: Lease) -> Errand:
        supervision = Supervision(self.progress, self._stop, lease.locks)
        return Errand(self.plan, index + 1, self.results, self.force, supervision)
