"""Puts a decoder together: which kind each layer is, and what comes before and after them."""

from typing import NamedTuple

from profiler.architecture.attention import read_attention, read_latent_attention
from profiler.architecture.family import Family
from profiler.architecture.keys import LARGEST_COUNT, LONGEST_CONTEXT, Keys
from profiler.architecture.mlp import read_dense_mlp, read_moe
from profiler.architecture.model import Layer, Mixer, Mlp, Rope
from profiler.architecture.positions import read_rope
from profiler.architecture.state import STATE_READERS
from profiler.architecture.tensors import (
    EMBEDDING,
    MLP,
    OUTPUT_HEAD,
    POSITIONS,
    Tensor,
    Tensors,
    linear,
    norms,
    split,
    whole,
)
from profiler.core.errors import InputError

_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_STATE_TYPES = ("mamba", "linear_attention", "conv")
_MLP_TYPES = ("mlp", "moe")
_OTHER_NAMES = {"attention": "full_attention", "deepseek_sparse_attention": "full_attention"}


class _Kind(NamedTuple):
    layer_type: str
    is_sparse: bool
    shares_kv: bool


def read_layers(keys: Keys, family: Family) -> tuple[Layer, ...]:
    """Equal layers are one object, so that later steps work on each kind once."""
    types = _layer_types(keys, family)
    sparse = _sparse_layers(keys, len(types))
    first_sharing = len(types) - keys.count("num_kv_shared_layers", len(types) - 1)
    kinds = [_Kind(name, i in sparse, i >= first_sharing) for i, name in enumerate(types)]
    layers = {kind: _read_layer(keys, family, kind) for kind in dict.fromkeys(kinds)}
    return tuple(layers[kind] for kind in kinds)


def _layer_types(keys: Keys, family: Family) -> list[str]:
    count = keys.size("num_hidden_layers", most=LARGEST_COUNT)
    if not (listed := keys.texts("layer_types")):
        return _repeating_types(keys, count)
    if len(listed) < count:
        raise keys.fault("layer_types", f"a list with one name for each of the {count} layers")
    types = [_OTHER_NAMES.get(name, name) for name in listed[:count]]
    known = set(_ATTENTION_TYPES)
    known.update(_STATE_TYPES if family.state_kind else ())
    known.update(_MLP_TYPES if family.single_part_layers else ())
    if unknown := set(types) - known:
        raise InputError(
            f"The model's '{keys.path}layer_types' has {min(unknown)[:60]!r} layers, whose memory "
            "is not modelled for this architecture. Measure it with `kvscope run`."
        )
    return types


def _repeating_types(keys: Keys, count: int) -> list[str]:
    is_off = keys.has("use_sliding_window") and not keys.flag("use_sliding_window")
    if is_off or not keys.count("sliding_window", LONGEST_CONTEXT):
        return ["full_attention"] * count
    pattern = keys.raw("sliding_window_pattern")  # a period, or letters such as LLLG
    period = len(pattern) if isinstance(pattern, str) else keys.count("sliding_window_pattern")
    return [
        "full_attention" if period and (i + 1) % period == 0 else "sliding_attention"
        for i in range(count)
    ]


def _sparse_layers(keys: Keys, count: int) -> set[int]:
    if not keys.count("num_experts"):
        return set()
    if listed := keys.texts("mlp_layer_types"):
        return {i for i, name in enumerate(listed) if name == "sparse"}
    step, frequency = keys.size("decoder_sparse_step", 1), keys.size("moe_layer_freq", 1)
    after_dense = range(keys.count("first_k_dense_replace"), count)
    sparse = {i for i in after_dense if (i + 1) % step == 0 and i % frequency == 0}
    return sparse - set(keys.numbers("mlp_only_layers"))


def _read_layer(keys: Keys, family: Family, kind: _Kind) -> Layer:
    hidden = keys.size("hidden_size")
    mixer, mixer_tensors, rope = _read_mixer(keys, family, kind)
    mlp, mlp_tensors = _read_mlp(keys, family, kind)
    tensors = mixer_tensors + mlp_tensors + _norms(keys, family, family.norms)
    if own_input := keys.count("hidden_size_per_layer_input"):
        tensors += linear(MLP, whole(own_input), whole(hidden), ("per_layer_input_gate",))
        tensors += linear(MLP, whole(hidden), whole(own_input), ("per_layer_projection",))
        tensors += norms(hidden)
    return Layer(mixer, mlp, tensors, rope)


def _read_mixer(
    keys: Keys, family: Family, kind: _Kind
) -> tuple[Mixer | None, Tensors, Rope | None]:
    if kind.layer_type in _MLP_TYPES:
        return None, (), None
    if family.state_kind and kind.layer_type in _STATE_TYPES:
        return *STATE_READERS[family.state_kind](keys), None
    if keys.count("kv_lora_rank"):
        latent, tensors = read_latent_attention(keys)
        return latent, tensors, read_rope(keys, family, latent.rope_head_size, kind.layer_type)
    attention, tensors = read_attention(keys, family, kind.layer_type, kind.shares_kv)
    return attention, tensors, read_rope(keys, family, attention.head_size, kind.layer_type)


def _read_mlp(keys: Keys, family: Family, kind: _Kind) -> tuple[Mlp | None, Tensors]:
    if family.single_part_layers and kind.layer_type not in _MLP_TYPES:
        return None, ()
    if kind.layer_type == "moe" or (kind.is_sparse and kind.layer_type != "mlp"):
        return read_moe(keys, family)
    is_double = kind.shares_kv and keys.flag("use_double_wide_mlp")
    return read_dense_mlp(keys, family, 2 if is_double else 1)


def _norms(keys: Keys, family: Family, count: int | str) -> Tensors:
    count = keys.count(count) if isinstance(count, str) else count
    return norms(keys.size("hidden_size"), count * family.vectors_per_norm)


def _embedding_width(keys: Keys) -> int:
    return keys.size("word_embed_proj_dim", keys.size("hidden_size"))


def read_input_tensors(keys: Keys, family: Family, positions: int) -> Tensors:
    """The token embedding comes first."""
    hidden, width = keys.size("hidden_size"), _embedding_width(keys)
    tensors: Tensors = (Tensor(EMBEDDING, split(keys.size("vocab_size")), whole(width)),)
    if family.positions == "learned":
        rows = whole(positions + keys.count("position_offset"))
        tensors += (Tensor(POSITIONS, rows, whole(hidden)),)
    if width != hidden:
        tensors += linear(MLP, whole(hidden), whole(width)) * 2
    if own_input := keys.count("hidden_size_per_layer_input"):
        all_layers = own_input * keys.size("num_hidden_layers")
        vocabulary = keys.size("vocab_size_per_layer_input", keys.size("vocab_size"))
        tensors += (Tensor(EMBEDDING, split(vocabulary), whole(all_layers)),)
        tensors += linear(MLP, split(all_layers), whole(hidden)) + norms(own_input)
    return tensors


def read_output_tensors(keys: Keys, family: Family, is_tied: bool) -> Tensors:
    rows, width = split(keys.size("vocab_size")), whole(_embedding_width(keys))
    head = linear(OUTPUT_HEAD, rows, width, bias=keys.flag(family.head_bias))
    return _norms(keys, family, family.outer_norms) + (head[1:] if is_tied else head)
