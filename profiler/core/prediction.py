"""The analytical model's answer."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from profiler.core.figures import Figures, Outcome, RankFigures

MAY_NOT_START = "At the low end of the interval, it does not start."


@dataclass(frozen=True, kw_only=True)
class Baselines:
    """Totals for all GPUs, to serve one request of full length."""

    model_bytes: int
    parameter_rule_bytes: int
    kv_rule_bytes: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    outcome: Outcome | None
    """None if the model cannot tell whether the engine starts."""
    reason: str | None = None
    """Why it would not start."""
    predicted: Figures
    interval: dict[str, tuple[int | float, int | float]] = field(default_factory=dict)
    """For each figure, the range that should hold nine in ten measurements."""
    longest_context: int | None = None
    """The largest max_model_len that the predicted pool and the model allow."""
    is_calibrated: bool = False
    """Whether the constants were fitted on this very release, GPU and layout."""
    engine: str = "vllm"
    engine_version: str | None = None
    gpu: str | None = None
    gpu_total_bytes: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """With the release's defaults filled in."""
    ranks: tuple[RankFigures, ...] = ()
    baselines: Baselines | None = None
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return asdict(self)


class Need(NamedTuple):
    """What serving one request of full length takes, on all ranks together."""

    parameters: int
    bits: int
    context: int
    kv_bytes_per_token: int
    """Of the whole model, as the rule's users would look it up."""
    device_bytes: int
    """By our model."""

    @property
    def linear_kv_bytes(self) -> int:
        return self.kv_bytes_per_token * self.context


class Step(NamedTuple):
    """One line of `--explain`."""

    term: str
    formula: str
    result: str


class Room(NamedTuple):
    """How near a start comes to each way of failing, in bytes on the fullest device."""

    loaded: int
    """Free once the weights are in; negative if they do not fit."""
    activation: int
    spare: int
    """Free at the peak, with the pool and the graphs in place."""
    pool: int = 0
    request: int = 0
    """What one request of full length takes of the pool."""


class Sizing(NamedTuple):
    """A prediction, with what the rules of thumb, `--explain` and a diagnosis need."""

    prediction: Prediction
    need: Need | None = None
    """None where the engine refuses the settings."""
    steps: tuple[Step, ...] = ()
    room: Room | None = None
