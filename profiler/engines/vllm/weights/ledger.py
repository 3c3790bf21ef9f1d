"""Follows a stage's allocations in vLLM's order, and accounts for them as terms."""

from collections import Counter
from math import prod

from profiler.engines.vllm.weights.allocator import SMALL_BYTES, Allocator, Block
from profiler.engines.vllm.weights.loading import Term
from profiler.engines.vllm.weights.storage import Stored

Group = tuple[Stored, ...]
"""Tensors that are made together, as those of one layer are."""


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
