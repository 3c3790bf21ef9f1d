"""Short models of the families that have no built-in one. Unstated keys take their defaults."""


def _sizes(layers, hidden, width, heads, vocabulary, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    return sizes | {"num_attention_heads": heads, "vocab_size": vocabulary} | others


STEP = _sizes(5, 4096, 11264, 64, 128815, model_type="step3p5") | {
    "layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention"],
    "sliding_window": 512,
    "attention_other_setting": {"num_attention_heads": 96},
    "partial_rotary_factors": [0.5, 1, 1, 1, 0.5],
    "moe_layers_enum": "3,4",
}

ERNIE_MOE = _sizes(3, 2560, 12288, 20, 103424, model_type="ernie4_5_moe")

GLM_VISION = {
    "model_type": "glm4v",
    "text_config": _sizes(3, 4096, 13696, 32, 151552, rope_scaling={"mrope_section": [8, 12, 12]}),
    "vision_config": {"depth": 2},
}

KIMI_VISION = {
    "model_type": "kimi_k25",
    "text_config": _sizes(4, 7168, 18432, 128, 129280),
    "vision_config": {"vt_num_hidden_layers": 2},
}

MINIMAX_M3 = {
    "model_type": "minimax_m3_vl",
    "text_config": _sizes(5, 6144, 3072, 64, 200064, max_position_embeddings=2**20, rotary_dim=64)
    | {
        "moe_layer_freq": [0, 0, 0, 1, 1],
        "sparse_attention_config": {"sparse_attention_freq": [0, 0, 0, 1, 1]},
    },
    "vision_config": {"num_hidden_layers": 2},
}

GEMMA_AUDIO = {
    "model_type": "gemma4",
    "text_config": _sizes(12, 2560, 10240, 8, 262144, num_key_value_heads=2)
    | {"num_kv_shared_layers": 6, "max_position_embeddings": 2**18},
    "vision_config": _sizes(2, 1152, 4304, 16, None, patch_size=16),
    "audio_config": {"model_type": "gemma4_audio"},
}
