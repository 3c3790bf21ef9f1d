"""What an engine that we did not start says of its own set-up."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from profiler.core.diagnosis import FailureDetails
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.settings import SETTING_NAMES, Settings


@dataclass
class Deployment:
    engine: str
    version: str | None = None
    likely_version: str | None = None
    """Where the evidence states none, but has the marks of a release."""
    model: str | None = None
    gpu: str | None = None
    gpu_total_bytes: int | None = None
    backend: str | None = None
    """`cuda`, `cpu`, `rocm` and so on."""
    asked: dict[str, Any] = field(default_factory=dict)
    """The settings that it was given."""
    extra_args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """Variables that would select what it was seen to do."""
    unshown: tuple[str, ...] = ()
    """Settings that shape memory, and that may have had any value."""
    has_started: bool = False


def valid_settings(stated: dict[str, Any]) -> dict[str, Any]:
    """Those of `stated` that are settings with a value that we know, as JSON values."""
    settings: dict[str, Any] = {}
    for name, value in stated.items():
        if name in SETTING_NAMES:
            with suppress(ValueError):
                settings |= Settings.parse({name: value}).given()
    return settings


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    message: str
    phase: Phase | None = None
    details: FailureDetails = field(default_factory=FailureDetails)


@dataclass
class Readings:
    """What one source says. A figure that it does not speak of is left out."""

    shared: dict[str, float] = field(default_factory=dict)
    """Figures of the whole engine, such as the block count."""
    ranks: list[RankFigures] = field(default_factory=list)
    limiting_rank: int | None = None
    used_blocks: int | None = None
    """KV blocks in use at the workload's peak."""
    peak_kv_usage: float | None = None
    """The same as a share of the pool, from a source that does not know the blocks."""
    settings: dict[str, object] = field(default_factory=dict)
    """As the engine resolved them."""
    versions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
    compile_cache: str | None = None
    not_applicable: dict[str, str] = field(default_factory=dict)
    """Figures that do not exist in this run, with the reason."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to doubt what it says."""
