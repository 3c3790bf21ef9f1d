"""What a start's figures mean for the person who has to act on them."""

from typing import Literal

from pydantic import Field, JsonValue

from profiler.core.figures import Phase
from profiler.core.value_types import Data


class Remedy(Data):
    text: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The changes, where they can be put as settings."""
    checked_by: Literal["model", "figures"] | None = None
    """Our model, or arithmetic on the engine's own figures. None gives only a direction."""


class Diagnosis(Data):
    stage: Phase | None = None
    """Where a start failed."""
    summary: str
    shortfall_bytes: int | None = None
    """On one device. Where an allocation failed, it is a lower bound."""
    remedies: tuple[Remedy, ...] = ()
    """Alternatives, the least drastic first."""
