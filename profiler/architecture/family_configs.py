"""Fills in each family's config: default values, and its own keys under the standard names.

The defaults are those of transformers' config classes. They matter because transformers saves a
`text_config` without the keys that equal them.
"""

from typing import Any

from profiler.architecture.keys import LARGEST_COUNT, Keys
from profiler.architecture.tensors import round_up

_Table = tuple[tuple[str, ...], dict[str, tuple[int | None, ...]]]
"""The names of some keys, and their default values by `model_type`."""

_OF_NESTED_MODELS: _Table = (
    ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    {
        "llama": (4096, 11008, 32, 32, 32000),
        "mistral": (4096, 14336, 32, 32, 32000),
        "qwen2": (4096, 22016, 32, 32, 151936),
        "qwen3": (4096, 22016, 32, 32, 151936),
        "gemma": (3072, 24576, 28, 16, 256000),
        "gemma2": (2304, 9216, 26, 8, 256000),
        "gemma3_text": (2304, 9216, 26, 8, 262208),
    },
)
_EXPERTS: _Table = (
    (
        "num_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "n_shared_experts",
        "first_k_dense_replace",
    ),
    {
        "deepseek_v2": (64, None, 1407, 2, 0),
        "deepseek_v3": (256, 8, 2048, 1, 3),
        "deepseek_v32": (256, 8, 2048, 1, 3),
        "ernie4_5_moe": (64, 6, 1536, 2, 1),
        "glm_moe_dsa": (256, 8, 2048, 1, 3),
        "glm4v_moe_text": (128, 8, 1408, 1, 1),
        "glm4_moe": (128, 8, 1408, 1, 1),
        "glm4_moe_lite": (64, 4, 1536, 1, 1),
        "gpt_oss": (128, 4, None, 0, 0),
        "granitemoe": (8, 2, None, 0, 0),
        "granitemoehybrid": (8, 2, None, 0, 0),
        "granitemoeshared": (8, 2, None, 0, 0),
        "jamba": (16, 2, None, 0, 0),
        "lfm2_moe": (32, 4, 1792, 0, 2),
        "llama4_text": (16, 1, None, 0, 0),
        "minimax_m2": (256, 8, None, 0, 0),
        "minimax_m3_vl_text": (128, 4, None, 1, 0),
        "mixtral": (8, 2, None, 0, 0),
        "olmoe": (64, 8, None, 0, 0),
        "phimoe": (16, 2, None, 0, 0),
        "qwen2_moe": (60, 4, 1408, 4, 0),
        "qwen3_moe": (128, 8, 768, 0, 0),
        "qwen3_next": (512, 10, 512, 1, 0),
        "qwen3_5_moe_text": (256, 8, 512, 1, 0),
        "qwen3_vl_moe_text": (60, 4, 1408, 0, 0),
        "step3p5": (288, 8, 1280, 1, 3),
    },
)
_LATENT_ATTENTION: _Table = (
    ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    {
        "deepseek_v2": (512, 1536, 64, 128, 128),
        "deepseek_v3": (512, 1536, 64, 128, 128),
        "deepseek_v32": (512, 1536, 64, 128, 128),
        "glm4_moe_lite": (512, 768, 64, 192, 256),
        "glm_moe_dsa": (512, 2048, 64, 192, 256),
    },
)
_TYPES_BY_KV_HEADS = {
    2: "ernie4_5 glm glm4 glm4v_text internlm3 qwen3_5_moe_text qwen3_next starcoder2",
    4: "ernie4_5_moe gemma2 gemma3_text gemma4_text minimax_m3_vl_text qwen3_5_text "
    "qwen3_moe smollm3",
    8: "bamba exaone glm4_moe gpt_oss jamba lfm2 lfm2_moe llama4_text minimax_m2 ministral "
    "ministral3 mistral mixtral nemotron_h phimoe qwen2_5_vl_text qwen2_vl_text seed_oss "
    "glm4v_moe_text step3p5",
}
_KV_HEADS = {name: heads for heads, names in _TYPES_BY_KV_HEADS.items() for name in names.split()}
Derived = dict[str, Any]

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def default_dimensions(model_type: str, *, is_nested: bool) -> dict[str, Any]:
    """Only a nested config gets defaults for its main dimensions; others must state them."""
    defaults: dict[str, Any] = {"num_key_value_heads": _KV_HEADS.get(model_type)}
    tables = [_EXPERTS, _LATENT_ATTENTION]
    for names, rows in [*tables, _OF_NESTED_MODELS] if is_nested else tables:
        defaults.update(zip(names, rows.get(model_type, ()), strict=False))
    return defaults


def _layers(keys: Keys) -> range:
    return range(keys.size("num_hidden_layers", most=LARGEST_COUNT))


def _attention_among(keys: Keys, attention_layers: list[int]) -> Derived:
    chosen = set(attention_layers)
    return {"layer_types": ["attention" if i in chosen else "mamba" for i in _layers(keys)]}


def unknown(keys: Keys) -> Derived:
    """Guesses from the activation function whether an unknown family's MLP is gated."""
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


def mimo_v2(keys: Keys) -> Derived:
    """Releases state the layers in a pattern, and the router's dtype only if it is not float32."""
    derived: Derived = {
        "sliding_window": keys.count("sliding_window_size") or keys.count("sliding_window"),
        "has_float32_router": keys.text("moe_router_dtype") in ("", "float32"),
    }
    if keys.has("hybrid_layer_pattern") or not keys.has("layer_types"):
        pattern = keys.by_layer("hybrid_layer_pattern", int)
        derived["layer_types"] = ["sliding_attention" if each else "attention" for each in pattern]
    return derived


def minimax_m3(keys: Keys) -> Derived:
    width = keys.size("intermediate_size")
    return {
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
        "intermediate_size": keys.size("dense_intermediate_size", 12288),
    }


def step3p5(keys: Keys) -> Derived:
    derived: Derived = {
        "layer_types": keys.texts("layer_types") or ["attention"] * len(_layers(keys))
    }
    if isinstance(listed := keys.raw("moe_layers_enum"), str | list):
        items = listed.split(",") if isinstance(listed, str) else listed
        sparse = {str(item).strip() for item in items}
        derived["moe_layer_freq"] = [int(str(index) in sparse) for index in _layers(keys)]
    return derived


def ernie_moe(keys: Keys) -> Derived:
    if keys.raw("moe_layer_end_index") in (None, -1):
        return {}
    return {"mlp_only_layers": list(_layers(keys)[keys.count("moe_layer_end_index") + 1 :])}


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
    """As in vLLM, hidden_size tells the model that uses RoPE from the one that uses ALiBi."""
    return {"position_embedding_type": "rope" if keys.size("hidden_size") == 4096 else "alibi"}


def nemotron_h(keys: Keys) -> Derived:
    if not (pattern := keys.text("hybrid_override_pattern")):
        return {"num_hidden_layers": len(keys.texts("layer_types")) or None}
    if set(pattern) - set(_NEMOTRON_LETTERS):
        raise keys.invalid("hybrid_override_pattern", "made of M, *, - and E")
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
