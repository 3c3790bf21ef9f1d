"""What the commands need from a scheduler, and waiting for its jobs."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from profiler.cluster import kubernetes, slurm
from profiler.cluster.nodes import Node
from profiler.cluster.order import Order
from profiler.cluster.submission import JobState, Submission
from profiler.core.errors import MachineError
from profiler.scenario import Scenario

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 15.0
_MOST_FAILED_QUERIES = 8
"""In a row. A busy scheduler drops some queries, which should not end the wait."""


class Draft(Protocol):
    @property
    def submission(self) -> Submission: ...

    @property
    def order(self) -> Order: ...

    @property
    def notes(self) -> Sequence[str]: ...

    def text(self, batch: int | None = None) -> str:
        """Exactly what would be submitted: all of it, or one job."""

    def submit(self) -> Submission: ...


class Backend(Protocol):
    def draft(self, scenario: Scenario, results: Path, calibration: Path | None) -> Draft: ...

    def node(self, scenario: Scenario) -> Node:
        """As far as the scenario describes it."""

    def largest_node(self, scenario: Scenario) -> int | None:
        """The most GPUs on a node that the jobs may use; None if the scheduler does not say."""

    def states(self, submission: Submission, results: Path) -> list[JobState]: ...

    def cancel(self, submission: Submission) -> None: ...

    def fetch(self, submission: Submission, results: Path) -> int: ...


BACKENDS: dict[str, Backend] = {"slurm": slurm, "kubernetes": kubernetes}


def wait_for(
    submission: Submission, results: Path, on_change: Callable[[list[JobState]], None]
) -> list[JobState]:
    states: list[JobState] = []
    pause_s, failures = _FIRST_PAUSE_S, 0
    while True:
        try:
            latest, failures = BACKENDS[submission.backend].states(submission, results), 0
        except MachineError:
            failures += 1
            if failures > _MOST_FAILED_QUERIES or not states:
                raise
            latest = states
        if latest != states:
            on_change(states := latest)
        if all(each.is_over for each in states):
            return states
        time.sleep(pause_s)
        pause_s = min(1.1 * pause_s, _LONGEST_PAUSE_S)
