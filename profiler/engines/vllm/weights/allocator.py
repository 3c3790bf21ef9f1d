"""Simulates PyTorch's CUDA caching allocator, and adds up what loading a model allocates.

"Model loading took" is the allocator's own count, and a block can be larger than its tensor: a
remainder of up to 1 MiB is not split off. Over hundreds of tensors, that is 1% of a small model.
"""

from bisect import bisect_left, insort
from collections import Counter
from math import prod
from typing import NamedTuple

from profiler.architecture.tensors import round_up
from profiler.core.units import MIB
from profiler.engines.vllm.weights.tensor_sizes import LoadedTensor

_BLOCK_ALIGNMENT = 512
_SMALL_BYTES = MIB
"""Tensors up to this size come from a separate pool, where rounding is negligible."""
_OWN_SEGMENT_FROM = 10 * MIB
_SHARED_SEGMENT = 20 * MIB
_SEGMENT_ALIGNMENT = 2 * MIB
_MAX_SPLIT = 20 * MIB
_NO_ADDRESS = -1

_Span = tuple[int, int]
"""Size and address."""
_Block = tuple[int, int, int]
"""Size, address, and the bytes of it that were not requested."""
TensorGroup = tuple[LoadedTensor, ...]
"""Tensors that are allocated together, such as those of one layer."""


class Allocator:
    def __init__(self, *, splits_large_blocks: bool) -> None:
        self.rounding = 0
        """The allocated bytes that no tensor requested."""
        self._splits_large_blocks = splits_large_blocks
        self._free: list[_Span] = []
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._next_address = 0

    def allocate(self, requested: int) -> _Block:
        size = round_up(requested, _BLOCK_ALIGNMENT)
        address = _NO_ADDRESS
        if size > _SMALL_BYTES:
            found, address = self._best_fit(size) or self._new_segment(size)
            if found - size > _SMALL_BYTES and (self._splits_large_blocks or size < _MAX_SPLIT):
                self._put(found - size, address + size)
            else:
                size = found
        self.rounding += size - requested
        return size, address, size - requested

    def free(self, block: _Block) -> None:
        size, address, unused = block
        self.rounding -= unused
        if address == _NO_ADDRESS:
            return
        if after := self._free_from.get(address + size):
            self._take(after, address + size)
            size += after
        if before := self._free_until.get(address):
            self._take(before, address - before)
            size, address = size + before, address - before
        self._put(size, address)

    def _best_fit(self, size: int) -> _Span | None:
        index = bisect_left(self._free, (size, 0))
        if index == len(self._free):
            return None
        block = self._free[index]
        too_large = _MAX_SPLIT if size < _MAX_SPLIT else size + _SHARED_SEGMENT
        if not self._splits_large_blocks and block[0] >= too_large:
            return None
        self._take(*block)
        return block

    def _new_segment(self, size: int) -> _Span:
        size = _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else round_up(size, _SEGMENT_ALIGNMENT)
        address = self._next_address
        self._next_address += size + _BLOCK_ALIGNMENT  # the gap keeps segments from merging
        return size, address

    def _put(self, size: int, address: int) -> None:
        insort(self._free, (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _take(self, size: int, address: int) -> None:
        del self._free[bisect_left(self._free, (size, address))]
        del self._free_from[address], self._free_until[address + size]


class Term(NamedTuple):
    """One row of `estimate --explain`."""

    label: str
    formula: str
    bytes: int


class StageMemory:
    """Replays one pipeline stage's allocations in vLLM's order, and reports them as terms."""

    def __init__(self, allocator: Allocator | None) -> None:
        """`allocator` is None on a CPU, where only the tensors' own bytes are measured."""
        self._allocator = allocator
        self._groups: Counter[TensorGroup] = Counter()
        self._buffers: list[Term] = []
        self._to_repack: list[tuple[_Block, int]] = []

    def count(self, group: TensorGroup, times: int = 1) -> None:
        """Adds parameters to the terms. `allocate` simulates their allocation."""
        self._groups[group] += times

    def allocate(self, group: TensorGroup) -> None:
        if allocator := self._allocator:
            for loaded in group:
                scale_bytes = 0 if loaded.has_separate_scales else loaded.scale_bytes
                for size in (loaded.weight_bytes, scale_bytes):
                    if size > _SMALL_BYTES:
                        block = allocator.allocate(size)
                        if loaded.is_repacked:
                            self._to_repack.append((block, size))

    def add_buffer(self, term: Term) -> None:
        self._buffers.append(term)
        if self._allocator:
            self._allocator.allocate(term.bytes)

    def add_rope(self, positions: int, width: int, element_bytes: int) -> None:
        """Computing the table in FP32 leaves free blocks behind, which later tensors reuse."""
        size = positions * width * element_bytes
        formula = f"{positions:,} positions × {width} × {element_bytes} B"
        self._buffers.append(Term("RoPE table", formula, size))
        if allocator := self._allocator:
            half = positions * width * 2
            temporary = [allocator.allocate(n) for n in (positions * 4, half, half, half)]
            table = allocator.allocate(2 * half)
            for block in temporary:
                allocator.free(block)
            if element_bytes < 4:
                allocator.allocate(size)
                allocator.free(table)

    def repack(self) -> None:
        if allocator := self._allocator:
            for block, size in self._to_repack:
                allocator.allocate(size)
                allocator.free(block)

    def parameter_terms(self) -> list[Term]:
        parts: dict[str, Counter[LoadedTensor]] = {}
        for group, times in self._groups.items():
            for loaded in group:
                parts.setdefault(loaded.part, Counter())[loaded] += times
        return [_term(part, tensors) for part, tensors in parts.items()]

    def buffer_terms(self) -> list[Term]:
        if not self._allocator or not (rounding := self._allocator.rounding):
            return self._buffers
        formula = "unused ends of PyTorch's memory blocks, too small to split off"
        return [*self._buffers, Term("allocator rounding", formula, rounding)]


def _term(part: str, tensors: Counter[LoadedTensor]) -> Term:
    matrices: dict[tuple[int, int], list[str]] = {}
    vectors: Counter[int] = Counter()
    total = scales = 0
    for loaded, times in tensors.items():
        total += times * (loaded.weight_bytes + loaded.scale_bytes)
        scales += times * loaded.scale_bytes
        if loaded.shape[-1] == 1:
            vectors[loaded.bits] += times * prod(loaded.shape)
        else:
            shape = "×".join(f"{side:,}" for side in loaded.shape)
            matrices.setdefault((times, loaded.bits), []).append(shape)
    pieces = [
        f"{f'{times} × ' if times > 1 else ''}{_sum(shapes)} × {bits / 8:g} B"
        for (times, bits), shapes in matrices.items()
    ]
    pieces += [f"{elements:,} × {bits / 8:g} B" for bits, elements in vectors.items()]
    if scales:
        pieces.append(f"{scales:,} B of scales")
    return Term(part, " + ".join(pieces), total)


def _sum(addends: list[str]) -> str:
    return addends[0] if len(addends) == 1 else f"({' + '.join(addends)})"
