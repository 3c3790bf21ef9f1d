"""Builds an `Architecture` from a model's config."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from profiler.architecture.audio import AUDIO_TOWERS
from profiler.architecture.config import Config
from profiler.architecture.families import FAMILIES, GENERIC, Family
from profiler.architecture.family_configs import default_dimensions
from profiler.architecture.keys import LARGEST_COUNT, LONGEST_CONTEXT, Keys
from profiler.architecture.layers import (
    STATE_READERS,
    read_attention,
    read_dense_mlp,
    read_latent_attention,
    read_moe,
)
from profiler.architecture.model import (
    Architecture,
    Layer,
    Mixer,
    Mlp,
    Quantization,
    Rope,
    VisionTower,
)
from profiler.architecture.quantization import quantize
from profiler.architecture.rope import read_context, read_rope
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
from profiler.architecture.vision import MULTIMODAL, read_plain_tower
from profiler.core.errors import InputError, NotModelledError

_LENGTH_IF_UNSTATED = 2048
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_DTYPES = ("float32", "float16", "bfloat16")
_GENERATIVE_CLASS = re.compile(
    r"ForCausalLM$|LMHeadModel$|ForConditionalGeneration$|(?:Chat|GLM)Model$"
)
_OTHER_CLASS = re.compile(r"Model$|For(?:MaskedLM|\w*Classification|\w*Reward\w*|\w*Embedding)$")
_UNUSUAL_LAYERS = re.compile(
    r"mamba|ssm|rwkv|lru_|^linear_|^conv_|hybrid|recurrent|state_size|cross_attention_layers"
    r"|^block_configs|^attn_type_list|^compress_ratio|^layer_group_size|^per_layer_config|^swa_"
    r"|^sparse_attention|^index_topk_|^indexer_|^attention_other_setting|^kda_|^hc_mult"
)
_QUOTED = re.compile(r"(?<= )'[\w.]+'")
_MEASURE_INSTEAD = "Measure it with `kvscope run`."
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_STATE_TYPES = ("mamba", "linear_attention", "conv")
_MLP_TYPES = ("mlp", "moe")
_SPARSE_ATTENTION_TYPES = ("deepseek_sparse_attention", "indexed_attention", "minimax_m3_sparse")


class _LayerKind(NamedTuple):
    layer_type: str
    is_sparse: bool
    shares_kv: bool
    own_keys: tuple[tuple[str, Any], ...]


def read_architecture(config: Config, overrides: Mapping[str, Any] | None = None) -> Architecture:
    """`overrides` are vLLM's `hf_overrides`."""
    config = _apply_overrides(config, overrides or {})
    top = Keys(config)
    model_type = top.text("model_type")
    name = next(iter(top.texts("architectures")), model_type)
    text, text_type = _language_model(top, model_type)
    _check_is_decoder(top, text, name, is_known=text_type in FAMILIES)
    try:
        return _read_decoder(config, name, text, text_type)
    except InputError as error:
        if text_type in FAMILIES:
            raise
        # Its keys may mean something else than in the known families, so it may well be right.
        key = _QUOTED.search(str(error))
        reason = f"cannot read its {key[0] if key else 'config'} as a plain decoder's"
        raise _unsupported(name, reason) from error


def _read_decoder(config: Config, name: str, text: Keys, text_type: str) -> Architecture:
    top = Keys(config)
    model_type, family = top.text("model_type"), FAMILIES.get(text_type, GENERIC)
    keys = text.with_defaults(default_dimensions(text_type, is_nested=bool(text.path)))
    keys = _with_family_keys(keys, family)

    layers, hidden = _read_layers(keys, family), keys.size("hidden_size")
    quantization = None
    if described := next((k for k in (top, text) if k.raw("quantization_config")), None):
        quantization, layers = quantize(described.section("quantization_config"), layers)
    context = read_context(keys, model_type)
    length = context.scaled or _LENGTH_IF_UNSTATED
    is_tied = _is_tied(top, keys)
    inputs = _read_input_tensors(keys, family, length)
    outputs = _read_output_tensors(keys, family, is_tied, quantization)
    vision = _vision(top, model_type, hidden)
    read_audio = AUDIO_TOWERS.get(model_type) if top.has("audio_config") else None
    audio = read_audio(top, hidden) if read_audio else ()
    warnings = _warnings(top, name, model_type, text_type, vision)
    return Architecture(
        name=name,
        model_type=model_type,
        dtype=_dtype(top, text),
        hidden_size=hidden,
        vocab_size=keys.size("vocab_size"),
        max_model_len=length,
        layers=layers,
        vision=vision,
        quantization=quantization,
        parameter_count=_parameter_count(inputs + outputs + audio, layers, vision),
        is_exact=not warnings,
        warnings=warnings,
        text_model_type=text_type,
        context=context,
        tied_embeddings=is_tied,
        input_tensors=inputs,
        output_tensors=outputs,
        audio_tensors=audio,
        per_layer_input_size=keys.count("hidden_size_per_layer_input"),
        config=config,
    )


def _apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """As in vLLM, a sub-config is updated key by key, and any other mapping is replaced."""
    merged = dict(config) if overrides else config
    for key, value in overrides.items():
        old = config.get(key)
        is_sub_config = key.endswith("_config") and key != "quantization_config"
        is_update = is_sub_config and isinstance(old, dict) and isinstance(value, Mapping)
        merged[key] = {**config[key], **value} if is_update else value
        if key == "rope_parameters" and "rope_scaling" not in overrides:
            merged.pop("rope_scaling", None)
    return merged


def _language_model(top: Keys, model_type: str) -> tuple[Keys, str]:
    usual_type = MULTIMODAL[model_type][0] if model_type in MULTIMODAL else model_type
    section = next((key for key in _TEXT_SECTIONS if top.has(key)), None)
    if section is None:
        return top, usual_type
    text = top.section(section)
    own_type = text.text("model_type")
    return text, usual_type if own_type in ("", model_type) else own_type


def _check_is_decoder(top: Keys, text: Keys, name: str, *, is_known: bool) -> None:
    if not name:
        raise InputError(
            "The model's config has neither 'architectures' nor 'model_type'. "
            "Give the config.json of a text-generation model."
        )
    name = name[:80]
    if top.flag("is_encoder_decoder") or text.flag("is_encoder_decoder"):
        raise NotModelledError(
            f"{name} is an encoder-decoder, which is not modelled. {_MEASURE_INSTEAD}"
        )
    if not (_GENERATIVE_CLASS.search(name) if top.texts("architectures") else is_known):
        if not _OTHER_CLASS.search(name):
            raise _unsupported(name, "its name does not show that it is a decoder")
        raise NotModelledError(
            f"{name} is not a decoder that generates text, so it is not modelled. "
            + _MEASURE_INSTEAD
        )
    if is_known:
        return
    for key, value in text.values.items():
        if value and _UNUSUAL_LAYERS.search(key):
            raise _unsupported(
                name, f"'{text.path}{key[:60]}' shows that it is not a plain decoder"
            )


def _unsupported(name: str, reason: str) -> NotModelledError:
    return NotModelledError(
        f"The architecture {name[:80]} is not supported: kvscope has no tables for it, and "
        f"{reason}. {_MEASURE_INSTEAD}"
    )


def _with_family_keys(keys: Keys, family: Family) -> Keys:
    keys = keys.with_defaults(family.defaults)
    return keys.with_derived(family.derive(keys)) if family.derive else keys


def _is_tied(top: Keys, keys: Keys) -> bool:
    """Where the two levels of a config disagree, one holds a default, and the head is its own."""
    key = "tie_word_embeddings"
    stating = [each for each in (top, keys) if key in each.values]
    return all(each.flag(key) for each in stating or [keys])


def _dtype(top: Keys, text: Keys) -> str:
    dtype = (top.text("dtype") or text.text("dtype")).removeprefix("torch.") or "float32"
    if dtype not in _DTYPES:
        raise (top if top.has("dtype") else text).invalid("dtype", " or ".join(_DTYPES))
    return dtype


def _vision(top: Keys, model_type: str, text_hidden: int) -> VisionTower | None:
    if not top.has("vision_config"):
        return None
    read = MULTIMODAL[model_type][1] if model_type in MULTIMODAL else read_plain_tower
    return read(top, text_hidden)


def _warnings(
    top: Keys, name: str, model_type: str, text_type: str, vision: VisionTower | None
) -> tuple[str, ...]:
    warnings, name = [], name[:80]
    if text_type not in FAMILIES:
        warnings.append(
            f"{name} is not an architecture that kvscope knows; it is read as a plain decoder."
        )
    if top.has("vision_config") and model_type not in MULTIMODAL:
        treatment = "read as a plain vision transformer" if vision else "not counted"
        warnings.append(
            f"The vision tower of {name} is not one that kvscope knows; it is {treatment}."
        )
    elif model_type in MULTIMODAL and vision is None:
        warnings.append(f"The config of {name} has no vision_config; its tower is not counted.")
    elif model_type not in (text_type, *MULTIMODAL):
        warnings.append(f"Only the language model of {name} is counted.")
    if top.has("audio_config") and model_type not in AUDIO_TOWERS:
        warnings.append(f"The audio tower of {name} is not counted.")
    return tuple(warnings)


def _read_layers(keys: Keys, family: Family) -> tuple[Layer, ...]:
    """Equal layers share one object, so that later steps handle each kind only once."""
    types = _layer_types(keys, family)
    sparse = _sparse_layers(keys, len(types))
    first_sharing = len(types) - keys.count("num_kv_shared_layers", len(types) - 1)
    own = family.derive_by_layer(keys) if family.derive_by_layer else [{}] * len(types)
    kinds = [
        _LayerKind(name, i in sparse, i >= first_sharing, tuple(own[i].items()))
        for i, name in enumerate(types)
    ]
    layers = {kind: _read_layer(keys, family, kind) for kind in dict.fromkeys(kinds)}
    return tuple(layers[kind] for kind in kinds)


def _layer_types(keys: Keys, family: Family) -> list[str]:
    count = keys.size("num_hidden_layers", most=LARGEST_COUNT)
    if not keys.texts("layer_types"):
        return _repeating_types(keys, count)
    full = ("attention", *(_SPARSE_ATTENTION_TYPES if family.derive_by_layer else ()))
    types = ["full_attention" if t in full else t for t in keys.by_layer("layer_types", str)]
    known = set(_ATTENTION_TYPES)
    known.update(_STATE_TYPES if family.state_kind else ())
    known.update(_MLP_TYPES if family.single_part_layers else ())
    if unknown := set(types) - known:
        raise NotModelledError(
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
    if isinstance(keys.raw("moe_layer_freq"), list):
        return {i for i, is_sparse in enumerate(keys.by_layer("moe_layer_freq", int)) if is_sparse}
    step, frequency = keys.size("decoder_sparse_step", 1), keys.size("moe_layer_freq", 1)
    after_dense = range(keys.count("first_k_dense_replace"), count)
    sparse = {i for i in after_dense if (i + 1) % step == 0 and i % frequency == 0}
    return sparse - set(keys.numbers("mlp_only_layers"))


def _read_layer(keys: Keys, family: Family, kind: _LayerKind) -> Layer:
    hidden, keys = keys.size("hidden_size"), keys.with_derived(dict(kind.own_keys))
    mixer, mixer_tensors, rope = _read_mixer(keys, family, kind)
    mlp, mlp_tensors = _read_mlp(keys, family, kind)
    tensors = mixer_tensors + mlp_tensors + _norms(keys, family, family.norms)
    if per_layer_input := keys.count("hidden_size_per_layer_input"):
        tensors += linear(MLP, whole(per_layer_input), whole(hidden), ("per_layer_input_gate",))
        tensors += linear(MLP, whole(hidden), whole(per_layer_input), ("per_layer_projection",))
        tensors += norms(hidden)
    return Layer(mixer, mlp, tensors, rope)


def _read_mixer(
    keys: Keys, family: Family, kind: _LayerKind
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


def _read_mlp(keys: Keys, family: Family, kind: _LayerKind) -> tuple[Mlp | None, Tensors]:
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


def _read_input_tensors(keys: Keys, family: Family, positions: int) -> Tensors:
    """The token embedding comes first."""
    hidden, width = keys.size("hidden_size"), _embedding_width(keys)
    tensors: Tensors = (Tensor(EMBEDDING, split(keys.size("vocab_size")), whole(width)),)
    if family.positions == "learned":
        rows = whole(positions + keys.count("position_offset"))
        tensors += (Tensor(POSITIONS, rows, whole(hidden)),)
    if width != hidden:
        tensors += linear(MLP, whole(hidden), whole(width)) * 2
    if per_layer_input := keys.count("hidden_size_per_layer_input"):
        all_layers = per_layer_input * keys.size("num_hidden_layers")
        vocabulary = keys.size("vocab_size_per_layer_input", keys.size("vocab_size"))
        tensors += (Tensor(EMBEDDING, split(vocabulary), whole(all_layers)),)
        tensors += linear(MLP, split(all_layers), whole(hidden)) + norms(per_layer_input)
    return tensors


def _read_output_tensors(
    keys: Keys, family: Family, is_tied: bool, quantization: Quantization | None
) -> Tensors:
    rows, width = split(keys.size("vocab_size")), whole(_embedding_width(keys))
    weight, *bias = linear(OUTPUT_HEAD, rows, width, bias=keys.flag(family.head_bias))
    scheme = quantization.head_scheme if quantization else None
    head = [] if is_tied else [weight._replace(scheme=scheme)]
    return (*_norms(keys, family, family.outer_norms), *head, *bias)


def _parameter_count(
    outside_layers: Tensors, layers: tuple[Layer, ...], vision: VisionTower | None
) -> int:
    def count(tensors: Tensors) -> int:
        return sum(tensor.published_elements for tensor in tensors)

    by_id = {id(layer): layer for layer in layers}
    repeats = Counter(map(id, layers))
    total = count(outside_layers) + sum(
        count(by_id[key].tensors) * times for key, times in repeats.items()
    )
    if vision:
        total += count(vision.layer_tensors) * (vision.layers + vision.unused_layers)
        total += count(vision.other_tensors)
    return total
