"""Progress while the user waits: for a sweep, a cluster's jobs or a watched server."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from profiler.cluster.submission import JobState
from profiler.core.figures import Phase
from profiler.core.record import Moment, Record
from profiler.core.redaction import Redactor
from profiler.core.units import format_bytes
from profiler.reporting.labels import spec_attributes
from profiler.reporting.layout import Section, flattened
from profiler.reporting.text import Messages, printable, show_value
from profiler.runner.measure import Progress
from profiler.runner.planned_run import PlannedRun

_COUNTS = ("waiting", "running", "done", "failed")


@dataclass
class _Start:
    began: float
    phase: Phase | None = None
    status: str = ""


class _ConsoleProgress(Progress):
    def __init__(self, console: Console, live: Live | None, ends_with_report: bool) -> None:
        self._console = console
        self._live = live
        self._ends_with_report = ends_with_report
        self._spinner = Spinner("dots")
        self._lock = threading.RLock()
        self._starts: dict[str, _Start] = {}
        self._begun: set[int] = set()
        self._runs_left = 0
        self._redactor = Redactor({}, inherited=os.environ, hides_home=False)

    def message(self, text: str) -> None:
        with self._lock:
            self._console.print(Text(printable(self._redactor.text(text))), soft_wrap=True)

    def run_started(self, run: PlannedRun, position: int, total: int) -> None:
        attributes = flattened(spec_attributes(run.shown_spec))
        settings = (f"{name}={show_value(each)}" for name, each in attributes.items())
        cards = ",".join(device.visible_as for device in run.machine.devices)
        place = f" on GPU {cards}" if cards and not (run.skip_reason or run.is_simulated) else ""
        with self._lock:
            self._starts[run.id] = _Start(time.monotonic())
            self._begun.add(position)
            self._runs_left = total - len(self._begun)
            name = " ".join([run.id, run.spec.model, *settings])
            self.message(f"[{position}/{total}] {name}{place}")

    def engine_launched(self) -> None:
        if self._ends_with_report:
            import_module("profiler.reporting.sections")  # load pandas while the engine starts

    def run_advanced(self, run: PlannedRun, phase: Phase, used_bytes: int | None) -> None:
        memory = "unknown" if used_bytes is None else format_bytes(used_bytes)
        with self._lock:
            start = self._starts[run.id]
            start.status = (
                f"{run.id} {time.monotonic() - start.began:4.0f} s  {phase:<13}  "
                f"{'GPU' if run.machine.devices else 'host'} memory {memory}"
            )
            if self._live is not None:
                lines = (f"  {each.status}" for each in self._starts.values() if each.status)
                self._spinner.update(
                    text=Text("\n".join([f"runs left: {self._runs_left}", *lines]))
                )
                self._live.update(self._spinner)
                self._live.start()
            elif phase is not start.phase:
                self.message(f"  {start.status}")
            start.phase = phase

    def run_finished(self, record: Record, was_measured_now: bool) -> None:
        tokens = record.pool.kv_cache_tokens
        detail = record.reason or (f"{tokens:,} KV tokens" if tokens else "KV capacity unknown")
        if tokens and not record.reason and record.engine_count > 1:
            detail += f" in {record.engine_count} engines"
        how = "simulated" if record.is_simulated else "measured"
        with self._lock:
            self._starts.pop(record.id, None)
            if not was_measured_now:
                self.message(f"{record.id} was {how} before: {record.outcome}")
                return
            mark = " (simulated)" * record.is_simulated
            self.message(f"  {record.id} {record.outcome}{mark}: {detail}")
            for warning in record.warnings:
                self.message(f"  warning: {warning}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._live is None:  # a slow reader of stdout must not block the runs
            yield
            return
        with self._lock:
            self._live.stop()
            yield


@contextmanager
def live_progress(quiet: bool = False, ends_with_report: bool = True) -> Iterator[Progress]:
    if quiet:
        yield Progress()
        return
    console = Console(file=cast(TextIO, Messages()), highlight=False)
    live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    try:
        yield _ConsoleProgress(console, live if console.is_terminal else None, ends_with_report)
    finally:
        live.stop()


def counts_of(state: JobState) -> dict[str, int]:
    return {name: getattr(state, name) for name in _COUNTS}


def progress_line(states: Sequence[JobState]) -> str:
    totals = (f"{sum(getattr(each, name) for each in states)} {name}" for name in _COUNTS)
    hint = next(filter(None, (each.hint for each in states)), None)
    return f"Tasks: {', '.join(totals)}" + (f" ({hint})" if hint else "")


def jobs_section(states: Sequence[JobState]) -> Section:
    return Section(
        "Tasks",
        header=["job", "GPUs", *_COUNTS],
        rows=[
            [each.job.id or each.job.name, *map(str, (each.job.gpus, *counts_of(each).values()))]
            for each in states
        ],
        lines=[f"{each.job.id or each.job.name}: {each.hint}" for each in states if each.hint],
        text_columns=frozenset({0}),
    )


def show_moment(moment: Moment) -> str:
    used = max(filter(None, moment.gpu_bytes), default=None)
    parts = (
        moment.kv_usage is not None and f"KV {moment.kv_usage:.1%} in use",
        moment.running is not None and f"{moment.running} running",
        used and f"GPU memory {format_bytes(used)}",
    )
    return ", ".join(part for part in parts if part) or "no reading"
