"""The sizes and splitting rules of PyTorch's CUDA caching allocator, on one stream."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass

MIB = 2**20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = MIB
_SEGMENT_GRANULE = 2 * MIB
_LARGEST_SHARED_BLOCK = 10 * MIB
_SHARED_SEGMENT = 20 * MIB


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(slots=True, eq=False)
class Block:
    start: int
    size: int
    pool: list[Block]
    """The free blocks of its size class, smallest first."""
    before: Block | None = None
    after: Block | None = None
    is_free: bool = False

    def __lt__(self, other: Block) -> bool:
        return (self.size, self.start) < (other.size, other.start)


class CachingAllocator:
    def __init__(self, before_reserving: Callable[[int], None]) -> None:
        """`before_reserving` is called with the size of each segment that the driver must give."""
        self.peak_bytes = self.reserved_bytes = 0
        self._before_reserving = before_reserving
        self._allocated = self._next_address = 0
        self._max_split = math.inf
        self._small: list[Block] = []
        self._large: list[Block] = []
        self._freed: list[Block] = []

    @property
    def allocated_bytes(self) -> int:
        self._merge_freed_blocks()
        return self._allocated

    def allocate(self, size: int) -> Block:
        self._merge_freed_blocks()
        size = round_up(size, _SMALLEST_BLOCK)
        pool = self._small if size <= _LARGEST_SMALL_BLOCK else self._large
        best_fit = bisect_left(pool, Block(-1, size, pool))
        limit = self._max_split if size < self._max_split else size + _SHARED_SEGMENT
        is_cached = best_fit < len(pool) and pool[best_fit].size < limit
        block = pool.pop(best_fit) if is_cached else self._new_segment(size, pool)
        rest = block.size - size
        if rest and (pool is self._small or (rest > MIB and size < self._max_split)):
            tail = Block(block.start + size, rest, pool, block, block.after, is_free=True)
            if block.after:
                block.after.before = tail
            block.size, block.after = size, tail
            insort(pool, tail)
        block.is_free = False
        self._allocated += block.size
        self.peak_bytes = max(self.peak_bytes, self._allocated)
        return block

    def free(self, block: Block) -> None:
        """It is only queued, because the garbage collector can call this inside `allocate`."""
        self._freed.append(block)

    def empty_cache(self) -> None:
        self._merge_freed_blocks()
        for pool in (self._small, self._large):
            self.reserved_bytes -= sum(b.size for b in pool if not (b.before or b.after))
            pool[:] = [b for b in pool if b.before or b.after]

    def reset_peak(self) -> None:
        self.peak_bytes = self.allocated_bytes

    def configure(self, settings: str) -> None:
        """`settings` has the form of PYTORCH_CUDA_ALLOC_CONF."""
        found = re.search(r"max_split_size_mb:(\d+)", settings)
        self._max_split = int(found[1]) * MIB if found else math.inf

    def _new_segment(self, size: int, pool: list[Block]) -> Block:
        is_shared = _LARGEST_SMALL_BLOCK < size < _LARGEST_SHARED_BLOCK
        segment = _SHARED_SEGMENT if is_shared else round_up(size, _SEGMENT_GRANULE)
        self._before_reserving(segment)
        self.reserved_bytes += segment
        self._next_address += segment
        return Block(self._next_address - segment, segment, pool)

    def _merge_freed_blocks(self) -> None:
        while self._freed:
            block = self._freed.pop()
            self._allocated -= block.size
            pool, before, after = block.pool, block.before, block.after
            if before and before.is_free:
                pool.pop(bisect_left(pool, before))
                block.start, block.size = before.start, block.size + before.size
                block.before = before.before
            if after and after.is_free:
                pool.pop(bisect_left(pool, after))
                block.size, block.after = block.size + after.size, after.after
            if block.before:
                block.before.after = block
            if block.after:
                block.after.before = block
            block.is_free = True
            insort(pool, block)
