"""Restates the keys that are peculiar to one family under the usual names."""

from typing import Any

from profiler.architecture.keys import LARGEST_COUNT, Keys
from profiler.architecture.tensors import round_up

Derived = dict[str, Any]

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def _layers(keys: Keys) -> range:
    return range(keys.size("num_hidden_layers", most=LARGEST_COUNT))


def _attention_among(keys: Keys, attention_layers: list[int]) -> Derived:
    chosen = set(attention_layers)
    return {"layer_types": ["attention" if i in chosen else "mamba" for i in _layers(keys)]}


def unknown(keys: Keys) -> Derived:
    """These activations are hardly ever gated, and the others nearly always."""
    return {"has_gated_mlp": keys.raw("hidden_act") not in ("relu", "relu2", "xielu")}


def qwen(keys: Keys) -> Derived:
    if not keys.flag("use_sliding_window"):
        return {"sliding_window": None}
    first = keys.count("max_window_layers")
    by_depth = ["sliding_attention" if i >= first else "attention" for i in _layers(keys)]
    return {"layer_types": keys.texts("layer_types") or by_depth}


def qwen1(keys: Keys) -> Derived:
    """Its config counts the gate and the up projection together."""
    return {"intermediate_size": keys.size("intermediate_size") // 2}


def qwen3_next(keys: Keys) -> Derived:
    if keys.has("layer_types"):
        return {}
    step = keys.size("full_attention_interval", 4)
    return _attention_among(keys, list(_layers(keys)[step - 1 :: step]))


def llama4(keys: Keys) -> Derived:
    step = keys.size("no_rope_layer_interval", 4)
    has_rope = keys.numbers("no_rope_layers") or [(i + 1) % step for i in _layers(keys)]
    expert_width = keys.size("intermediate_size")
    return {
        "layer_types": ["chunked_attention" if rope else "attention" for rope in has_rope],
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": expert_width,
        "intermediate_size": keys.size("intermediate_size_mlp", 16384),
    }


def gemma4(keys: Keys) -> Derived:
    if not keys.flag("enable_moe_block"):
        return {"num_experts": 0, "norms_per_layer": 4}
    width = keys.size("intermediate_size")
    return {"shared_expert_intermediate_size": width, "norms_per_layer": 7, "scaled_router": True}


def deepseek(keys: Keys) -> Derived:
    return {"has_routing_bias": keys.text("topk_method") == "noaux_tc"}


def falcon(keys: Keys) -> Derived:
    is_new = keys.flag("new_decoder_architecture")
    parallel_norms = keys.count("num_ln_in_parallel_attn", 2) or (2 if is_new else 1)
    derived: Derived = {
        "norms_per_layer": parallel_norms if keys.flag("parallel_attn") else 2,
        "position_embedding_type": "alibi" if keys.flag("alibi") else "rope",
    }
    if not is_new:
        derived["num_key_value_heads"] = 1 if keys.flag("multi_query") else None
    return derived


def multi_query(keys: Keys) -> Derived:
    return {"num_key_value_heads": 1 if keys.flag("multi_query") else None}


def chatglm(keys: Keys) -> Derived:
    is_grouped = keys.flag("multi_query_attention")
    return {"num_key_value_heads": keys.size("multi_query_group_num") if is_grouped else None}


def opt(keys: Keys) -> Derived:
    has_final_norm = keys.flag("do_layer_norm_before") and not keys.flag("_remove_final_layer_norm")
    return {"final_norms": int(has_final_norm), "position_offset": 2}


def mpt(keys: Keys) -> Derived:
    return {
        "intermediate_size": int(keys.size("hidden_size") * keys.factor("expansion_ratio", 4)),
        "num_key_value_heads": keys.section("attn_config").count("kv_n_heads") or None,
    }


def baichuan(keys: Keys) -> Derived:
    """vLLM too tells the ALiBi model from the RoPE one by its width."""
    return {"position_embedding_type": "rope" if keys.size("hidden_size") == 4096 else "alibi"}


def nemotron_h(keys: Keys) -> Derived:
    if not (pattern := keys.text("hybrid_override_pattern")):
        return {"num_hidden_layers": len(keys.texts("layer_types")) or None}
    if set(pattern) - set(_NEMOTRON_LETTERS):
        raise keys.fault("hybrid_override_pattern", "made of M, *, - and E")
    return {"layer_types": [_NEMOTRON_LETTERS[letter] for letter in pattern]}


def bamba(keys: Keys) -> Derived:
    return _attention_among(keys, keys.numbers("attn_layer_indices"))


def jamba(keys: Keys) -> Derived:
    def every(kind: str) -> range:
        return _layers(keys)[keys.count(f"{kind}_offset") :: keys.size(f"{kind}_period")]

    sparse = every("expert_layer") if keys.count("num_experts") > 1 else ()
    dense = [i for i in _layers(keys) if i not in sparse]
    return _attention_among(keys, list(every("attn_layer"))) | {"mlp_only_layers": dense}


def mamba(keys: Keys) -> Derived:
    return _attention_among(keys, []) | {"mamba_d_head": keys.raw("head_dim")}


def lfm2(keys: Keys) -> Derived:
    width = keys.count("block_ff_dim") or keys.size("intermediate_size")
    if keys.flag("block_auto_adjust_ff_dim"):
        width = int(keys.factor("block_ffn_dim_multiplier", 1) * (2 * width // 3))
        width = round_up(width, keys.size("block_multiple_of", 256))
    derived: Derived = {"intermediate_size": width}
    if not keys.has("layer_types"):
        derived |= _attention_among(keys, keys.numbers("full_attn_idxs") or list(_layers(keys)))
    return derived
