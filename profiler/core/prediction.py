"""The analytical model's answer."""

from dataclasses import asdict, dataclass, field
from typing import Any

from profiler.core.figures import Figures, Outcome, RankFigures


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
