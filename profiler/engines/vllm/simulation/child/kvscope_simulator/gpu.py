"""The simulated GPU: what it is, and what holds its memory."""

import json
import os
import weakref
from typing import Any

from .allocator import MIB, Block, CachingAllocator

DEVICE_COUNT = 64
"""More than any layout on one host needs."""
_SHARED_MEMORY_KIB = {70: 96, 75: 64, 80: 163, 90: 227, 100: 227, 103: 227}
_OTHER_SHARED_MEMORY_KIB = 99


class SimulatedGpu:
    def __init__(self, name: str, sm: int, total_bytes: int, multiprocessors: int) -> None:
        """`sm` is the compute capability without its point, such as 90."""
        self.name = name
        self.sm = sm
        self.total_bytes = total_bytes
        self.multiprocessors = multiprocessors
        self.index = 0
        self.allocator = CachingAllocator(self._make_room)
        self.non_torch_bytes = 0
        self.step = "config"
        """The step of the start that is running."""
        self.out_of_memory: dict[str, Any] | None = None
        """The first allocation that did not fit. The start goes on, to tell what it needs."""
        self.storages: dict[int, Block | None] = {}
        """By the address of torch's storage object. None is memory that torch does not own."""
        self._blas_workspace: Block | None = None

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(self.sm, 10)

    @property
    def shared_memory_bytes(self) -> int:
        return _SHARED_MEMORY_KIB.get(self.sm, _OTHER_SHARED_MEMORY_KIB) * 1024

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.non_torch_bytes - self.allocator.reserved_bytes

    def take_outside_torch(self, size: int) -> None:
        self._check_fit(size)
        self.non_torch_bytes += size

    def take_briefly(self, size: int) -> None:
        """Raise torch's peak by `size` above what is allocated now."""
        if size > 0:
            self.allocator.free(self.allocator.allocate(size))

    def take_blas_workspace(self) -> None:
        """cuBLAS takes it from torch at the first matrix product, and keeps it."""
        if self._blas_workspace is None:
            size = 32 * MIB if self.sm // 10 in (9, 10) else 8320 * 1024
            self._blas_workspace = self.allocator.allocate(size)

    def hold(self, tensor: Any, is_allocated: bool = True) -> Any:
        """Count a tensor as being on this GPU for as long as its storage lives."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self.storages:
            size = storage.nbytes() if is_allocated else 0
            self.storages[storage._cdata] = self.allocator.allocate(size) if size else None
            weakref.finalize(storage, self._release, storage._cdata).atexit = False
        return tensor

    def _release(self, key: int) -> None:
        if block := self.storages.pop(key):
            self.allocator.free(block)

    def _make_room(self, size: int) -> None:
        if size > self.free_bytes:
            self.allocator.empty_cache()
        self._check_fit(size)

    def _check_fit(self, size: int) -> None:
        if size > self.free_bytes and self.out_of_memory is None:
            self.out_of_memory = {"step": self.step, "tried": size, "free": self.free_bytes}


gpu = SimulatedGpu(**json.loads(os.environ["KVSCOPE_SIMULATED_GPU"]))
"""One for the process, since vLLM remembers the GPU while it is imported."""
