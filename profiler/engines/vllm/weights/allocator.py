"""PyTorch's CUDA caching allocator, as far as it decides what counts as allocated.

"Model loading took" is the allocator's own count, and a block can be larger than its tensor: a
rest of up to 1 MiB is not split off. Over a few hundred tensors, that reaches 1% of a small model.
"""

from bisect import bisect_left, insort

from profiler.architecture.tensors import round_up
from profiler.core.units import MIB

_GRANULE = 512
SMALL_BYTES = MIB
"""Tensors up to this size come from a pool of their own, and lose next to nothing."""
_OWN_SEGMENT_FROM = 10 * MIB
_SHARED_SEGMENT = 20 * MIB
_SEGMENT_GRANULE = 2 * MIB
_MAX_SPLIT = 20 * MIB
_NO_ADDRESS = -1

Span = tuple[int, int]
"""Size and address."""
Block = tuple[int, int, int]
"""Size, address, and the bytes of it that were not asked for."""


class Allocator:
    def __init__(self, *, splits_large_blocks: bool) -> None:
        self.rounding = 0
        """The allocated bytes that no tensor asked for."""
        self._splits_large_blocks = splits_large_blocks
        self._free: list[Span] = []
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._next_address = 0

    def allocate(self, asked: int) -> Block:
        size = round_up(asked, _GRANULE)
        address = _NO_ADDRESS
        if size > SMALL_BYTES:
            found, address = self._best_fit(size) or self._new_segment(size)
            if found - size > SMALL_BYTES and (self._splits_large_blocks or size < _MAX_SPLIT):
                self._put(found - size, address + size)
            else:
                size = found
        self.rounding += size - asked
        return size, address, size - asked

    def free(self, block: Block) -> None:
        size, address, rest = block
        self.rounding -= rest
        if address == _NO_ADDRESS:
            return
        if after := self._free_from.get(address + size):
            self._take(after, address + size)
            size += after
        if before := self._free_until.get(address):
            self._take(before, address - before)
            size, address = size + before, address - before
        self._put(size, address)

    def _best_fit(self, size: int) -> Span | None:
        index = bisect_left(self._free, (size, 0))
        if index == len(self._free):
            return None
        block = self._free[index]
        too_large = _MAX_SPLIT if size < _MAX_SPLIT else size + _SHARED_SEGMENT
        if not self._splits_large_blocks and block[0] >= too_large:
            return None
        self._take(*block)
        return block

    def _new_segment(self, size: int) -> Span:
        size = _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else round_up(size, _SEGMENT_GRANULE)
        address = self._next_address
        self._next_address += size + _GRANULE  # the gap keeps segments from merging
        return size, address

    def _put(self, size: int, address: int) -> None:
        insort(self._free, (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _take(self, size: int, address: int) -> None:
        del self._free[bisect_left(self._free, (size, address))]
        del self._free_from[address], self._free_until[address + size]
