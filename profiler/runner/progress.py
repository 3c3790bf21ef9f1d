"""How a sweep reports on itself while it runs."""

from profiler.core.figures import Phase
from profiler.core.record import Record
from profiler.runner.plan import PlannedRun


class Progress:
    """Reports nothing; a subclass overrides what it shows."""

    def message(self, text: str) -> None:
        """A note, or a step of an engine's installation."""

    def run_started(self, run: PlannedRun, position: int, total: int) -> None:
        """`position` counts from 1."""

    def engine_launched(self) -> None:
        """Now is the time for slow preparations: the engine will keep us waiting anyway."""

    def run_advanced(self, phase: Phase, used_bytes: int | None) -> None:
        """Called many times a second, from any one thread at a time."""

    def run_finished(self, record: Record, was_measured_now: bool) -> None:
        """Also called for a run that an earlier sweep finished."""
