"""From a config to an architecture."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from profiler.architecture.config import Config
from profiler.architecture.decoder import read_input_tensors, read_layers, read_output_tensors
from profiler.architecture.defaults import default_dimensions
from profiler.architecture.families import FAMILIES, GENERIC
from profiler.architecture.family import Family
from profiler.architecture.keys import Keys
from profiler.architecture.model import Architecture, Layer, VisionTower
from profiler.architecture.positions import read_context
from profiler.architecture.quantization import quantize
from profiler.architecture.tensors import Tensors
from profiler.architecture.vision import MULTIMODAL, read_plain_tower
from profiler.core.errors import InputError

_LENGTH_IF_UNSTATED = 2048
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_DTYPES = ("float32", "float16", "bfloat16")
_GENERATES = re.compile(r"ForCausalLM$|LMHeadModel$|ForConditionalGeneration$|(?:Chat|GLM)Model$")
_UNUSUAL_LAYERS = re.compile(
    r"mamba|ssm|rwkv|lru_|^linear_|^conv_|hybrid|recurrent|state_size|cross_attention_layers"
    r"|^block_configs|^attn_type_list|^compress_ratio|^layer_group_size|^per_layer_config|^swa_"
)
_MEASURE_INSTEAD = "Measure it with `kvscope run`."


def read_architecture(config: Config, overrides: Mapping[str, Any] | None = None) -> Architecture:
    """`overrides` are vLLM's `hf_overrides`."""
    top = Keys(_overridden(config, overrides or {}))
    model_type = top.text("model_type")
    name = next(iter(top.texts("architectures")), model_type)
    text, text_type = _language_model(top, model_type)
    _refuse_other_kinds(top, text, name, is_known=text_type in FAMILIES)
    family = FAMILIES.get(text_type, GENERIC)
    keys = text.with_defaults(default_dimensions(text_type, is_nested=text is not top))
    keys = _completed(keys, family)

    layers, hidden = read_layers(keys, family), keys.size("hidden_size")
    quantization = None
    if described := next((k for k in (top, text) if k.raw("quantization_config")), None):
        quantization, layers = quantize(described.section("quantization_config"), layers)
    context = read_context(keys, model_type)
    length = context.scaled or _LENGTH_IF_UNSTATED
    is_tied = _is_tied(top, keys)
    inputs = read_input_tensors(keys, family, length)
    outputs = read_output_tensors(keys, family, is_tied)
    vision = _vision(top, model_type, hidden)
    warnings = _doubts(top, name, model_type, text_type, vision)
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
        parameter_count=_parameter_count(inputs + outputs, layers, vision),
        is_exact=not warnings,
        warnings=warnings,
        text_model_type=text_type,
        context=context,
        tied_embeddings=is_tied,
        input_tensors=inputs,
        output_tensors=outputs,
    )


def _overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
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


def _refuse_other_kinds(top: Keys, text: Keys, name: str, *, is_known: bool) -> None:
    if not name:
        raise InputError(
            "The model's config has neither 'architectures' nor 'model_type'. "
            "Give the config.json of a text-generation model."
        )
    name = name[:80]
    if top.flag("is_encoder_decoder") or text.flag("is_encoder_decoder"):
        raise InputError(f"{name} is an encoder-decoder, which is not modelled. {_MEASURE_INSTEAD}")
    if not (_GENERATES.search(name) if top.texts("architectures") else is_known):
        raise InputError(
            f"{name} is not a decoder that generates text, so it is not modelled. "
            + _MEASURE_INSTEAD
        )
    if is_known:
        return
    for key, value in text.values.items():
        if value and _UNUSUAL_LAYERS.search(key):
            raise InputError(
                f"{name} is not an architecture that kvscope knows, and '{text.path}{key[:60]}' "
                f"shows that it is no plain decoder. {_MEASURE_INSTEAD}"
            )


def _completed(keys: Keys, family: Family) -> Keys:
    keys = keys.with_defaults(family.defaults)
    return keys.with_derived(family.derive(keys)) if family.derive else keys


def _is_tied(top: Keys, keys: Keys) -> bool:
    key = "tie_word_embeddings"
    return (top if key in top.values and key not in keys.values else keys).flag(key)


def _dtype(top: Keys, text: Keys) -> str:
    dtype = (top.text("dtype") or text.text("dtype")).removeprefix("torch.") or "float32"
    if dtype not in _DTYPES:
        raise (top if top.has("dtype") else text).fault("dtype", " or ".join(_DTYPES))
    return dtype


def _vision(top: Keys, model_type: str, text_hidden: int) -> VisionTower | None:
    if not top.has("vision_config"):
        return None
    read = MULTIMODAL[model_type][1] if model_type in MULTIMODAL else read_plain_tower
    return read(top, text_hidden)


def _doubts(
    top: Keys, name: str, model_type: str, text_type: str, vision: VisionTower | None
) -> tuple[str, ...]:
    doubts, name = [], name[:80]
    if text_type not in FAMILIES:
        doubts.append(
            f"{name} is not an architecture that kvscope knows; it is read as a plain decoder."
        )
    if top.has("vision_config") and model_type not in MULTIMODAL:
        fate = "read as a plain vision transformer" if vision else "not counted"
        doubts.append(f"The vision tower of {name} is not one that kvscope knows; it is {fate}.")
    elif model_type in MULTIMODAL and vision is None:
        doubts.append(f"The config of {name} has no vision_config; its tower is not counted.")
    elif model_type not in (text_type, *MULTIMODAL):
        doubts.append(f"Only the language model of {name} is counted.")
    if top.has("audio_config"):
        doubts.append(f"The audio tower of {name} is not counted.")
    return tuple(doubts)


def _parameter_count(ends: Tensors, layers: tuple[Layer, ...], vision: VisionTower | None) -> int:
    def count(tensors: Tensors) -> int:
        return sum(tensor.published_elements for tensor in tensors)

    by_id = {id(layer): layer for layer in layers}
    repeats = Counter(map(id, layers))
    total = count(ends) + sum(count(by_id[key].tensors) * times for key, times in repeats.items())
    if vision:
        total += count(vision.layer_tensors) * (vision.layers + vision.unused_layers)
        total += count(vision.other_tensors)
    return total
