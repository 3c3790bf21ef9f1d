"""Models that are small enough for real vLLM to start in seconds, with dummy weights."""

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 640,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}

QWEN3 = LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 192}

QWEN3_MOE = (
    QWEN3
    | _EXPERTS
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 3}
)

GEMMA3 = LLAMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "head_dim": 64,
    "sliding_window": 300,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2
    + ["sliding_attention"],
    "tie_word_embeddings": True,
}

DEEPSEEK_V2 = (
    LLAMA
    | _EXPERTS
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    }
)

QWEN3_NEXT = QWEN3_MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 4,
    "head_dim": 64,
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

_WINDOW = {"sliding_window": 8}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_OWN_KEYS = {
    "bloom": {"n_layer": 4, "n_head": 4},
    "cohere2": _ALTERNATING,
    "gemma2": _ALTERNATING,
    "gemma3_text": _ALTERNATING,
    "gpt2": {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 64},
    "gpt_oss": _ALTERNATING | _LOCAL_EXPERTS,
    "granitemoe": _LOCAL_EXPERTS,
    "llama4_text": _LOCAL_EXPERTS | {"intermediate_size_mlp": 256, "attention_chunk_size": 8},
    "ministral": _ALTERNATING,
    "mistral": _WINDOW,
    "mixtral": _LOCAL_EXPERTS,
    "mpt": {"d_model": 128, "n_layers": 4, "n_heads": 4},
    "olmo3": _ALTERNATING,
    "olmoe": _EXPERTS | {"num_experts": 3},
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "qwen2_moe": _EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS | {"num_experts": 3},
}
_SPELL_THEIR_OWN = ("gpt2", "mpt")
_WITHOUT_GROUPED_HEADS = ("bloom", "falcon", "gpt_neox", "opt")


def tiny_config(model_type):
    """For Transformers, which gives every other key its default."""
    shared = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    if model_type not in _WITHOUT_GROUPED_HEADS:
        shared |= {"num_key_value_heads": 2, "head_dim": 32}
    if model_type not in ("bloom", "falcon", "opt"):
        shared |= {"intermediate_size": 192}
    tokens = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    own = _OWN_KEYS.get(model_type, {})
    return (
        {"model_type": model_type}
        | tokens
        | own
        | ({} if model_type in _SPELL_THEIR_OWN else shared)
    )
