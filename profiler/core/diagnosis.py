"""What a start's figures mean for the person who has to act on them."""

from pydantic import Field, JsonValue

from profiler.core.fields import Data
from profiler.core.figures import Phase


class Remedy(Data):
    text: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The changes, where they can be put as settings."""


class Diagnosis(Data):
    stage: Phase | None = None
    """Where a start failed."""
    summary: str
    shortfall_bytes: int | None = None
    remedies: tuple[Remedy, ...] = ()
