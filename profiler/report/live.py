"""A sweep's progress on stderr: a live line in a terminal, and a line per phase in a job's log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from profiler.core.figures import Phase
from profiler.core.record import Record
from profiler.core.units import format_bytes
from profiler.report.streams import Messages
from profiler.report.text import printable, show_value
from profiler.runner.plan import PlannedRun
from profiler.runner.progress import Progress


class _ConsoleProgress(Progress):
    def __init__(self, console: Console, live: Live | None) -> None:
        self._console = console
        self._live = live
        self._spinner = Spinner("dots")
        self._phase: Phase | None = None
        self._started = 0.0
        self._runs_left = 0
        self._memory_label = ""

    def clear(self) -> None:
        if self._live is not None:
            self._live.stop()

    def message(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def run_started(self, run: PlannedRun, position: int, total: int) -> None:
        self._phase, self._started, self._runs_left = None, time.monotonic(), total - position
        self._memory_label = "GPU memory" if run.machine.devices else "host memory"
        settings = (
            f"{name}={show_value(each)}" for name, each in run.spec.settings.given().items()
        )
        self.message(f"[{position}/{total}] {run.id} {run.spec.model} {' '.join(settings)}")

    def engine_launched(self) -> None:
        import_module("profiler.report.sections")  # pandas, for the report at the end

    def run_advanced(self, phase: Phase, used_bytes: int | None) -> None:
        memory = "unknown" if used_bytes is None else format_bytes(used_bytes)
        status = (
            f"{time.monotonic() - self._started:4.0f} s  {phase:<13}  "
            f"{self._memory_label} {memory}, runs left: {self._runs_left}"
        )
        if self._live is not None:
            self._spinner.update(text=Text(status))
            self._live.update(self._spinner)
            self._live.start()
        elif phase is not self._phase:
            self.message(f"  {status}")
        self._phase = phase

    def run_finished(self, record: Record, was_measured_now: bool) -> None:
        self.clear()  # the record may now be printed to the same terminal
        if not was_measured_now:
            self.message(f"{record.id} was measured before: {record.outcome}")
            return
        tokens = record.observed.kv_cache_tokens
        detail = record.reason or (f"{tokens:,} KV tokens" if tokens else "KV capacity unknown")
        self.message(f"  {record.outcome}: {detail}")
        for warning in record.warnings:
            self.message(f"  warning: {warning}")


@contextmanager
def live_progress(quiet: bool = False) -> Iterator[Progress]:
    if quiet:
        yield Progress()
        return
    console = Console(file=cast(TextIO, Messages()), highlight=False)
    live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    progress = _ConsoleProgress(console, live if console.is_terminal else None)
    try:
        yield progress
    finally:
        progress.clear()
