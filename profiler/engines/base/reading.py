"""How an engine's own output is read: its log and its HTTP pages."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from profiler.core.evidence import Evidence, LoadReading
from profiler.core.figures import Phase
from profiler.core.readings import Readings
from profiler.engines.base.launch import Call


class LogReader(Protocol):
    """Follows a log line by line, live or from a file."""

    phase: Phase

    def feed(self, line: str) -> bool:
        """Take in one line, and say whether it told us anything."""


class Reader(Protocol):
    metrics_path: str
    documents: Mapping[str, Call]
    """What to fetch from an idle server, by the name of the file that it is saved in."""

    def new_log_reader(self) -> LogReader: ...

    def read_load(self, page: str) -> LoadReading: ...

    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Mapping[str, str]
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        """What each source says, most trusted first, and why any other is silent."""
