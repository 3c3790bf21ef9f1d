"""How vLLM cuts its pool into blocks, and how many of them a request holds."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from profiler.architecture.model import Architecture, LatentAttention, Mixer, StateSpace
from profiler.core.errors import InputError
from profiler.engines.vllm.sizing.resolve import Resolved

_LATENT_ALIGNMENT = 128
_SPARSE_LATENT_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_SCALED_ELEMENT_BYTES = {
    "fp8_per_token_head": 1,
    "int8_per_token_head": 1,
    "int4_per_token_head": 0.5,
}


class CacheKind(NamedTuple):
    """Layers of one kind free their blocks by the same rule."""

    rule: str
    """`full`, `sliding`, `chunked` or `state`."""
    span: int
    """The window or chunk, in tokens."""
    size: int
    """Bytes per token and layer; for a state layer, per request."""


class Group(NamedTuple):
    """Layers that share a block table. Every group draws its blocks from the one pool."""

    kind: CacheKind
    block_size: int
    layers: tuple[int, ...]


class KvLayout(NamedTuple):
    groups: tuple[Group, ...]
    page_bytes: dict[int, int]
    """What one block takes in each layer."""
    token_bytes: dict[int, int]
    unsplit_bytes_per_token: int
    """Of the whole model: no head is counted twice, as it may be over several ranks."""
    tokens_in_flight: int
    state_blocks: int

    @property
    def block_size(self) -> int:
        return min(group.block_size for group in self.groups)

    def block_bytes(self, stage: range) -> int:
        return max(
            sum(self.page_bytes[layer] for layer in group.layers if layer in stage)
            for group in self.groups
        )

    def segments(self, stage: range) -> int:
        return max(sum(layer in stage for layer in group.layers) for group in self.groups)

    def bytes_per_token(self, stage: range) -> int:
        return sum(size for layer, size in self.token_bytes.items() if layer in stage)

    def blocks_per_request(self, length: int) -> int:
        """The most that a request of `length` tokens can hold, which is what vLLM budgets."""
        return sum(self.group_blocks(group, length) for group in self.groups)

    def blocks_while_decoding(self, length: int) -> int:
        total = 0
        for group in self.groups:
            kind, size = group.kind, group.block_size
            behind = {
                "sliding": max(length - kind.span, 0),
                "chunked": (length - 1) // (kind.span or 1) * kind.span,
            }.get(kind.rule, 0)
            total += 1 if kind.rule == "state" else ceil(length / size) - behind // size
        return total

    def group_blocks(self, group: Group, length: int) -> int:
        in_flight = self.tokens_in_flight
        match group.kind.rule:
            case "state":
                return self.state_blocks
            case "sliding":
                return ceil(min(group.kind.span - 1 + in_flight, length) / group.block_size) + 1
            case "chunked":
                return ceil(min(group.kind.span + in_flight, length) / group.block_size)
        return ceil(length / group.block_size)


def lay_out(model: Architecture, resolved: Resolved) -> KvLayout:
    tp = resolved.tensor_parallel_size
    kind_of = {id(layer): _cache_kind(layer.mixer, resolved, tp) for layer in model.distinct_layers}
    kinds = {
        index: kind for index, layer in enumerate(model.layers) if (kind := kind_of[id(layer)])
    }
    if not kinds:
        raise InputError(f"{model.name} keeps no cache, so there is no pool to predict.")
    kinds = _without_unsupported_rules(kinds, resolved)
    has_latent = any(isinstance(layer.mixer, LatentAttention) for layer in model.distinct_layers)
    block_size = _block_size(set(kinds.values()), resolved, has_latent)
    token_bytes = {index: kind.size for index, kind in kinds.items() if kind.rule != "state"}
    groups, page_bytes = _group(kinds, block_size, resolved)
    unsplit = {
        id(layer): kind.size
        for layer in model.distinct_layers
        if (kind := _cache_kind(layer.mixer, resolved, 1))
    }

    batches = 1
    if resolved.traits.counts_batches_in_flight:
        batches = resolved.pipeline_parallel_size + (resolved.gpu is not None)
    return KvLayout(
        groups=groups,
        page_bytes=page_bytes,
        token_bytes=token_bytes,
        unsplit_bytes_per_token=sum(unsplit[id(model.layers[index])] for index in token_bytes),
        tokens_in_flight=batches * resolved.max_num_batched_tokens,
        state_blocks=2 if resolved.enable_prefix_caching else 1,
    )


def _cache_kind(mixer: Mixer | None, resolved: Resolved, tp: int) -> CacheKind | None:
    if isinstance(mixer, StateSpace):
        state_bytes = _ELEMENT_BYTES[mixer.state_dtype or resolved.dtype]
        size = mixer.conv_elements(tp) * resolved.element_bytes
        return CacheKind("state", 0, size + mixer.state_elements(tp) * state_bytes)
    if isinstance(mixer, LatentAttention):
        return CacheKind("full", 0, _latent_bytes(mixer, resolved))
    if mixer is None or mixer.shares_kv:
        return None
    size = max(1, mixer.kv_heads // tp) * _head_bytes(
        mixer.head_size + mixer.value_head_size, resolved
    )
    if mixer.window:
        return CacheKind("sliding", mixer.window, size)
    return CacheKind("chunked", mixer.chunk, size) if mixer.chunk else CacheKind("full", 0, size)


def _head_bytes(elements: int, resolved: Resolved) -> int:
    dtype = resolved.dtype if resolved.kv_cache_dtype == "auto" else resolved.kv_cache_dtype
    if dtype in _ELEMENT_BYTES:
        return elements * _ELEMENT_BYTES[dtype]
    if dtype in _SCALED_ELEMENT_BYTES:
        return int(elements * _SCALED_ELEMENT_BYTES[dtype]) + 8  # a float32 scale for K and for V
    if dtype == "nvfp4":
        return elements // 2 + elements // 16
    raise InputError(f"kv_cache_dtype {dtype} is not modelled here. Measure it with `kvscope run`.")


def _latent_bytes(mixer: LatentAttention, resolved: Resolved) -> int:
    index = mixer.indexer_head_size or 0
    dtype = resolved.kv_cache_dtype
    if index and dtype.startswith("fp8"):
        dtype = "fp8_ds_mla"
    latent = _SPARSE_LATENT_BYTES.get(dtype) or _head_bytes(
        mixer.kv_lora_rank + mixer.rope_head_size, resolved
    )
    return latent + index + 4 * index // 128


def _without_unsupported_rules(
    kinds: dict[int, CacheKind], resolved: Resolved
) -> dict[int, CacheKind]:
    """Where vLLM cannot mix rules, a windowed layer keeps every token as a full one does."""
    traits, rules = resolved.traits, {kind.rule for kind in kinds.values()}
    if "state" in rules and (resolved.is_v0 or not traits.groups_layers):
        raise InputError(
            f"State layers are modelled for engine V1 from vLLM 0.9.1, not for {resolved.version}."
        )
    can_mix = traits.groups_layers and (traits.groups_chunked_layers or "chunked" not in rules)
    if resolved.is_v0 or (len(rules) > 1 and not can_mix):
        return {index: CacheKind("full", 0, kind.size) for index, kind in kinds.items()}
    return kinds


def _block_size(kinds: set[CacheKind], resolved: Resolved, has_latent: bool) -> int:
    """A page of attention must be able to hold a state layer's whole state."""
    state = max((kind.size for kind in kinds if kind.rule == "state"), default=0)
    token = max((kind.size for kind in kinds if kind.rule != "state"), default=0)
    if not (state and token):
        return resolved.block_size if token else resolved.max_model_len
    alignment = max(resolved.block_size, _LATENT_ALIGNMENT if has_latent else 0)
    return alignment * ceil(state / (alignment * token))


def _group(
    kinds: dict[int, CacheKind], block_size: int, resolved: Resolved
) -> tuple[tuple[Group, ...], dict[int, int]]:
    def own_page(kind: CacheKind) -> int:
        return kind.size if kind.rule == "state" else kind.size * block_size

    if len({(kind.rule, kind.span) for kind in kinds.values()}) == 1:
        only = Group(next(iter(kinds.values())), block_size, tuple(kinds))
        return (only,), {index: own_page(kind) for index, kind in kinds.items()}

    buckets: dict[CacheKind, list[int]] = defaultdict(list)
    for index, kind in kinds.items():
        buckets[kind].append(index)
    page = max(map(own_page, buckets))
    size = _group_size([len(layers) for layers in buckets.values()], resolved)
    groups = []
    for kind, layers in buckets.items():
        # A smaller page takes more tokens where that fills it exactly, and is padded otherwise.
        stretch = (
            page // own_page(kind) if kind.rule != "state" and not page % own_page(kind) else 1
        )
        count = ceil(len(layers) / size)
        groups += [Group(kind, block_size * stretch, tuple(layers[i::count])) for i in range(count)]
    return tuple(groups), dict.fromkeys(kinds, page)


def _group_size(bucket_sizes: Sequence[int], resolved: Resolved) -> int:
    smallest, largest = min(bucket_sizes), max(bucket_sizes)
    return largest if largest < smallest * resolved.traits.largest_group_ratio else smallest
