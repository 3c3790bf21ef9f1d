"""Reads one GPU's memory through whichever of NVML's two interfaces the driver offers."""

from typing import Any

import pynvml


class MemoryGauge:
    """It keeps to the version that first answers, since v1's `used` includes reserved memory."""

    def __init__(self) -> None:
        self.version: int | None = None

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
