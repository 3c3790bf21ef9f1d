"""What a run saves before anything is interpreted. Times are seconds since the run began."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from profiler.core.build import EngineBuild
from profiler.core.figures import UNLESS_UNSET, Phase
from profiler.core.machine import Machine, Sampling
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.core.value_types import Data

SCHEMA_VERSION = 1
"""The format of records and evidence. Raising it needs a migration in `profiler.store`."""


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
    """From 0 to 1. With several data-parallel engines, it is the fullest one's."""
    engine_kv_usage: tuple[float, ...] = ()
    """The same for each engine, where there are several."""
    running: int | None = None
    waiting: int | None = None
    preemptions: int | None = None
    """This and the counts below run from the server's start."""
    prefix_queries: int | None = None
    """What was looked up in the prefix cache: tokens, or blocks in some releases."""
    prefix_hits: int | None = None
    finished: Annotated[int | None, UNLESS_UNSET] = None
    """How many requests have finished. The two counts below are their tokens."""
    prompt_tokens: Annotated[int | None, UNLESS_UNSET] = None
    output_tokens: Annotated[int | None, UNLESS_UNSET] = None

    @property
    def requests(self) -> int:
        return (self.running or 0) + (self.waiting or 0)


class Exchange(Data):
    """One request of the workload. Token counts are the server's."""

    sent_s: float
    first_token_s: float | None = None
    finished_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None


class LoadTrace(Data):
    """One workload."""

    exchanges: tuple[Exchange, ...] = ()
    readings: tuple[tuple[float, LoadReading], ...] = ()
    """Only the readings that differ from the one before."""
    timed_out: bool = False
    began_s: float | None = None
    duration_s: float | None = None
    before: LoadReading | None = LoadReading()
    """The reading that its counts start from. None if the server gave none."""
    reset_error: str | None = None
    """Why the prefix cache was not reset after the workload before."""
    command_error: str | None = None

    @property
    def engine_kv_usage(self) -> list[tuple[float, ...]]:
        return [reading.engine_kv_usage for _, reading in self.readings]

    @property
    def peak_kv_usage(self) -> float | None:
        """A request always holds a block, so 0 would mean that every reading missed the load."""
        return max((reading.kv_usage or 0 for _, reading in self.readings), default=0) or None


class Evidence(Data):
    schema_version: int = SCHEMA_VERSION
    id: str
    kvscope_version: str
    started_at: datetime
    duration_s: float = 0
    spec: RunSpec
    engine_version: str | None
    """The version that the flags were written for."""
    build: EngineBuild | None = None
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
    """The first workload of this start."""
    later_loads: tuple[LoadTrace, ...] = ()
    restarts: int = 0
    """How many more starts the run's workloads took. Each has evidence of its own."""
    problems: dict[str, str] = Field(default_factory=dict)
    """Why a document, or the start itself, is missing."""
    notes: tuple[str, ...] = ()

    @property
    def loads(self) -> tuple[LoadTrace, ...]:
        return (self.load, *self.later_loads) if self.load else ()

    @property
    def was_ready(self) -> bool:
        return any(mark.phase is Phase.IDLE for mark in self.marks)
