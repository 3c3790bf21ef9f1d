"""The dimensions that transformers' config classes assume, by `model_type`.

They matter because transformers saves a `text_config` without the keys that agree with them.
"""

from typing import Any

_Table = tuple[tuple[str, ...], dict[str, tuple[int | None, ...]]]
"""The keys, and their values by type."""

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
        "mixtral": (8, 2, None, 0, 0),
        "olmoe": (64, 8, None, 0, 0),
        "phimoe": (16, 2, None, 0, 0),
        "qwen2_moe": (60, 4, 1408, 4, 0),
        "qwen3_moe": (128, 8, 768, 0, 0),
        "qwen3_next": (512, 10, 512, 1, 0),
        "qwen3_5_moe_text": (256, 8, 512, 1, 0),
        "qwen3_vl_moe_text": (60, 4, 1408, 0, 0),
    },
)
_LATENT_ATTENTION: _Table = (
    ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    {
        "deepseek_v2": (512, 1536, 64, 128, 128),
        "deepseek_v3": (512, 1536, 64, 128, 128),
        "deepseek_v32": (512, 1536, 64, 128, 128),
        "glm4_moe_lite": (512, 768, 64, 192, 256),
    },
)
_TYPES_BY_KV_HEADS = {
    2: "ernie4_5 glm glm4 internlm3 qwen3_5_moe_text qwen3_next starcoder2",
    4: "gemma2 gemma3_text gemma4_text qwen3_5_text qwen3_moe smollm3",
    8: "bamba exaone glm4_moe gpt_oss jamba lfm2 lfm2_moe llama4_text minimax_m2 ministral "
    "ministral3 mistral mixtral nemotron_h phimoe qwen2_5_vl_text qwen2_vl_text seed_oss",
}
_KV_HEADS = {name: heads for heads, names in _TYPES_BY_KV_HEADS.items() for name in names.split()}


def default_dimensions(model_type: str, *, is_nested: bool) -> dict[str, Any]:
    """A config at the top level that lacks its main dimensions is broken, and gets none."""
    defaults: dict[str, Any] = {"num_key_value_heads": _KV_HEADS.get(model_type)}
    tables = [_EXPERTS, _LATENT_ATTENTION]
    for names, rows in [*tables, _OF_NESTED_MODELS] if is_nested else tables:
        defaults.update(zip(names, rows.get(model_type, ()), strict=False))
    return defaults
