"""What a run was measured on, what its sampler saw, and what `doctor` finds on a machine."""

from dataclasses import dataclass
from typing import Literal

from profiler.core.value_types import Data

Backend = Literal["cuda", "cpu"]


class Device(Data):
    """One NVIDIA GPU or MIG instance. A figure that NVML withholds is None."""

    uuid: str
    name: str
    visible_as: str
    """The entry of CUDA_VISIBLE_DEVICES that gives the engine this device."""
    total_bytes: int | None = None
    reserved_bytes: int | None = None
    compute_capability: str | None = None

    @property
    def cuda_total_bytes(self) -> int | None:
        """CUDA's total, inferred as NVML's total less what the driver reserves."""
        if self.total_bytes is None or self.reserved_bytes is None:
            return None
        return self.total_bytes - self.reserved_bytes


class Machine(Data):
    devices: tuple[Device, ...] = ()
    driver_version: str | None = None
    cuda_version: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    host_memory_bytes: int | None = None

    @property
    def backend(self) -> Backend:
        return "cuda" if self.devices else "cpu"


class SampledDevice(Data):
    """One series of samples: a GPU by its UUID, or `host` for the server's process tree."""

    id: str
    baseline_bytes: int | None
    """In use before the server started."""
    other_processes: int | None = None
    """Most processes seen on the device that were not the server's; None if NVML hides them."""
    shared: bool = False
    """Another process held memory on the device before or during the run."""
    sharing_note: str | None = None
    """Why the device counts as shared, or why other users cannot be ruled out."""
    released: bool | None = None
    """Whether use fell back to the baseline after the server stopped; None if that is unknown."""
    errors: tuple[str, ...] = ()


class Sampling(Data):
    """A summary of one run's samples, which are in a file beside it."""

    kind: Literal["nvml", "host"]
    method: str
    """Such as `NVML memory info v2` or `resident memory of the process tree`."""
    devices: tuple[SampledDevice, ...]
    rate_hz: float | None = None
    largest_gap_s: float | None = None
    """A peak shorter than this can be missed."""
    errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "missing"]
    """`warning`: runs work, with a limit. `missing`: the default run cannot work."""
    detail: str
    next_step: str | None = None

    @property
    def advice(self) -> str:
        """The finding and the next step as sentences, for use outside `doctor`'s table."""
        return f"{self.name[0].upper()}{self.name[1:]}: {self.detail}. {self.next_step}"
