"""How a sweep reports on itself while it runs."""

from contextlib import AbstractContextManager, nullcontext

from profiler.core.figures import Phase
from profiler.core.record import Record
from profiler.runner.planned_run import PlannedRun


class Progress:
    """Reports nothing; a subclass overrides what it shows. Each run calls from its own thread."""

    def message(self, text: str) -> None:
        """A note, or a step of an engine's installation."""

    def run_started(self, run: PlannedRun, position: int, total: int) -> None:
        """`position` counts from 1."""

    def engine_launched(self) -> None:
        """Now is the time for slow preparations: the engine will keep us waiting anyway."""

    def run_advanced(self, run: PlannedRun, phase: Phase, used_bytes: int | None) -> None:
        """Called many times a second."""

    def run_finished(self, record: Record, was_measured_now: bool) -> None:
        """Also called for a run that an earlier sweep finished."""

    def paused(self) -> AbstractContextManager[None]:
        """For printing something else to the same terminal."""
        return nullcontext()
