"""The input of a record: what was deployed, and what each source reports about it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from profiler.core.diagnosis import FailureDetails
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.request import Request
from profiler.core.settings import SETTING_NAMES, Settings


@dataclass(kw_only=True)
class Deployment:
    """An engine with its model, device and settings. What the evidence does not show is None."""

    engine: str
    version: str | None = None
    likely_version: str | None = None
    """A guess from the engine's arguments, where the evidence states no version."""
    model: str | None = None
    gpu: str | None = None
    gpu_total_bytes: int | None = None
    backend: str | None = None
    """`cuda`, `cpu`, `rocm` and so on."""
    device_count: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the user asked for."""
    launched_settings: dict[str, Any] = field(default_factory=dict)
    """The settings that apply wherever no source reports another value."""
    env: dict[str, str] = field(default_factory=dict)
    """The variables that the user asked for."""
    extra_args: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    """Settings that affect memory and that the evidence does not show."""
    has_started: bool = False

    request: Request | None = None
    """The request to predict. None if the model, the GPU or the version is unknown."""
    config: dict[str, Any] | None = None
    """The model's config.json."""
    is_inferred: bool = False
    """Whether it was worked out from the engine's output and the user's overrides."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    message: str
    """Empty where only the outcome is known."""
    phase: Phase | None = None
    details: FailureDetails = field(default_factory=FailureDetails)

    def in_stage(self, outcome: Outcome, phase: Phase | None) -> "Failure":
        """For one who knows more than the log's own lines show."""
        details = self.details.model_copy(update={"stage_is_unknown": None})
        return Failure(outcome, self.message, phase, details)


@dataclass
class Engines:
    """What a source reports about a server that has several data-parallel engines."""

    count: int
    ranks_each: int | None = None
    """Ranks are numbered through the engines, in their order."""
    blocks: int | None = None
    """Of all engines together."""
    kv_usage: Sequence[Sequence[float]] = ()
    """At each reading, the share of each engine's pool that was in use."""
    reserved_blocks: int = 0
    """The blocks of each pool that such a share leaves out."""


@dataclass
class Readings:
    """What one source reports, such as the log or the metrics. Other figures are left out."""

    shared: dict[str, float] = field(default_factory=dict)
    """Figures that hold for every rank, such as the block count."""
    ranks: list[RankFigures] = field(default_factory=list)
    limiting_rank: int | None = None
    engines: Engines | None = None
    peak_kv_usage: float | None = None
    """The highest share of the pool that was seen in use."""
    usable_blocks: int | None = None
    """The blocks that such a share is of, where the source counts blocks."""
    settings: dict[str, object] = field(default_factory=dict)
    """The settings as the engine resolved them."""
    env: dict[str, str] = field(default_factory=dict)
    """The engine's variables, with the values that select what it was seen to do."""
    versions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
    compile_cache: str | None = None
    not_applicable: dict[str, str] = field(default_factory=dict)
    """Figures that do not exist in this run, each with the reason."""
    warnings: list[str] = field(default_factory=list)


def valid_settings(stated: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `stated` that are settings with a valid value, as JSON values."""
    settings: dict[str, Any] = {}
    for name, value in stated.items():
        if name in SETTING_NAMES:
            with suppress(ValueError):
                settings |= Settings.parse({name: value}).given()
    return settings
