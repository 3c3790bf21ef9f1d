"""The result of one run, log or watched server: what its evidence means."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise
from math import ceil
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple

from packaging.version import InvalidVersion, Version
from pydantic import (
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_validator,
)
from pydantic.dataclasses import dataclass

from profiler.core.build import BuildName, EngineBuild
from profiler.core.diagnosis import Diagnosis, FailureDetails
from profiler.core.evidence import SCHEMA_VERSION, LoadReading
from profiler.core.figures import (
    FIGURE_NAMES,
    UNLESS_UNSET,
    Figures,
    Outcome,
    Phase,
    Pool,
    RankFigures,
)
from profiler.core.machine import Machine, Sampling
from profiler.core.notebook import figures_table
from profiler.core.prediction import FigureSource, KvGroup, Prediction
from profiler.core.request import Request
from profiler.core.spec import SearchStep
from profiler.core.value_types import Data
from profiler.core.workload import AnyWorkload

SIMULATED_LOG_MARK = "[simulated by kvscope]"
"""It is in each line that an engine logs during a simulated start."""
MadeBy = Literal["run", "import", "attach", "simulation"]
_MOST_MOMENTS_KEPT = 300
_FEWEST_FOR_A_MEAN = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Moment:
    """A sweep holds very many of these, and slots take far less memory than a model."""

    time_s: float
    kv_usage: float | None = None
    """From 0 to 1. With several data-parallel engines, it is the fullest one's."""
    engine_kv_usage: Annotated[tuple[float, ...], UNLESS_UNSET] = ()
    """The same for each engine, where there are several."""
    running: int | None = None
    waiting: Annotated[int | None, UNLESS_UNSET] = None
    preemptions: int | None = None
    """The count since the server started; in a workload's timeline, since the workload did."""
    prefix_hit_rate: Annotated[float | None, UNLESS_UNSET] = None
    """From 0 to 1: the share of the workload's prompt tokens so far that were already cached."""
    gpu_bytes: tuple[int | None, ...] = ()
    """The memory in use on each of its GPUs, by all processes."""


class Watch(Data):
    duration_s: float
    readings: int
    missed_readings: int
    median_kv_usage: float | None
    peak_running: int | None
    preemptions: int | None
    """The count during the watch."""
    preemptions_before: int | None
    timeline: tuple[Moment, ...]
    """A long watch is thinned to the moment with the highest KV use in each interval."""
    peak_requests: int | None = None
    """Running and waiting, at one moment."""
    finished: int | None = None
    """The requests that finished during the watch."""
    mean_prompt_tokens: float | None = None
    """This and the next two are of those requests, or if they are few, since the server started."""
    mean_output_tokens: float | None = None
    prefix_hit_rate: float | None = None

    @property
    def request_tokens(self) -> float:
        return (self.mean_prompt_tokens or 0) + (self.mean_output_tokens or 0)

    @classmethod
    def of(
        cls, moments: Sequence[Moment], missed: int, loads: Sequence[LoadReading] = ()
    ) -> "Watch":
        usage = [each.kv_usage for each in moments if each.kv_usage is not None]
        running = [each.running for each in moments if each.running is not None]
        counts = _preemption_counts(moments)
        is_countable = len(counts) > 1 and not counter_fell(moments)
        return cls(
            duration_s=moments[-1].time_s if moments else 0,
            readings=len(moments),
            missed_readings=missed,
            median_kv_usage=median(usage) if usage else None,
            peak_running=max(running, default=None),
            preemptions=counts[-1] - counts[0] if is_countable else None,
            preemptions_before=counts[0] if counts else None,
            timeline=thin(moments, _MOST_MOMENTS_KEPT),
            peak_requests=max((each.requests for each in loads), default=None),
            **(_finished_requests(loads[0], loads[-1]) if loads else {}),
        )


def _finished_requests(first: LoadReading, last: LoadReading) -> dict[str, Any]:
    if last.finished is None:
        return {}
    finished = max(last.finished - (first.finished or 0), 0)
    since = first if finished >= _FEWEST_FOR_A_MEAN else LoadReading()

    def ratio(name: str, base: str) -> float | None:
        part, whole = ((getattr(last, n) or 0) - (getattr(since, n) or 0) for n in (name, base))
        return round(part / whole, 4) if part >= 0 < whole else None

    return {
        "finished": finished,
        "mean_prompt_tokens": ratio("prompt_tokens", "finished"),
        "mean_output_tokens": ratio("output_tokens", "finished"),
        "prefix_hit_rate": ratio("prefix_hits", "prefix_queries"),
    }


def thin(moments: Sequence[Moment], most: int) -> tuple[Moment, ...]:
    """Keep the moment with the highest KV use in each of at most `most` intervals."""
    stride = ceil(len(moments) / most) or 1
    stretches = (moments[start : start + stride] for start in range(0, len(moments), stride))
    return tuple(max(each, key=_fullness) for each in stretches)


def counter_fell(moments: Sequence[Moment]) -> bool:
    return any(later < earlier for earlier, later in pairwise(_preemption_counts(moments)))


def _preemption_counts(moments: Sequence[Moment]) -> list[int]:
    return [each.preemptions for each in moments if each.preemptions is not None]


def _fullness(moment: Moment) -> tuple[float, int]:
    return moment.kv_usage or 0, moment.running or 0


@cache
def _release(version: str | None) -> Version | None:
    try:
        return Version(Version(version or "").base_version)
    except InvalidVersion:
        return None


class PhaseMemory(Data):
    """Sampled bytes above the baseline, on the limiting rank's device."""

    phase: Phase
    start_s: float
    end_s: float
    start_bytes: int | None
    end_bytes: int | None
    peak_bytes: int | None

    @property
    def step_bytes(self) -> int | None:
        if self.start_bytes is None or self.end_bytes is None:
            return None
        return self.end_bytes - self.start_bytes


class WorkloadResult(Data):
    """What one workload showed. Requests and their speed are None for a command."""

    completed: int | None = None
    failed: int | None = None
    peak_running: int | None = None
    peak_kv_usage: float | None = None
    preemptions: int | None = None
    """The count during this workload."""
    median_first_token_s: float | None = None
    median_latency_s: float | None = None
    max_latency_s: float | None = None
    output_tokens_per_s: float | None = None

    workload: AnyWorkload | None = None
    outcome: Outcome = Outcome.OK
    """`skipped` if no server was left to run it."""
    reason: str | None = None
    start: int | None = 0
    """Which start of the server ran it, counted from 0."""
    duration_s: float | None = None
    kv_cache_used_peak_bytes: int | None = None
    """On one device. With several data-parallel engines, it is one of the fullest."""
    server_kv_cache_used_peak_bytes: int | None = None
    """On all devices at one moment, where there are several data-parallel engines."""
    predicted_kv_cache_used_peak_bytes: int | None = None
    """At most the pool."""
    predicted_kv_cache_needed_bytes: int | None = None
    """What the requests would take of a pool that had no limit."""
    predicted_to_exceed_pool: bool | None = None
    """If so, requests wait or are preempted."""
    peak_waiting: int | None = None
    prefix_hit_rate: float | None = None
    """From 0 to 1: the share of its prompt tokens that were already cached."""
    output_dir: str | None = None
    """Where a command's output is, within the run's folder."""
    timeline: tuple[Moment, ...] = ()
    """Times run from the workload's start. A long one is thinned as a watch's is."""
    diagnosis: Annotated[Diagnosis | None, UNLESS_UNSET] = None
    """What limited the server under this workload, and what to change."""


class SimulationDetails(Data):
    """What a simulated start gave besides the limiting rank's figures. A log gives only `ranks`."""

    ranks: tuple[RankFigures, ...] = ()
    sources: dict[str, FigureSource] = Field(default_factory=dict)
    interval: dict[str, tuple[int | float, int | float]] = Field(default_factory=dict)
    """For each figure, the range that should hold nine in ten measurements."""
    is_calibrated: bool = False
    kv_layout: tuple[KvGroup, ...] = ()
    attention_backends: tuple[str, ...] = ()
    inputs: str | None = None
    """A digest of kvscope's version and the calibration. A sweep reuses it only with the same."""


class Record(Data):
    schema_version: int = SCHEMA_VERSION
    id: str
    engine: str
    engine_version: str | None
    """With the commit, where the engine states one: 0.36.0rc1.dev12+g5013de39."""
    model: str
    gpu: str | None
    """None on a CPU, and where the evidence does not name it."""
    settings: dict[str, JsonValue]
    """The settings that the user asked for."""
    outcome: Outcome
    reason: str | None = None
    """Why the outcome is not `ok`, in the engine's words where it gave any."""
    failure: FailureDetails | None = None
    """The numbers in the engine's error message. None if there is no message."""
    observed: Figures
    predicted: Figures | None
    simulated: Figures | None = None
    """Those of a simulated start, which has no observed figure, rank, source or witness."""
    simulation: SimulationDetails | None = None

    sources: dict[str, str] = Field(default_factory=dict)
    """The source of each observed figure."""
    unknown: dict[str, str] = Field(default_factory=dict)
    """The reason for each observed figure that is None."""
    witnesses: dict[str, dict[str, int | float]] = Field(default_factory=dict)
    """The figures that each source reported, whether or not they were chosen."""
    unexplained_bytes: int | None = None
    """The sampled peak less weights, non-torch memory, graphs and pool."""
    peak_kv_usage: float | None = None
    """The highest share of the pool that was seen in use."""
    limiting_rank: int | None = None
    ranks: tuple[RankFigures, ...] = ()
    engine_pools: tuple[Pool, ...] = ()
    """One for each data-parallel engine, where there are several."""
    server_pool: Pool | None = None
    """Their sum. `observed` is still one device, and the engine that it belongs to."""
    phases: tuple[PhaseMemory, ...] = ()
    workload: AnyWorkload | None = None
    """The first of `workloads`."""
    workload_result: WorkloadResult | None = None
    """The first of `workload_results`."""
    workloads: tuple[AnyWorkload, ...] = ()
    workload_results: tuple[WorkloadResult, ...] = ()
    """One for each workload, in order. There are none if the server never became ready."""
    watch: Watch | None = None
    prediction: Prediction | None = None
    diagnosis: Diagnosis | None = None

    made_by: MadeBy = "run"
    origin: str | None = None
    """The log that was imported, or the server that was watched."""
    backend: str | None = None
    """`cuda`, `cpu`, `rocm` and so on, where the evidence tells."""
    last_phase: Phase | None = None
    """The phase in which the evidence ends or the failure happened."""
    gpu_total_bytes: int | None = None
    """The device's total memory as CUDA reports it."""
    assumed_settings: tuple[str, ...] = ()
    """The settings that the evidence does not show. The prediction takes their defaults."""
    effective_settings: dict[str, JsonValue] = Field(default_factory=dict)
    """What we launched with, overlaid with what the engine says that it resolved."""
    env: dict[str, str] = Field(default_factory=dict)
    """The variables that the user asked for. Runs are paired by them."""
    detected_env: dict[str, str] = Field(default_factory=dict)
    """The variables whose values the engine's log reveals, whether or not the user set them."""
    extra_args: tuple[str, ...] = ()
    repeat: int = 0
    compile_cache_requested: str | None = None
    compile_cache: str | None = None
    """`cold` or `warm` as the log shows it; None if nothing was compiled."""
    machine: Machine | None = None
    sampling: Sampling | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    engine_build: EngineBuild | None = None
    """None unless kvscope started the engine."""
    started_at: datetime | None = None
    duration_s: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Reasons why a figure may be wrong."""
    thresholds: dict[str, str] = Field(default_factory=dict)
    """The largest change in each figure that the scenario lets `compare` pass."""
    search: SearchStep | None = None

    @model_validator(mode="before")
    @classmethod
    def _list_a_single_workload(cls, given: object) -> object:
        """The first release stored one workload, whose figures were the record's own."""
        if not isinstance(given, Mapping) or given.get("workloads") or not given.get("workload"):
            return given
        fields = {**given, "workloads": [given["workload"]]}
        if result := given.get("workload_result"):
            used = "kv_cache_used_peak_bytes"
            first = {
                "workload": given["workload"],
                "outcome": given.get("outcome"),
                "reason": given.get("reason"),
                used: _field(given.get("observed"), used),
                f"predicted_{used}": _field(given.get("predicted"), used),
            }
            if isinstance(result, WorkloadResult):
                result = result.model_dump(exclude_unset=True)
            if isinstance(result, Mapping):
                result = first | dict(result)
            fields |= {"workload_result": result, "workload_results": [result]}
        return fields

    @field_serializer("observed", "simulated", mode="wrap")
    def _with_every_figure(
        self, figures: Figures | None, serialize: SerializerFunctionWrapHandler
    ) -> Any:
        return figures and dict.fromkeys(FIGURE_NAMES) | serialize(figures)

    def _repr_html_(self) -> str:
        remedies = (each.text for each in self.diagnosis.remedies[:3]) if self.diagnosis else ()
        summary = self.diagnosis.summary if self.diagnosis else self.reason or ""
        kind = "simulated" if self.is_simulated else "observed"
        title = " ".join([f"{self.model}: {self.outcome}.", summary, *remedies])
        return figures_table(title, {kind: self.figures, "predicted": self.predicted})

    @property
    def origin_or_id(self) -> str:
        """For messages. Only a log's later start-ups need their number."""
        return (self.origin or self.id).removesuffix("#1")

    @property
    def is_simulated(self) -> bool:
        return self.made_by == "simulation"

    @property
    def figures(self) -> Figures:
        """The observed figures, or the simulated ones. Whatever shows them must say which."""
        return self.simulated or self.observed

    def is_unrounded(self, figure: str) -> bool:
        """Whether the figure is the engine's own number, and not one from its log."""
        simulated = self.simulation.sources if self.simulation else {}
        return self.sources.get(figure) == "probe" or figure in simulated

    def setting(self, name: str) -> JsonValue:
        """Return a setting as the engine resolved it, or else as it was asked for."""
        return self.effective_settings.get(name, self.settings.get(name))

    @property
    def build_name(self) -> BuildName:
        build = self.engine_build
        return BuildName(self.engine_version, build.source if build else None)

    @property
    def engine_count(self) -> int:
        return len(self.engine_pools) or 1

    @property
    def pool(self) -> Pool | Figures:
        """The figures that have the whole server's blocks, tokens and concurrency."""
        return self.server_pool or self.figures

    @property
    def release(self) -> Version | None:
        """A development build counts as the release that it leads to."""
        return _release(self.engine_version)

    @property
    def on_cpu(self) -> bool:
        return self.backend == "cpu" or (self.made_by == "run" and self.gpu is None)

    @property
    def device(self) -> str:
        return self.gpu or ("CPU" if self.on_cpu else "unknown")

    @property
    def was_shared(self) -> bool:
        """Whether another process used one of its GPUs."""
        return self.sampling is not None and any(device.shared for device in self.sampling.devices)

    @property
    def is_final(self) -> bool:
        """Whether a retry would add nothing. A failure on a shared GPU is worth a retry."""
        return self.outcome is Outcome.OK or (self.outcome.is_result and not self.was_shared)


def _field(figures: object, name: str) -> object:
    return figures.get(name) if isinstance(figures, Mapping) else getattr(figures, name, None)


class MeasuredStart(NamedTuple):
    """A record with the inputs of its prediction, which is what `calibrate` fits."""

    record: Record
    request: Request
    config: dict[str, Any] | None
    """The model's config.json, if it could be loaded."""
    figures: dict[str, Any]
    """The limiting rank's figures. They include `rank` only if the source names it."""
    unshown: tuple[str, ...] = ()
    """The settings that the request has at their defaults only because the evidence lacks them.

    `model` is among them where only its name, or an option for many logs, points to the config.
    """


class IncompleteStart(NamedTuple):
    """An imported or attached record that lacks an input of its prediction."""

    record: Record
    missing: tuple[str, ...]
    """Of `model`, `gpu` and `engine_version`."""
    unshown: tuple[str, ...]
    may_be_fetched: bool
    """Whether its model is named as on the Hub, which has not been asked for it."""
