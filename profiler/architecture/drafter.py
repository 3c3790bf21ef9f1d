"""The structure of the small models that draft tokens for speculative decoding.

Each is an `Architecture` with its own embedding and output head. Which of those it gives up for
the target's is the engine's choice.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from profiler.architecture.config import Config
from profiler.architecture.keys import LARGEST_COUNT, Keys
from profiler.architecture.model import Architecture, Attention, LatentAttention, Layer, Moe
from profiler.architecture.quantization import quantize
from profiler.architecture.read import read_architecture
from profiler.architecture.tensors import (
    ATTENTION,
    EMBEDDING,
    OUTPUT_HEAD,
    Dim,
    Tensor,
    Tensors,
    linear,
    norms,
    split,
    whole,
)
from profiler.core.errors import InputError, NotModelledError

PROJECTION = "projections"
"""The part that turns the target's hidden states into the drafter's input."""
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_MOST_MODULES = 64


class _Mtp(NamedTuple):
    """How a family's checkpoint holds its multi-token prediction (MTP) modules."""

    count_key: str | None
    """None where only the first module is used."""
    path: str
    """The name of a layer. `index` counts from 0, and `depth` goes on from the target's layers."""
    split_projection: str | None = None
    """The projection's name, where it is split over the ranks and may be quantized."""
    is_windowed: bool = False
    """The layer has sliding-window attention and a dense MLP."""


_NEXT_LAYERS = _Mtp("num_nextn_predict_layers", "model.layers.{depth}")
_QWEN3_5 = _Mtp("mtp_num_hidden_layers", "mtp.layers.{index}", "mtp.fc")
_MIMO_V2 = _Mtp(None, "model.mtp.layers.{index}", is_windowed=True)
_MTP = {
    "deepseek_v3": _NEXT_LAYERS,
    "deepseek_v32": _NEXT_LAYERS,
    "glm4_moe": _NEXT_LAYERS,
    "glm4_moe_lite": _NEXT_LAYERS,
    "glm_moe_dsa": _NEXT_LAYERS,
    "mimo": _NEXT_LAYERS,
    "mimo_v2": _MIMO_V2,
    "mimo_v2_flash": _MIMO_V2,
    "nemotron_h": _Mtp("num_nextn_predict_layers", "mtp.layers.{index}", "mtp.layers.0.eh_proj"),
    "qwen3_next": _QWEN3_5._replace(count_key="num_nextn_predict_layers"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}


def _text_keys(config: Config) -> Keys:
    top = Keys(config)
    return top.section("text_config") if top.has("text_config") else top


def mtp_modules(target: Architecture) -> int:
    """Raises InputError if the model has none."""
    keys, mtp = _text_keys(target.config), _MTP.get(target.text_model_type)
    if mtp is None:
        is_stated = any(keys.raw(key) for key in keys.values if "mtp" in key or "nextn" in key)
        if is_stated or not target.is_exact:
            raise NotModelledError(f"The MTP layers of {target.name} are not modelled.")
        count = 0
    elif mtp.count_key and keys.has(mtp.count_key):
        count = keys.count(mtp.count_key, _MOST_MODULES)
    else:
        count = int(target.text_model_type != "nemotron_h")
    if not count:
        raise InputError(
            f"{target.name} has no MTP layers. Name a drafter as the 'model' of "
            "speculative_config, or use the method ngram."
        )
    return count


def read_mtp(target: Architecture) -> Architecture:
    """The modules that come with the target. Their layers are built like the target's own."""
    modules, mtp = mtp_modules(target), _MTP[target.text_model_type]
    hidden = target.hidden_size
    layers = _module_layers(target, mtp) * modules
    parent, _, name = (mtp.split_projection or "").rpartition(".")
    if name:
        projection = linear(PROJECTION, split(hidden), whole(2 * hidden), (name,))
    else:
        projection = linear(PROJECTION, whole(hidden), whole(2 * hidden)) * modules
    paths = [mtp.path.format(index=i, depth=len(target.layers) + i) for i in range(len(layers))]
    outer, *marked = _quantized(
        target.config, (Layer(None, None, projection), *layers), [parent, *paths]
    )
    inputs = _embedding(target.vocab_size, hidden) + outer.tensors + norms(hidden, 2 * modules)
    head = _head(target.vocab_size, hidden)
    return _rebuilt(target, tuple(marked), inputs, norms(hidden, modules) + head)


def _module_layers(target: Architecture, mtp: _Mtp) -> tuple[Layer, ...]:
    def last(wanted: Callable[[Layer], object]) -> Layer:
        if found := [layer for layer in target.layers if wanted(layer)]:
            return found[-1]
        raise NotModelledError(f"{target.name} has no layer that is built like its MTP layer.")

    has_indexer = any(getattr(each.mixer, "indexer_head_size", 0) for each in target.layers)

    def attends(layer: Layer) -> bool:
        if isinstance(layer.mixer, LatentAttention):
            return bool(layer.mixer.indexer_head_size) == has_indexer
        return isinstance(layer.mixer, Attention) and bool(layer.mixer.window) == mtp.is_windowed

    attention = last(attends)
    if attention.mlp is None:  # each layer has one part, and a pattern lists them
        keys, key = _text_keys(target.config), "mtp_hybrid_override_pattern"
        pattern = keys.text(key) or "*E"
        if set(pattern) - set("*E") or len(pattern) > _MOST_MODULES:
            raise keys.invalid(key, "made of * and E")
        return tuple(
            attention if letter == "*" else last(lambda layer: isinstance(layer.mlp, Moe))
            for letter in pattern
        )
    other = last(lambda layer: not (mtp.is_windowed and isinstance(layer.mlp, Moe)))
    if isinstance(other.mlp, Moe) == isinstance(attention.mlp, Moe):
        return (attention,)
    tensors = [t for t in attention.tensors if t.part == ATTENTION]
    tensors += [t for t in other.tensors if t.part != ATTENTION]
    return (replace(attention, mlp=other.mlp, tensors=tuple(tensors)),)


def read_eagle(config: Config, *, is_eagle3: bool) -> Architecture:
    """An EAGLE or EAGLE-3 head, in its authors' format or in that of the speculators library."""
    top = Keys(config)
    layer_config = top.section("transformer_layer_config").values or config
    keys = Keys({**config, **layer_config, **top.section("eagle_config").values})
    model_type = keys.text("model_type") or "llama"
    if model_type not in ("llama", "mistral", "qwen3", "deepseek_v2", "deepseek_v3", "kimi_k2"):
        raise NotModelledError(f"An EAGLE head of the type {model_type[:60]!r} is not modelled.")
    body = _decoder({**layer_config, "model_type": model_type})
    hidden, layers = body.hidden_size, body.layers
    inputs = 2 * hidden
    if is_eagle3:
        states = keys.count("num_aux_hidden_states", LARGEST_COUNT) or len(
            keys.numbers("eagle_aux_hidden_state_layer_ids")
        )
        inputs = keys.size("target_hidden_size", hidden) * (states or 3)
        inputs *= keys.with_defaults({"use_aux_hidden_state": True}).flag("use_aux_hidden_state")
        # The first layer reads the embedding and the hidden state side by side.
        first, *rest = layers[0].tensors
        wider = (first._replace(columns=whole(2 * hidden)), *rest, *norms(hidden))
        layers = (replace(layers[0], tensors=wider), *layers[1:])
    projection = linear(PROJECTION, whole(hidden), whole(inputs), ("fc",)) if inputs else ()
    paths = [f"model.layers.{index}" for index in range(len(layers))]
    outer, *marked = _quantized(config, (Layer(None, None, projection), *layers), ["model", *paths])
    head = _head(keys.size("draft_vocab_size", body.vocab_size), hidden)
    return _rebuilt(
        _with_quantization(body, config),
        tuple(marked),
        _embedding(body.vocab_size, hidden) + outer.tensors,
        norms(hidden) + head,
    )


def read_assistant(config: Config) -> Architecture:
    """Gemma 4's assistant. It has no keys or values of its own, and reads the target's cache."""
    top = Keys(config)
    text = {**top.section("text_config").values, "model_type": "gemma4_text"}
    body = _decoder(text | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    hidden = body.hidden_size
    backbone = top.size("backbone_hidden_size", hidden)
    projections = linear(PROJECTION, split(hidden), whole(2 * backbone), ("pre_projection",))
    projections += linear(PROJECTION, whole(backbone), split(hidden), ("post_projection",))
    if top.flag("use_ordered_embeddings"):
        projections += linear(PROJECTION, whole(top.size("num_centroids", 2048)), whole(hidden))
    layers = (Layer(None, None, projections), *map(_without_own_cache, body.layers))
    paths = [f"model.layers.{index}" for index in range(len(body.layers))]
    outer, *marked = _quantized(config, layers, ["", *paths])
    return _rebuilt(
        _with_quantization(body, config),
        tuple(marked),
        _embedding(body.vocab_size, hidden) + outer.tensors,
        norms(hidden) + _head(body.vocab_size, hidden),
    )


def _without_own_cache(layer: Layer) -> Layer:
    assert isinstance(layer.mixer, Attention)
    qkv, *rest = layer.tensors
    queries = qkv._replace(rows=Dim(qkv.rows.split), copied_rows=0)
    return replace(layer, mixer=replace(layer.mixer, shares_kv=True), tensors=(queries, *rest))


def _decoder(config: Config) -> Architecture:
    """A drafter's class name does not say that it generates text, so its `model_type` decides."""
    return read_architecture(config | {"architectures": None, "quantization_config": None})


def _embedding(vocabulary: int, hidden: int) -> Tensors:
    return (Tensor(EMBEDDING, split(vocabulary), whole(hidden)),)


def _head(vocabulary: int, hidden: int) -> Tensors:
    return linear(OUTPUT_HEAD, split(vocabulary), whole(hidden))


def _quantization_keys(config: Config) -> Keys | None:
    holders = (keys for keys in (Keys(config), _text_keys(config)))
    described = next((keys for keys in holders if keys.raw("quantization_config")), None)
    return described and described.section("quantization_config")


def _quantized(config: Config, layers: tuple[Layer, ...], paths: list[str]) -> tuple[Layer, ...]:
    keys = _quantization_keys(config)
    return quantize(keys, layers, paths)[1] if keys else layers


def _with_quantization(body: Architecture, config: Config) -> Architecture:
    keys = _quantization_keys(config)
    return replace(body, quantization=quantize(keys, ())[0]) if keys else body


def _rebuilt(
    like: Architecture, layers: tuple[Layer, ...], inputs: Tensors, outputs: Tensors
) -> Architecture:
    tensors: Iterable[Tensor] = (*inputs, *outputs, *(t for each in layers for t in each.tensors))
    return replace(
        like,
        layers=layers,
        vision=None,
        parameter_count=sum(tensor.published_elements for tensor in tensors),
        tied_embeddings=False,
        input_tensors=inputs,
        output_tensors=outputs,
    )
