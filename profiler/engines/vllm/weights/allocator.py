"""PyTorch's CUDA caching allocator, as far as it decides what counts as allocated.

"Model loading took" is the allocator's own count, and a block can be larger than its tensor: a
rest of up to 1 MiB is not split off. Over a few hundred tensors, that reaches 1% of a small model.
"""

from bisect import bisect_left, insort
from collections import Counter
from math import prod
from typing import NamedTuple

from profiler.architecture.tensors import round_up
from profiler.core.units import MIB
from profiler.engines.vllm.weights.tensor_sizes import Stored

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
Group = tuple[Stored, ...]
"""Tensors that are made together, as those of one layer are."""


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


class Term(NamedTuple):
    label: str
    formula: str
    bytes: int


class Ledger:
    def __init__(self, allocator: Allocator | None) -> None:
        """There is no allocator on a CPU, where the tensors' own bytes are what is measured."""
        self._allocator = allocator
        self._groups: Counter[Group] = Counter()
        self._buffers: list[Term] = []
        self._to_repack: list[tuple[Block, int]] = []

    def count(self, group: Group, times: int = 1) -> None:
        """Accounts for parameters. `place` gives them memory."""
        self._groups[group] += times

    def place(self, group: Group) -> None:
        if allocator := self._allocator:
            for stored in group:
                scale_bytes = 0 if stored.has_loose_scales else stored.scale_bytes
                for size in (stored.weight_bytes, scale_bytes):
                    if size > SMALL_BYTES:
                        block = allocator.allocate(size)
                        if stored.is_repacked:
                            self._to_repack.append((block, size))

    def add_buffer(self, term: Term) -> None:
        self._buffers.append(term)
        if self._allocator:
            self._allocator.allocate(term.bytes)

    def add_rope(self, positions: int, width: int, element_bytes: int) -> None:
        """Its FP32 intermediates leave free blocks behind, which later tensors are cut from."""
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
        parts: dict[str, Counter[Stored]] = {}
        for group, times in self._groups.items():
            for stored in group:
                parts.setdefault(stored.part, Counter())[stored] += times
        return [_term(part, tensors) for part, tensors in parts.items()]

    def buffer_terms(self) -> list[Term]:
        if not self._allocator or not (rounding := self._allocator.rounding):
            return self._buffers
        formula = "the rests of PyTorch's blocks that are too small to split off"
        return [*self._buffers, Term("allocator rounding", formula, rounding)]


def _term(part: str, tensors: Counter[Stored]) -> Term:
    matrices: dict[tuple[int, int], list[str]] = {}
    vectors: Counter[int] = Counter()
    total = scales = 0
    for stored, times in tensors.items():
        total += times * (stored.weight_bytes + stored.scale_bytes)
        scales += times * stored.scale_bytes
        if stored.shape[-1] == 1:
            vectors[stored.bits] += times * prod(stored.shape)
        else:
            shape = "×".join(f"{side:,}" for side in stored.shape)
            matrices.setdefault((times, stored.bits), []).append(shape)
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
