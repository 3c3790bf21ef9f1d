"""The vision towers of multimodal models, with their projectors."""

from collections.abc import Callable
from dataclasses import replace

from profiler.architecture.keys import LARGEST_COUNT, Keys
from profiler.architecture.model import VisionTower
from profiler.architecture.tensors import VISION, Dim, Tensors, linear, norms, split, unsplit, whole

# These bounds are in the preprocessor's config, and the same in every release of the family.
_QWEN_IMAGE_TOKENS = 16384
_LLAMA4_TILES = 17
_GLM_IMAGE_TOKENS = 6144
_MINIMAX_IMAGE_SIDE = 3584
_WITH_VIDEO = frozenset({"image", "video"})

_CLIP = {"hidden_size": 768, "intermediate_size": 3072, "image_size": 224, "patch_size": 32}
_CLIP |= {"num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP = _CLIP | {"patch_size": 16}
_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "image_size": 1024, "patch_size": 16}
_PIXTRAL |= {"num_hidden_layers": 24, "num_attention_heads": 16}
_QWEN2 = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "patch_size": 14}
_QWEN3 = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_QWEN3 |= {"num_heads": 16, "num_position_embeddings": 2304}
_GLM = {"depth": 24, "hidden_size": 1536, "num_heads": 12, "out_hidden_size": 4096}
_GLM |= {"intermediate_size": 13696, "image_size": 336, "patch_size": 14}
_MINIMAX = {"hidden_size": 1280, "intermediate_size": 5120, "patch_size": 14}
_MINIMAX |= {"num_hidden_layers": 32, "num_attention_heads": 16}
_KIMI = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
_KIMI |= {"num_hidden_layers": 27, "num_attention_heads": 16}


def _linear(rows: Dim, columns: Dim, bias: bool = False) -> Tensors:
    return linear(VISION, rows, columns, bias=bias)


def _norms(size: int, vectors: int) -> Tensors:
    return norms(size, vectors, VISION)


def _projection(rows: Dim, columns: Dim, bias: bool) -> Tensors:
    """No checkpoint's quantization is applied to it, but one that an engine does at loading is."""
    return linear(VISION, rows, columns, ("tower",), bias=bias)


def _unquantized(tensors: Tensors) -> Tensors:
    return tuple(tensor._replace(modules=()) for tensor in tensors)


def _mlp(inputs: int, width: int, outputs: int, bias: bool, gated: bool = False) -> Tensors:
    up = _projection(split(2 * width if gated else width), whole(inputs), bias)
    return up + _projection(whole(outputs), split(width), bias)


def _block(
    hidden: int, width: int, *, bias: bool = True, gated: bool = False, norm_vectors: int = 4
) -> Tensors:
    attention = _projection(split(3 * hidden), whole(hidden), bias)
    attention += _projection(whole(hidden), split(hidden), bias)
    return attention + _mlp(hidden, width, hidden, bias, gated) + _norms(hidden, norm_vectors)


def _patch_embedding(vision: Keys, hidden: int, bias: bool, frames: int = 1) -> Tensors:
    pixels = vision.size("num_channels", 3) * frames * vision.size("patch_size") ** 2
    return _linear(whole(hidden), whole(pixels), bias)


def _patches(vision: Keys) -> int:
    return (vision.size("image_size") // vision.size("patch_size")) ** 2


def _sizes(vision: Keys) -> tuple[int, int, int, int]:
    return (
        vision.size("hidden_size"),
        vision.size("intermediate_size"),
        vision.size("num_hidden_layers", most=LARGEST_COUNT),
        vision.size("num_attention_heads", most=LARGEST_COUNT),
    )


def _gemma3(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_SIGLIP)
    hidden, width, *_ = sizes = _sizes(vision)
    patches = _patches(vision)
    other = _patch_embedding(vision, hidden, True) + _linear(whole(patches), whole(hidden))
    other += _linear(whole(hidden), whole(text_hidden)) + _norms(hidden, 3)
    tokens = config.size("mm_tokens_per_image", 256)
    return VisionTower(*sizes, patches, tokens, _block(hidden, width), other)


def _gemma4(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config")
    hidden, width, *_ = sizes = _sizes(vision)
    block = _block(hidden, width, bias=False, gated=True) + _norms(hidden // sizes[3], 2)
    other = _patch_embedding(vision, hidden, False) + _linear(whole(text_hidden), whole(hidden))
    other += _linear(whole(2 * vision.size("position_embedding_size", 10240)), whole(hidden))
    tokens = config.size("vision_soft_tokens_per_image", 280)
    patches = tokens * vision.size("pooling_kernel_size", 3) ** 2
    block = unsplit(_unquantized(block))
    return VisionTower(*sizes, patches, tokens, block, other, modalities=_WITH_VIDEO)


def _llama4(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config")
    hidden, width, *_ = sizes = _sizes(vision)
    patches = _patches(vision)
    other = (
        _linear(split(hidden), whole(3 * vision.size("patch_size") ** 2))
        + _linear(whole(patches + 1), whole(hidden))
        + _norms(hidden, 5)
        + _mlp(
            width, vision.size("projector_input_dim"), vision.size("projector_output_dim"), False
        )
        + _linear(split(text_hidden), whole(vision.size("vision_output_dim")))
    )
    tokens = int(patches * vision.factor("pixel_shuffle_ratio", 0.5, 1) ** 2) * _LLAMA4_TILES
    return VisionTower(*sizes, (patches + 1) * _LLAMA4_TILES, tokens, _block(hidden, width), other)


def _mistral3(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_PIXTRAL)
    hidden, width, *_ = sizes = _sizes(vision)
    patches, merged = _patches(vision), config.size("spatial_merge_size", 2) ** 2
    other = _patch_embedding(vision, hidden, False) + _norms(hidden, 2)
    other += _linear(whole(hidden), whole(hidden * merged))
    other += _mlp(hidden, text_hidden, text_hidden, config.flag("multimodal_projector_bias"))
    block = _block(hidden, width, bias=False, gated=True, norm_vectors=2)
    return VisionTower(*sizes, patches, patches // merged, block, other)


def _llava(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config")
    kind = vision.text("model_type")
    vision = vision.with_defaults(
        {"pixtral": _PIXTRAL, "siglip_vision_model": _SIGLIP}.get(kind, _CLIP)
    )
    hidden, width, layers, heads = _sizes(vision)
    patches = _patches(vision)
    other = _patch_embedding(vision, hidden, kind == "siglip_vision_model")
    if kind == "pixtral":
        block = _block(hidden, width, bias=False, gated=True, norm_vectors=2)
        other += _norms(hidden, 1)
    else:
        block = _block(hidden, width)
        other += _linear(whole(patches + 1), whole(hidden)) + _norms(hidden, 3)
    config = config.with_defaults({"multimodal_projector_bias": True, "vision_feature_layer": -2})
    other += _mlp(hidden, text_hidden, text_hidden, config.flag("multimodal_projector_bias"))
    unused = int(config.raw("vision_feature_layer") == -2)
    # LLaVA-NeXT cuts an image into as many tiles as fit.
    per_item = None if config.has("image_grid_pinpoints") else patches
    return VisionTower(
        hidden, width, layers - unused, heads, per_item, per_item, block, other, unused
    )


def _qwen(vision: Keys, hidden: int, width: int, block: Tensors, other: Tensors) -> VisionTower:
    patches = _QWEN_IMAGE_TOKENS * vision.size("spatial_merge_size", 2) ** 2
    layers, heads = (vision.size(key, most=LARGEST_COUNT) for key in ("depth", "num_heads"))
    sizes = hidden, width, layers, heads, patches, _QWEN_IMAGE_TOKENS
    return VisionTower(*sizes, block, other, modalities=_WITH_VIDEO)


def _qwen_embedding_and_mergers(
    vision: Keys, hidden: int, text_hidden: int, mergers: int = 1
) -> Tensors:
    merged = hidden * vision.size("spatial_merge_size", 2) ** 2
    embedding = _patch_embedding(vision, hidden, False, vision.size("temporal_patch_size", 2))
    return embedding + _mlp(merged, merged, text_hidden, True) * mergers


def _qwen2_vl(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_QWEN2)
    hidden = vision.size("embed_dim")
    width = int(hidden * vision.factor("mlp_ratio", 4))
    other = _qwen_embedding_and_mergers(vision, hidden, text_hidden) + _norms(hidden, 2)
    return _qwen(vision, hidden, width, _block(hidden, width), other)


def _qwen2_5_vl(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_QWEN2)
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size", 3420)
    other = _qwen_embedding_and_mergers(vision, hidden, text_hidden) + _norms(hidden, 1)
    return _qwen(vision, hidden, width, _block(hidden, width, gated=True, norm_vectors=2), other)


def _qwen3_vl(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_QWEN3)
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size")
    deepstack_layers = len(vision.numbers("deepstack_visual_indexes")[:LARGEST_COUNT])
    other = _qwen_embedding_and_mergers(vision, hidden, text_hidden, 1 + deepstack_layers) + _norms(
        hidden, 3
    )
    other += _norms(hidden * vision.size("spatial_merge_size", 2) ** 2, 2 * deepstack_layers)
    other += _linear(whole(vision.size("num_position_embeddings")), whole(hidden))
    tower = _qwen(vision, hidden, width, _block(hidden, width), other)
    return replace(tower, deepstack_levels=deepstack_layers)


def _glm4v(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_GLM)
    hidden, outputs = vision.size("hidden_size"), vision.size("out_hidden_size")
    layers, heads = (vision.size(key, most=LARGEST_COUNT) for key in ("depth", "num_heads"))
    merged = vision.size("spatial_merge_size", 2) ** 2
    other = (
        _patch_embedding(vision, hidden, True, vision.size("temporal_patch_size", 2))
        + _linear(split(outputs), whole(outputs))
        + _mlp(outputs, vision.size("intermediate_size"), outputs, False, gated=True)
        + _linear(whole(_patches(vision)), whole(hidden))
        + _linear(whole(outputs), whole(hidden * merged), True)
        + _norms(hidden + outputs, 2)
    )
    block = _block(hidden, outputs, bias=False, gated=True, norm_vectors=2)
    sizes = hidden, outputs, layers, heads, _GLM_IMAGE_TOKENS * merged, _GLM_IMAGE_TOKENS
    return VisionTower(*sizes, block, other, modalities=_WITH_VIDEO)


def _minimax_m3(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config").with_defaults(_MINIMAX)
    hidden, width, *_ = sizes = _sizes(vision)
    merged = vision.size("spatial_merge_size", 2) ** 2
    middle = config.size("projector_hidden_size", text_hidden)
    (embedding,) = _patch_embedding(vision, hidden, False, vision.size("temporal_patch_size", 2))
    other = (embedding._replace(float32=True), *_norms(hidden, 2))
    other += _mlp(hidden, middle, text_hidden, True)
    other += _mlp(text_hidden * merged, middle, text_hidden, True)
    patches = (_MINIMAX_IMAGE_SIDE // vision.size("patch_size")) ** 2
    block = _block(hidden, width)
    return VisionTower(*sizes, patches, patches // merged, block, other, modalities=_WITH_VIDEO)


def _kimi_k25(config: Keys, text_hidden: int) -> VisionTower:
    vision = config.section("vision_config")
    # The publisher's configs put `vt_` before the names of the tower's sizes.
    stated = {key: vision.size(f"vt_{key}") for key in _KIMI if vision.has(f"vt_{key}")}
    vision = vision.with_defaults(_KIMI | stated)
    hidden, width, *_ = sizes = _sizes(vision)
    positions = vision.size("pos_emb_height", 64) * vision.size("pos_emb_width", 64)
    other = _patch_embedding(vision, hidden, True) + _linear(whole(positions), whole(hidden))
    other += _norms(hidden, 4) + unsplit(_mlp(4 * hidden, 4 * hidden, text_hidden, True))
    block, takes = _block(hidden, width), frozenset({"vision_chunk"})
    return VisionTower(*sizes, None, None, block, other, modalities=takes)


def read_plain_tower(config: Keys, text_hidden: int) -> VisionTower | None:
    """Reads an unknown tower as a plain vision transformer, if its config has the usual keys."""
    vision = config.section("vision_config")
    vision = vision.with_defaults(
        {"num_hidden_layers": vision.raw("depth"), "num_attention_heads": vision.raw("num_heads")}
    )
    needed = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if not all(type(vision.raw(key)) is int for key in needed):
        return None
    hidden, width, *_ = sizes = _sizes(vision)
    projector = _mlp(hidden, text_hidden, text_hidden, True)
    return VisionTower(*sizes, None, None, unsplit(_block(hidden, width)), unsplit(projector))


MULTIMODAL: dict[str, tuple[str, Callable[[Keys, int], VisionTower]]] = {
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "glm4v": ("glm4v_text", _glm4v),
    "glm4v_moe": ("glm4v_moe_text", _glm4v),
    "kimi_k25": ("deepseek_v3", _kimi_k25),
    "minimax_m3_vl": ("minimax_m3_vl_text", _minimax_m3),
    "llama4": ("llama4_text", _llama4),
    "llava": ("llama", _llava),
    "llava_next": ("llama", _llava),
    "mistral3": ("mistral", _mistral3),
    "qwen2_vl": ("qwen2_vl_text", _qwen2_vl),
    "qwen2_5_vl": ("qwen2_5_vl_text", _qwen2_5_vl),
    "qwen3_vl": ("qwen3_vl_text", _qwen3_vl),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _qwen3_vl),
    "qwen3_5": ("qwen3_5_text", _qwen3_vl),
    "qwen3_5_moe": ("qwen3_5_moe_text", _qwen3_vl),
}
"""By `model_type`: the usual type of its language model, and the reader of its tower."""
