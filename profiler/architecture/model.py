"""A model's structure, whatever engine serves it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from profiler.architecture.tensors import Dim, Scheme, Tensors


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    value_head_size: int
    window: int | None = None
    """The sliding window, in tokens. It can exceed the longest context."""
    chunk: int | None = None
    """The chunk size of chunked local attention, in tokens."""
    shares_kv: bool = False
    """The layer reads an earlier layer's KV cache, and has none of its own."""
    indexer_head_size: int | None = None
    """Sparse attention also caches one unquantized key of this size for a token, on every rank."""


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    kv_lora_rank: int
    rope_head_size: int
    nope_head_size: int
    value_head_size: int
    indexer_head_size: int | None = None
    """The head size of the layer's own indexer, which has a cache too."""
    selected_tokens: int | None = None
    """How many tokens sparse attention reads. A layer with no indexer reuses an earlier choice."""


@dataclass(frozen=True)
class StateSpace:
    kind: str
    """mamba1, mamba2, gated_delta or short_conv."""
    heads: int
    """tensor_parallel_size must divide this number."""
    conv_channels: Dim
    conv_kernel: int
    state_size: int
    """Elements per head."""
    state_dtype: str | None = None
    """The dtype that the config or vLLM sets for the state; None for the cache's dtype."""

    def conv_elements(self, tp: int) -> int:
        """Per sequence and rank."""
        return self.conv_channels.on_rank(tp) * (self.conv_kernel - 1)

    def state_elements(self, tp: int) -> int:
        """Per sequence and rank."""
        return self.heads // tp * self.state_size


@dataclass(frozen=True)
class DenseMlp:
    width: int
    gated: bool


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    width: int
    """The intermediate size of one routed expert."""
    shared_width: int
    """The intermediate size of the shared experts together; 0 if there are none."""
    gated: bool = True


class Rope(NamedTuple):
    """A table of rotary embeddings. Layers with equal ones share it."""

    positions: int
    width: int
    layer_type: str = ""
    """Set where local and global layers have separate tables, which may be of equal size."""
    multimodal: bool = False
    float32: bool = False


class Context(NamedTuple):
    """The context lengths in a config, from which each engine derives its own limits."""

    stated: int | None
    scaled: int | None
    """The length with the RoPE scaling factor applied."""
    rope_type: str
    original: int | None
    """The length before RoPE scaling: `original_max_position_embeddings`."""


class ContextLimits(NamedTuple):
    default: int
    """What an unset max_model_len becomes."""
    longest: int | None
    """The most that the engine accepts; None if there is no limit."""


Mixer = Attention | LatentAttention | StateSpace
"""The part of a layer that mixes information between tokens."""
Mlp = DenseMlp | Moe


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    mlp: Mlp | None
    tensors: Tensors = ()
    """In the order in which the engine allocates them."""
    rope: Rope | None = None


@dataclass(frozen=True)
class VisionTower:
    hidden_size: int
    mlp_width: int
    layers: int
    heads: int
    patches_per_item: int | None
    tokens_per_item: int | None
    """Both are for the largest image that the model's default preprocessor produces."""
    layer_tensors: Tensors = ()
    other_tensors: Tensors = ()
    """The patch embedding and the projector."""
    unused_layers: int = 0
    """Layers of the checkpoint that come after the feature layer, and are never loaded."""
    modalities: frozenset[str] = frozenset({"image"})
    """What it encodes: image, and perhaps video."""
    deepstack_levels: int = 0
    """How many further embeddings of each token it hands to the first decoder layers."""


@dataclass(frozen=True)
class Quantization:
    method: str
    """vLLM's name for it."""
    weight_bits: int
    kv_cache_dtype: str | None = None
    """The dtype that `kv_cache_dtype=auto` means for this checkpoint."""
    head_scheme: Scheme | None = None


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    model_type: str
    dtype: str
    hidden_size: int
    vocab_size: int
    max_model_len: int
    layers: tuple[Layer, ...]
    vision: VisionTower | None
    quantization: Quantization | None
    parameter_count: int
    """As published: no padding, tied embeddings once, no layers for speculative decoding."""
    is_exact: bool
    warnings: tuple[str, ...]
    text_model_type: str
    """The language model's own type, inside a multimodal model."""
    context: Context
    tied_embeddings: bool
    input_tensors: Tensors
    output_tensors: Tensors
    """The final norm, and the output head unless it is tied."""
    audio_tensors: Tensors = ()
    """The whole audio tower with its projector. It encodes only audio."""
    per_layer_input_size: int = 0
    """The width of the further embedding that each layer has of each token."""
    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As it was read, with the overrides applied."""

    def __hash__(self) -> int:
        return hash((self.name, self.parameter_count, self.max_model_len, self.quantization))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._comparison_key == other._comparison_key

    @cached_property
    def _comparison_key(self) -> tuple[object, ...]:
        """Every field, with each kind of layer once, so that a cache look-up stays quick."""
        numbers = {id(layer): number for number, layer in enumerate(self.distinct_layers)}
        others = (getattr(self, f.name) for f in fields(self) if f.compare and f.name != "layers")
        return (*others, self.distinct_layers, [numbers[id(layer)] for layer in self.layers])

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        return tuple({id(layer): layer for layer in self.layers}.values())

    def context_limits(
        self, scales_yarn: bool = False, prefers_short: bool = True
    ) -> ContextLimits:
        """Engines differ in whether YaRN's factor applies, and in LongRoPE's default length."""
        context = self.context
        is_unscaled = context.rope_type == "yarn" and not scales_yarn
        longest = context.stated if is_unscaled else context.scaled
        default = context.original if context.rope_type == "longrope" and prefers_short else None
        return ContextLimits(default or longest or self.max_model_len, longest)
