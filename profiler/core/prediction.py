"""The analytical model's answer."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

from profiler.core.figures import Figures, Outcome, RankFigures
from profiler.core.notebook import figures_table
from profiler.core.value_types import DEFAULT_ENGINE

FigureSource = Literal["simulation", "calibration", "both", "model"]
"""`both` is the engine's own arithmetic on inputs from the calibration or the model."""


class RiskKind(StrEnum):
    MAY_NOT_START = "may_not_start"
    """It is predicted to start, but does not at the low end of the interval."""
    TIGHT_WARMUP = "tight_warmup"
    """So little stays free that fragmentation can fail the warm-up."""
    UNMODELLED_MEMORY = "unmodelled_memory"
    """An argument takes memory that the figures leave out."""


@dataclass(frozen=True)
class Risk:
    """A warning that a program may need to act on."""

    kind: RiskKind
    message: str


def verdict(
    outcome: Outcome | None, reason: str | None, risks: Iterable[Risk]
) -> tuple[Outcome | None, str | None]:
    """Memory that is left out can only do harm, so a failure stands and a success does not."""
    left_out = [each.message for each in risks if each.kind is RiskKind.UNMODELLED_MEMORY]
    return (None, " ".join(left_out)) if left_out and outcome is Outcome.OK else (outcome, reason)


@dataclass(frozen=True, kw_only=True)
class Baselines:
    """Totals for all GPUs, to serve one request of full length."""

    model_bytes: int
    parameter_rule_bytes: int
    kv_rule_bytes: int


@dataclass(frozen=True, kw_only=True)
class PredictedLoad:
    """One workload at its peak, on the limiting rank."""

    kv_cache_used_peak_bytes: int
    kv_cache_needed_bytes: int
    """What the requests would take of a pool that had no limit."""
    exceeds_pool: bool
    """If so, requests wait or are preempted."""


@dataclass(frozen=True, kw_only=True)
class KvGroup:
    """Layers that share a block table."""

    kind: str
    """The engine's name for their kind of cache."""
    layers: int
    block_tokens: int
    block_bytes: int
    """For all of its layers together."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    outcome: Outcome | None
    """None if the model cannot tell whether the engine starts."""
    reason: str | None = None
    """Why it would not start, or why that cannot be told."""
    predicted: Figures
    interval: dict[str, tuple[int | float, int | float]] = field(default_factory=dict)
    """For each figure, the range that should hold nine in ten measurements."""
    longest_context: int | None = None
    """The largest max_model_len that the predicted pool and the model allow."""
    is_calibrated: bool = False
    """Whether the constants were fitted on this very release, GPU and layout."""
    engine: str = DEFAULT_ENGINE
    engine_version: str | None = None
    gpu: str | None = None
    gpu_total_bytes: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """With the release's defaults filled in."""
    ranks: tuple[RankFigures, ...] = ()
    workloads: tuple[PredictedLoad | None, ...] = ()
    """In the request's order, where the engine's model predicts KV in use. None for a command."""
    baselines: Baselines | None = None
    warnings: tuple[str, ...] = ()
    risks: tuple[Risk, ...] = ()
    """Each has its message among the warnings too."""
    method: Literal["model", "simulation"] = "model"
    """The fields below are filled only by a simulation."""
    sources: dict[str, FigureSource] = field(default_factory=dict)
    kv_layout: tuple[KvGroup, ...] = ()
    attention_backends: tuple[str, ...] = ()

    def risk(self, *kinds: RiskKind) -> Risk | None:
        return next((each for each in self.risks if each.kind in kinds), None)

    def _repr_html_(self) -> str:
        verdict = "It starts." if self.outcome is Outcome.OK else self.reason or ""
        return figures_table(" ".join([verdict, *self.warnings]), {"predicted": self.predicted})

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return asdict(self)
