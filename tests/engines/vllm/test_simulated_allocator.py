"""The simulator's copy of PyTorch's caching allocator, which needs neither torch nor vLLM."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.engines.vllm.simulation.child.kvscope_simulator.allocator import MIB, CachingAllocator


def new_allocator():
    return CachingAllocator(lambda size: None)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB or less is not split off
        (10 * MIB + 512, 10 * MIB + 512, 12 * MIB),
    ],
)
def test_sizes_are_rounded_as_pytorch_does(size, allocated, reserved):
    allocator = new_allocator()
    allocator.allocate(size)
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (allocated, reserved)


@pytest.mark.parametrize(("settings", "reserved"), [("", 100), ("max_split_size_mb:20", 112)])
def test_a_cached_segment_is_split_unless_it_is_above_the_limit(settings, reserved):
    allocator = new_allocator()
    allocator.configure(settings)
    allocator.free(allocator.allocate(100 * MIB))
    allocator.allocate(12 * MIB)
    assert allocator.reserved_bytes == reserved * MIB
    assert allocator.peak_bytes == 100 * MIB


@given(st.lists(st.integers(1, 64 * MIB), min_size=1, max_size=30), st.randoms())
def test_blocks_never_overlap_and_all_memory_comes_back(sizes, random):
    allocator, held = new_allocator(), []
    for size in sizes:
        held.append(allocator.allocate(size))
        if random.random() < 0.4:
            allocator.free(held.pop(random.randrange(len(held))))
    spans = sorted((block.start, block.start + block.size) for block in held)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert allocator.allocated_bytes == sum(block.size for block in held)
    for block in held:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (0, 0)
