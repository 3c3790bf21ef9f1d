"""Reads one GPU's memory through whichever of NVML's two interfaces the driver offers."""

from ctypes import byref, c_uint64
from typing import Any

import pynvml

from profiler.core.units import MIB

MOST_IDLE_BYTES = {2: 256 * MIB, 1: 1536 * MIB}
"""By version of the interface. An idle A100 reads 8 MB in v2 and 912 MB in v1."""


class MemoryGauge:
    """It keeps to the version that first answers, since v1's `used` includes reserved memory."""

    def __init__(self) -> None:
        self.version: int | None = None
        self._query: Any = None
        answer = pynvml.c_nvmlMemory_v2_t(version=pynvml.nvmlMemory_v2)
        self._answer = byref(answer)
        self._used = c_uint64.from_buffer(answer, pynvml.c_nvmlMemory_v2_t.used.offset)

    def used_bytes(self, handle: object) -> int:
        """The polling path. The binding's own wrapper builds a new structure for each call."""
        if self.version != 2:
            return int(self.read(handle).used)
        if self._query is None:
            self._query = pynvml.nvmlLib.nvmlDeviceGetMemoryInfo_v2
        if code := self._query(handle, self._answer):
            raise pynvml.NVMLError(code)
        return self._used.value

    def read(self, handle: object) -> Any:
        """Return NVML's memory structure, or raise NVMLError."""
        if self.version == 2:
            return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        if self.version == 1:
            return pynvml.nvmlDeviceGetMemoryInfo(handle)
        try:
            memory, version = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2), 2
        except pynvml.NVMLError:  # drivers before R510, and WSL
            memory, version = pynvml.nvmlDeviceGetMemoryInfo(handle), 1
        if not memory.total:  # how some unified-memory systems say that they cannot answer
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self.version = version
        return memory
