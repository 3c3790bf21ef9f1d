"""Samples memory from a separate process, where kvscope's own work cannot delay a reading.

`client` is kvscope's side. `child` is the other process, which polls a `Source` from `gpu` or
`host`. The child imports this file, so it must import nothing slow, such as pydantic.
"""

from typing import Protocol, TypedDict

Sample = list[int | None]
"""Bytes in use on each device; None where the read failed."""

STALL_S = 1.0
"""A reading says nothing about a moment this much later."""


class DeviceStatus(TypedDict, total=False):
    """The fields of a SampledDevice that only the source can fill in."""

    other_processes: int | None
    shared: bool
    sharing_note: str | None
    errors: tuple[str, ...]


class Report(TypedDict):
    method: str
    baseline: Sample
    latest: Sample
    latest_at: float
    """By time.monotonic(), which all processes share."""
    device_status: list[DeviceStatus]
    rate_hz: float | None
    largest_gap_s: float | None
    errors: list[str]
    final: bool


class Source(Protocol):
    """`method`, `device_status` and `errors` are called from another thread. None may block."""

    def take_baseline(self) -> Sample: ...

    def read(self) -> Sample: ...

    def refresh(self, now: float, keeper_pid: int | None) -> None:
        """Do any slower work that is due. It is called before each read."""

    def method(self) -> str: ...

    def device_status(self) -> list[DeviceStatus]: ...

    def errors(self) -> list[str]: ...
