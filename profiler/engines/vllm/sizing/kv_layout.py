"""How vLLM cuts its pool into blocks, and how many of them a request holds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import ceil, lcm
from typing import NamedTuple

from profiler.architecture.model import Architecture, LatentAttention, Mixer, StateSpace
from profiler.core.errors import InputError, NotModelledError
from profiler.engines.vllm.drafter import Drafter
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.releases import first_release_with, traits_of
from profiler.engines.vllm.sizing.defaults import Resolved

_LATENT_ALIGNMENT = 128
_MAMBA_CHUNK = 256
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
    """Tokens. With decode context parallelism, each rank holds a part of them."""
    pages: tuple[int, ...]
    """What one block takes in each layer, the drafter's last: 0 in those of other groups."""


class CacheOptions(NamedTuple):
    """The settings that the pages depend on. The batch limits, which a search varies, are not."""

    version: str
    is_v0: bool
    dtype: str
    kv_cache_dtype: str
    tensor_parallel_size: int
    block_size: int
    features: Features
    drafter: Drafter | None
    state_cache_mode: str
    speculative_tokens: int
    generation: int


class KvLayout(NamedTuple):
    groups: tuple[Group, ...]
    block_size: int
    """The smallest of the groups'."""
    token_bytes: tuple[int, ...]
    """By layer."""
    unsplit_bytes_per_token: int
    """Of the whole model: no head is counted twice, as it may be over several ranks."""
    drafter_layers: int = 0
    tokens_in_flight: int = 0
    state_blocks: int = 1
    """What a request may hold in each state group, beside those of `keeps_every_state`."""
    keeps_every_state: bool = False
    speculative_blocks: int = 0

    def of_stage(self, by_layer: tuple[int, ...], stage: range) -> tuple[int, ...]:
        """The last stage has the drafter's layers too."""
        is_last = stage.stop == len(by_layer) - self.drafter_layers
        return by_layer[stage.start : None if is_last else stage.stop]

    def block_bytes(self, stage: range) -> int:
        return max(sum(self.of_stage(group.pages, stage)) for group in self.groups)

    def segments(self, stage: range) -> int:
        """How many layers of the stage a block has a page in."""
        by_group = (self.of_stage(group.pages, stage) for group in self.groups)
        return max(len(pages) - pages.count(0) for pages in by_group)

    def bytes_per_token(self, stage: range) -> int:
        return sum(self.of_stage(self.token_bytes, stage))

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
            is_one_state = kind.rule == "state" and not self.keeps_every_state
            total += 1 if is_one_state else ceil(length / size) - behind // size
            total += self.speculative_blocks * (kind.rule == "state")
        return total

    def group_blocks(self, group: Group, length: int) -> int:
        in_flight = self.tokens_in_flight
        match group.kind.rule:
            case "state":
                return self.state_blocks + self.keeps_every_state * ceil(length / group.block_size)
            case "sliding":
                return ceil(min(group.kind.span - 1 + in_flight, length) / group.block_size) + 1
            case "chunked":
                return ceil(min(group.kind.span + in_flight, length) / group.block_size)
        return ceil(length / group.block_size)


def lay_out(model: Architecture, resolved: Resolved) -> KvLayout:
    options = CacheOptions(*(getattr(resolved, name) for name in CacheOptions._fields))
    batches = 1
    if resolved.traits.counts_batches_in_flight:
        batches = resolved.pipeline_parallel_size + resolved.schedules_ahead
    layout = _pages(model, options)
    return layout._replace(
        # With no attention at all, a block stands for a whole request.
        block_size=layout.block_size if layout.unsplit_bytes_per_token else resolved.max_model_len,
        tokens_in_flight=batches * resolved.max_num_batched_tokens,
        state_blocks=_state_blocks(model, resolved) + resolved.speculative_tokens,
        keeps_every_state=resolved.state_cache_mode == "all",
        speculative_blocks=resolved.speculative_tokens,
    )


def _state_blocks(model: Architecture, resolved: Resolved) -> int:
    if resolved.state_cache_mode != "align":
        return int(resolved.state_cache_mode == "none")
    mixers = (layer.mixer for layer in model.distinct_layers)
    kinds = {each.kind for each in mixers if isinstance(each, StateSpace)}
    has_kernel = resolved.gpu is not None or kinds == {"mamba2"}  # the others' CPU code has none
    return 2 + (has_kernel and kinds <= resolved.traits.checkpointed_states)


@lru_cache(maxsize=256)
def _pages(model: Architecture, options: CacheOptions) -> KvLayout:
    drafter = options.drafter
    dtype = (drafter and drafter.kv_cache_dtype) or options.kv_cache_dtype
    for_drafter = options._replace(kv_cache_dtype=dtype)
    layers = [(layer, options) for layer in model.layers]
    layers += [(layer, for_drafter) for layer in (drafter.layers if drafter else ())]

    def kinds_at(tp: int) -> dict[int, CacheKind]:
        each_layer = (_cache_kind(layer.mixer, own, tp) for layer, own in layers)
        return {index: kind for index, kind in enumerate(each_layer) if kind}

    def token_bytes(kinds: dict[int, CacheKind]) -> tuple[int, ...]:
        sizes = {index: kind.size for index, kind in kinds.items() if kind.rule != "state"}
        return tuple(sizes.get(index, 0) for index in range(len(layers)))

    kinds = _without_unsupported_rules(kinds_at(options.tensor_parallel_size), options)
    if not kinds:
        raise NotModelledError(f"{model.name} keeps no cache, so there is no pool to predict.")
    has_latent = any(isinstance(layer.mixer, LatentAttention) for layer in model.distinct_layers)
    if has_latent and not traits_of(options.version).has_latent_cache:
        raise InputError(
            f"vLLM {options.version} caches latent attention as full heads, which is not modelled. "
            f"Use {first_release_with('has_latent_cache')} or later."
        )
    block_size = _block_size(set(kinds.values()), options, model, has_latent)
    own = list(_groups(kinds, block_size, options, len(model.layers), len(layers)))
    smallest = min(group.block_size for group in own)
    ranks = options.features.decode_context_parallel_size
    groups = tuple(
        each._replace(block_size=each.block_size * ranks) if each.kind.rule == "full" else each
        for each in own
    )
    unsplit = sum(token_bytes(kinds_at(1)))
    return KvLayout(groups, smallest, token_bytes(kinds), unsplit, len(layers) - len(model.layers))


def _cache_kind(mixer: Mixer | None, options: CacheOptions, tp: int) -> CacheKind | None:
    if isinstance(mixer, StateSpace):
        return CacheKind("state", 0, _state_bytes(mixer, options, tp))
    if isinstance(mixer, LatentAttention):
        return CacheKind("full", 0, _latent_bytes(mixer, options))
    if mixer is None or mixer.shares_kv:
        return None
    size = max(1, mixer.kv_heads // tp) * _head_bytes(
        mixer.head_size + mixer.value_head_size, options
    )
    size += (mixer.indexer_head_size or 0) * _ELEMENT_BYTES[options.dtype]
    if mixer.window:
        return CacheKind("sliding", mixer.window, size)
    return CacheKind("chunked", mixer.chunk, size) if mixer.chunk else CacheKind("full", 0, size)


def _state_bytes(mixer: StateSpace, options: CacheOptions, tp: int) -> int:
    asked, asked_for_state = (
        options.features.mamba_cache_dtype,
        options.features.mamba_ssm_cache_dtype,
    )
    conv_dtype = options.dtype if asked == "auto" else asked
    state_dtype = mixer.state_dtype or conv_dtype if asked_for_state == "auto" else asked_for_state
    conv = mixer.conv_elements(tp) + options.speculative_tokens * mixer.conv_channels.on_rank(tp)
    return (
        conv * _ELEMENT_BYTES[conv_dtype] + mixer.state_elements(tp) * _ELEMENT_BYTES[state_dtype]
    )


def _head_bytes(elements: int, options: CacheOptions) -> int:
    dtype = options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    if dtype in _ELEMENT_BYTES:
        return elements * _ELEMENT_BYTES[dtype]
    if dtype in _SCALED_ELEMENT_BYTES:
        return int(elements * _SCALED_ELEMENT_BYTES[dtype]) + 8  # a float32 scale for K and for V
    if dtype == "nvfp4":
        return elements // 2 + elements // 16
    raise NotModelledError(
        f"kv_cache_dtype {dtype} is not modelled here. Measure it with `kvscope run`."
    )


def _latent_bytes(mixer: LatentAttention, options: CacheOptions) -> int:
    index = mixer.indexer_head_size or 0
    dtype = options.kv_cache_dtype
    # A B200's default backend keeps plain FP8, and SM 12's only one keeps nothing but its own.
    is_plain = options.generation == 10 and options.features.attention_backend != "FLASHMLA_SPARSE"
    is_packed = dtype.startswith("fp8") or (dtype == "auto" and options.generation == 12)
    if mixer.selected_tokens and is_packed and not is_plain:
        dtype = "fp8_ds_mla"
    latent = _SPARSE_LATENT_BYTES.get(dtype) or _head_bytes(
        mixer.kv_lora_rank + mixer.rope_head_size, options
    )
    return latent + index + 4 * index // 128


def _without_unsupported_rules(
    kinds: dict[int, CacheKind], options: CacheOptions
) -> dict[int, CacheKind]:
    """Where vLLM cannot mix rules, a windowed layer keeps every token as a full one does."""
    traits, rules = traits_of(options.version), {kind.rule for kind in kinds.values()}
    if "state" in rules and (options.is_v0 or not traits.groups_layers):
        raise InputError(
            f"State layers are modelled for engine V1 from vLLM 0.9.1, not for {options.version}."
        )
    can_mix = traits.groups_layers and (traits.groups_chunked_layers or "chunked" not in rules)
    can_mix &= not options.features.disable_hybrid_kv_cache_manager
    if options.is_v0 or (len(rules) > 1 and not can_mix):
        return {index: CacheKind("full", 0, kind.size) for index, kind in kinds.items()}
    return kinds


def _block_size(
    kinds: set[CacheKind], options: CacheOptions, model: Architecture, has_latent: bool
) -> int:
    """A page of attention must be able to hold a state layer's whole state."""
    state = max((kind.size for kind in kinds if kind.rule == "state"), default=0)
    token = max((kind.size for kind in kinds if kind.rule != "state"), default=0)
    if not (state and token):
        return options.block_size
    alignment = max(options.block_size, _LATENT_ALIGNMENT if has_latent else 0)
    if options.state_cache_mode == "all":  # a state is kept only at the end of a chunk
        chunk = model.config.get("mamba_chunk_size") or model.config.get("chunk_size")
        chunk = options.features.mamba_block_size or chunk
        alignment = lcm(alignment, chunk if isinstance(chunk, int) and chunk > 0 else _MAMBA_CHUNK)
    return alignment * ceil(state / (alignment * token))


def _groups(
    kinds: dict[int, CacheKind], block_size: int, options: CacheOptions, own: int, depth: int
) -> Iterator[Group]:
    """Of `depth` layers, the first `own` are the model's and the rest the drafter's."""

    def own_tokens(kind: CacheKind) -> int:
        for_windows = traits_of(options.version).window_block_size
        return (kind.rule == "sliding" and for_windows) or block_size

    def own_page(kind: CacheKind) -> int:
        return kind.size if kind.rule == "state" else kind.size * own_tokens(kind)

    def by_layer(pages: dict[int, int]) -> tuple[int, ...]:
        return tuple(pages.get(index, 0) for index in range(depth))

    if len({(kind.rule, kind.span) for kind in kinds.values()}) == 1:
        pages = {index: own_page(kind) for index, kind in kinds.items()}
        kind = next(iter(kinds.values()))
        yield Group(kind, own_tokens(kind), by_layer(pages))
        return

    buckets: dict[CacheKind, list[int]] = defaultdict(list)
    for index, kind in kinds.items():
        buckets[kind].append(index)
    page = max(map(own_page, buckets))
    sizing = (
        len(layers)
        for kind, layers in buckets.items()
        if layers[0] < own or kind.rule != "sliding"  # a drafter's window is padded to fit
    )
    size = _group_size(list(sizing), options)
    for kind, layers in buckets.items():
        # A smaller page takes more tokens where that fills it exactly, and is padded otherwise.
        fills = kind.rule != "state" and page % own_page(kind) == 0
        tokens = own_tokens(kind) * (page // own_page(kind) if fills else 1)
        count = ceil(len(layers) / size)
        for first in range(count):
            yield Group(kind, tokens, by_layer(dict.fromkeys(layers[first::count], page)))


def _group_size(bucket_sizes: Sequence[int], options: CacheOptions) -> int:
    smallest, largest = min(bucket_sizes), max(bucket_sizes)
    return (
        largest if largest < smallest * traits_of(options.version).largest_group_ratio else smallest
    )
