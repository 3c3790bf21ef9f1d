"""How an engine's own output is read: its log and its HTTP pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol

from profiler.architecture import Architecture
from profiler.core.evidence import Evidence, LoadReading
from profiler.core.figures import Phase
from profiler.core.readings import Deployment, Readings
from profiler.engines.base.launch import Call

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

Pages = Mapping[str, str]
"""The text of HTTP pages, by the name of the file that each is saved in."""


class LogReader(Protocol):
    """Follows a log line by line, live or from a file."""

    phase: Phase

    def feed(self, line: str) -> bool:
        """Read one line, and return whether it was relevant."""


@dataclass(frozen=True, kw_only=True)
class StatusPages:
    """How `attach` reads a server that kvscope did not start, with GET requests only."""

    paths: Mapping[str, str]
    """The pages to fetch, by the name of the file that each is saved in."""
    recognises: Callable[[Pages], bool]
    """Whether this engine served the pages. Any of them may be missing."""
    deployment: Callable[[Pages, Sequence[str]], Deployment]
    """It also takes the server's command line, which is empty for a server on another host."""
    readings: Callable[[Pages, Architecture | None], Readings]
    api_key_variable: str | None = None
    """The variable in which this engine's users keep its API key."""


class Reader(ABC):
    """An engine whose logs can be imported uses the subclass `RuleBasedReader`."""

    metrics_path = "/metrics"
    """The page that is polled under load and passed to `read_load`."""
    documents: Mapping[str, Call] = MappingProxyType({})
    """What a run fetches from the idle server, by the name of the file that it is saved in."""
    status_pages: StatusPages | None = None
    """None if `attach` does not support the engine."""

    @abstractmethod
    def new_log_reader(self) -> LogReader: ...

    def read_load(self, page: str) -> LoadReading:
        """Raises ValueError for a malformed page."""
        return LoadReading()

    @abstractmethod
    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Pages
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        """Return a run's readings by source, and the reason for each source that is missing.

        The most trusted source comes first. One of them must be named `log`.
        """


def prometheus_samples(page: str, names: tuple[str, ...]) -> "Iterator[Sample]":
    """Yield the samples with these names. Raises ValueError if one of their lines is malformed."""
    from prometheus_client.parser import text_string_to_metric_families  # a log needs no parser

    # The page is polled under load, so only the few wanted lines go to the parser.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
    for family in text_string_to_metric_families(wanted):
        yield from (sample for sample in family.samples if sample.name in names)
