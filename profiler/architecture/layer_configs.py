"""The keys that differ from layer to layer, for the families whose config lists them by layer.

Each function gives one mapping for each layer, which overrides the config for that layer.
"""

from typing import Any

from profiler.architecture.keys import LARGEST_COUNT, Keys

ByLayer = list[dict[str, Any]]

_MIMO_WINDOWED = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")


def _depth(keys: Keys) -> int:
    return keys.size("num_hidden_layers", most=LARGEST_COUNT)


def shared_indexers(keys: Keys) -> ByLayer:
    """A layer of sparse latent attention may reuse the tokens that an earlier one selected."""
    depth, pattern = _depth(keys), keys.raw("index_topk_pattern")
    if keys.has("indexer_types"):
        shares = [name == "shared" for name in keys.by_layer("indexer_types", str)]
    elif pattern is not None:
        marks = pattern if isinstance(pattern, str) else keys.texts("index_topk_pattern")
        shares = [i < len(marks) and marks[i] in ("S", "shared") for i in range(depth)]
    else:
        offset = keys.with_defaults({"index_skip_topk_offset": 2}).count("index_skip_topk_offset")
        period = keys.size("index_topk_freq", 1)
        shares = [max(i - offset + 1, 0) % period != 0 for i in range(depth)]
    return [{"shares_indexer": each} for each in shares]


def mimo_v2(keys: Keys) -> ByLayer:
    """Its sliding-window layers have their own heads, under keys that start with `swa_`."""
    windowed = {key: keys.size(f"swa_{key}") for key in _MIMO_WINDOWED if keys.has(f"swa_{key}")}
    windowed["has_sinks"] = keys.flag("add_swa_attention_sink_bias")
    return [windowed if "sliding" in name else {} for name in keys.by_layer("layer_types", str)]


def minimax_m3(keys: Keys) -> ByLayer:
    """Its sparse layers have an indexer, which chooses the blocks of the cache that they read."""
    older = keys.section("sparse_attention_config")
    if keys.has("layer_types") or not older.has("sparse_attention_freq"):
        is_sparse = [name == "minimax_m3_sparse" for name in keys.texts("layer_types")]
    else:
        is_sparse = list(map(bool, older.numbers("sparse_attention_freq")))
    size = older.count("sparse_index_dim") or keys.size("index_head_dim", 128)
    return [{"block_indexer_size": size * any(is_sparse[i : i + 1])} for i in range(_depth(keys))]


def step3p5(keys: Keys) -> ByLayer:
    """Its sliding-window layers have more query heads, and each layer has its own RoPE share."""
    other = keys.section("attention_other_setting").count("num_attention_heads")
    heads = keys.count("num_sliding_attention_heads") or other or keys.size("num_attention_heads")
    key = "partial_rotary_factors"
    shares = keys.by_layer(key, int | float) if keys.has(key) else [1] * _depth(keys)
    return [
        {"partial_rotary_factor": share} | ({"num_attention_heads": heads} if is_windowed else {})
        for share, name in zip(shares, keys.by_layer("layer_types", str), strict=True)
        for is_windowed in [name == "sliding_attention"]
    ]
