"""What a run saves before anything is interpreted. Times are seconds since the run began."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from profiler.core.diagnosis import FailureDetails
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.machine import Machine, Sampling
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.core.value_types import Data

SCHEMA_VERSION = 1
"""Of the record and the evidence. Raising it needs a migration in `profiler.store`."""


class Ending(StrEnum):
    STOPPED = "stopped"
    """We stopped a healthy server."""
    DIED = "died"
    TIMED_OUT = "timed_out"
    NOT_STARTED = "not_started"


class Mark(Data):
    time_s: float
    phase: Phase


class LoadReading(Data):
    """The server's own gauges at one moment."""

    kv_usage: float | None = None
    """From 0 to 1."""
    running: int | None = None
    preemptions: int | None = None


class Exchange(Data):
    """One request of the workload. Token counts are the server's."""

    sent_s: float
    first_token_s: float | None = None
    finished_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None


class LoadTrace(Data):
    exchanges: tuple[Exchange, ...]
    readings: tuple[tuple[float, LoadReading], ...]
    """Only the readings that differ from the one before."""
    timed_out: bool = False


class Evidence(Data):
    schema_version: int = SCHEMA_VERSION
    id: str
    kvscope_version: str
    started_at: datetime
    duration_s: float = 0
    spec: RunSpec
    engine_version: str | None
    """The version that the flags were written for."""
    launched_settings: Settings
    """The spec's settings with our defaults for this machine."""
    command: tuple[str, ...]
    env: dict[str, str]
    """What we set, and what the engine inherited that can change its memory."""
    machine: Machine
    ending: Ending
    exit_status: int | None = None
    marks: tuple[Mark, ...] = ()
    sampling: Sampling | None = None
    load: LoadTrace | None = None
    problems: dict[str, str] = Field(default_factory=dict)
    """Why a document, or the start itself, is missing."""
    notes: tuple[str, ...] = ()

    @property
    def was_ready(self) -> bool:
        return any(mark.phase is Phase.IDLE for mark in self.marks)


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    message: str
    phase: Phase | None = None
    details: FailureDetails = field(default_factory=FailureDetails)


@dataclass
class Testimony:
    """What one witness says. A figure that it does not speak of is left out."""

    shared: dict[str, float] = field(default_factory=dict)
    """Figures of the whole engine, such as the block count."""
    ranks: list[RankFigures] = field(default_factory=list)
    limiting_rank: int | None = None
    used_blocks: int | None = None
    """KV blocks in use at the workload's peak."""
    peak_kv_usage: float | None = None
    """The same as a share of the pool, from a witness that does not know the blocks."""
    settings: dict[str, object] = field(default_factory=dict)
    """As the engine resolved them."""
    versions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
    compile_cache: str | None = None
    not_applicable: dict[str, str] = field(default_factory=dict)
    """Figures that do not exist in this run, with the reason."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to doubt what it says."""
