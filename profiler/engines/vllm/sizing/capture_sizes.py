"""The batch sizes, in tokens, for which vLLM captures CUDA graphs."""

from collections.abc import Callable, Iterable
from math import ceil, floor, log2
from typing import NamedTuple

from profiler.architecture.model import Architecture
from profiler.core.settings import Settings
from profiler.engines.vllm.releases import Traits
from profiler.hardware import Gpu

_BLACKWELL = 10
_USUAL_LIMIT = 512
_BLACKWELL_PREFILL_LIMIT = 8192
_INTERACTIVE_SIZES = range(1, 33)


class Batch(NamedTuple):
    tokens: int
    requests: int
    decode_tokens: int
    """Of one request in a decoding step: 1, and its speculative tokens."""
    is_interactive: bool


class CaptureSizes(NamedTuple):
    mixed: tuple[int, ...] = ()
    """For any batch."""
    decode: tuple[int, ...] = ()
    """For a batch in which every request decodes."""


def capture_sizes(
    asked: Settings, traits: Traits, model: Architecture, gpu: Gpu, batch: Batch
) -> CaptureSizes:
    is_blackwell = int(gpu.compute_capability or 0) == _BLACKWELL
    is_default = not (asked.cudagraph_capture_sizes or asked.max_cudagraph_capture_size)
    step = batch.decode_tokens
    if is_blackwell and is_default and traits.captures_long_prefills and not _has_own_cap(model):
        limit = min(_BLACKWELL_PREFILL_LIMIT, batch.tokens)
        sizes = _grid(limit, lambda size: min(size, max(8, size / 4), 0.07 * max(size, 4096)))
        sizes |= {size for size in _INTERACTIVE_SIZES if batch.is_interactive}
        requests = _grid(batch.requests, lambda count: 0.65 * count ** (2 / 3))
        return CaptureSizes(_within(sizes, limit), _within((n * step for n in requests), limit))
    limit = traits.blackwell_capture_cap if is_blackwell else _USUAL_LIMIT
    shared = _shared_sizes(asked, traits, model, batch, limit)
    whole_requests = (step * ceil(size / step) for size in shared)
    largest = min(batch.requests * step, max(shared, default=0))
    return CaptureSizes(shared, _within(whole_requests, largest))


def _has_own_cap(model: Architecture) -> bool:
    return model.model_type == "gpt_oss"


def _shared_sizes(
    asked: Settings, traits: Traits, model: Architecture, batch: Batch, largest: int
) -> tuple[int, ...]:
    if asked.cudagraph_capture_sizes:
        return tuple(size for size in asked.cudagraph_capture_sizes if size <= batch.tokens)
    is_coarse, step = traits.has_coarse_capture_grid, batch.decode_tokens
    if _has_own_cap(model):
        largest, is_coarse = 1024, True
    elif traits.caps_capture_at_twice_the_batch:
        largest = min(largest, 2 * batch.requests * step)
    largest = min(asked.max_cudagraph_capture_size or largest, batch.tokens)
    sizes = {1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16 if is_coarse else 8)}
    has_cap = asked.max_cudagraph_capture_size or _has_own_cap(model)
    if traits.captures_request_limit and not has_cap:
        sizes |= {step * count for count in {*sizes, batch.requests} if count <= batch.requests}
    if batch.is_interactive:
        sizes.update(_INTERACTIVE_SIZES)
    if traits.captures_token_limit:
        sizes.add(batch.tokens)
    return _within(sizes, largest)


def _grid(limit: int, gap_after: Callable[[int], float]) -> set[int]:
    """Each gap is rounded down to a power of two, of which the next size is a multiple."""
    sizes, size = {limit}, 1
    while size < limit:
        sizes.add(size)
        gap = 2 ** floor(log2(max(1, gap_after(size))))
        size += gap - size % gap
    return sizes


def _within(sizes: Iterable[int], largest: int) -> tuple[int, ...]:
    return tuple(sorted({size for size in sizes if size <= largest}))
