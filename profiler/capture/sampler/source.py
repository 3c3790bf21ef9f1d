"""What the sampling loop needs from a kind of memory, and what it tells kvscope."""

from typing import Protocol, TypedDict

Readings = list[int | None]
"""Bytes in use on each device; None where the read failed."""

STALL_S = 1.0
"""A reading says nothing about a moment this much later."""


class Findings(TypedDict, total=False):
    """The fields of a SampledDevice that only the source can fill in."""

    other_processes: int | None
    shared: bool
    sharing_note: str | None
    errors: tuple[str, ...]


class Report(TypedDict):
    method: str
    baseline: Readings
    latest: Readings
    latest_at: float
    """By time.monotonic(), which all processes share."""
    findings: list[Findings]
    rate_hz: float | None
    largest_gap_s: float | None
    errors: list[str]
    final: bool


class Source(Protocol):
    """`method`, `findings` and `errors` are called from another thread, and must never block."""

    def take_baseline(self) -> Readings: ...

    def read(self) -> Readings: ...

    def tend(self, now: float, keeper_pid: int | None) -> None:
        """Do any slower work that is due. It is called before each read."""

    def method(self) -> str: ...

    def findings(self) -> list[Findings]: ...

    def errors(self) -> list[str]: ...
