"""The supported decoder families, by `model_type`. A row says how one differs from Llama."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from profiler.architecture import family_configs, layer_configs
from profiler.architecture.keys import Keys

Switch = bool | str
"""A boolean, or the name of the config key that holds one."""


class Family(NamedTuple):
    defaults: Mapping[str, Any] = {}
    """The defaults of the family's config class, in addition to `default_dimensions`."""
    derive: Callable[[Keys], Mapping[str, Any]] | None = None
    """Computes the standard keys from those that only this family uses."""
    derive_by_layer: Callable[[Keys], layer_configs.ByLayer] | None = None

    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    output_gate: Switch = False
    head_gate: Switch = False
    """A gate with one value for each head, where `output_gate` has one for each element."""
    attention_sinks: Switch = False
    qk_norm: Switch = False
    qk_norm_span: str = "head"
    """`head`: all heads share one norm weight. `layer`: each head has its own, and every rank
    holds them all. `rank`: each head has its own, and a rank holds only those of its heads."""

    positions: str = "rope"
    """rope, learned or none."""
    rope_per_layer_type: bool = False
    float32_rope: bool = False

    state_kind: str | None = None
    """The kind of its state-space layers, as a key of `STATE_READERS`."""
    single_part_layers: bool = False
    """A layer has either a mixer (attention or state space) or an MLP, and never both."""

    gated_mlp: Switch = True
    mlp_bias: Switch = "mlp_bias"
    mlp_ratio: int | None = None
    """The MLP's width as a multiple of hidden_size, for configs without intermediate_size."""
    shared_expert_gate: bool = False
    routed_modules: tuple[str, ...] = ()
    shared_modules: tuple[str, ...] = ()
    """What checkpoints call the first routed expert and the shared ones, if not the usual names."""
    float32_router: Switch = False
    routing_bias: Switch = False

    norms: int | str = 2
    """The number of norms in a layer, or the config key that holds it."""
    vectors_per_norm: int = 1
    """2 for a LayerNorm with a bias, and 0 for one without parameters."""
    outer_norms: int | str = 1
    """The number of norms outside the layers, or the config key that holds it."""
    head_bias: Switch = False


def _like(base: Family, defaults: dict[str, Any] | None = None, **changes: Any) -> Family:
    return base._replace(defaults={**base.defaults, **(defaults or {})}, **changes)


def _biased(base: Family, bias: Switch) -> Family:
    return base._replace(qkv_bias=bias, output_bias=bias, mlp_bias=bias)


def _length(positions: int) -> dict[str, Any]:
    return {"max_position_embeddings": positions}


def _window(every: int, size: int = 4096) -> dict[str, Any]:
    """One layer in `every` has full attention."""
    return {"sliding_window": size, "sliding_window_pattern": every}


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_HEAD_128: dict[str, Any] = {"head_dim": 128}
_HALF_ROPE: dict[str, Any] = {"partial_rotary_factor": 0.5}
_QUARTER_ROPE: dict[str, Any] = {"partial_rotary_factor": 0.25}
_MAMBA: dict[str, Any] = {"mamba_conv_bias": True, "mamba_expand": 2, "mamba_d_conv": 4}

GENERIC = Family(derive=family_configs.unknown, gated_mlp="has_gated_mlp")
_LLAMA = Family(_length(2048))
_MISTRAL = Family(
    _length(131072) | {"sliding_window": 4096},
)
_QWEN2 = Family(
    _length(32768) | {"max_window_layers": 28, "sliding_window": 4096},
    family_configs.qwen,
    qkv_bias=True,
    output_bias=False,
)
_QWEN3 = _like(_QWEN2, qkv_bias="attention_bias", output_bias="attention_bias", qk_norm=True)
_QWEN3_NEXT = Family(
    _length(32768) | _QUARTER_ROPE | {"head_dim": 256, "attn_output_gate": True},
    derive=family_configs.qwen3_next,
    qk_norm=True,
    output_gate="attn_output_gate",
    state_kind="gated_delta",
    shared_expert_gate=True,
)
_GEMMA = Family(_TIED | _length(8192) | {"head_dim": 256})
_GEMMA2 = _like(_GEMMA, _window(2), norms=4)
_GEMMA3 = _like(
    _GEMMA2,
    _window(6) | _length(131072),
    qk_norm=True,
    rope_per_layer_type=True,
)
_DEEPSEEK = Family(_length(2048), derive=family_configs.deepseek, routing_bias="has_routing_bias")
_DEEPSEEK_V3 = _like(_DEEPSEEK, _length(4096) | {"topk_method": "noaux_tc"})
_SPARSE_LATENT = _like(
    _DEEPSEEK_V3, {"index_topk": 2048}, derive_by_layer=layer_configs.shared_indexers
)
_MIMO_V2 = Family(
    _length(32768),
    family_configs.mimo_v2,
    layer_configs.mimo_v2,
    output_bias=False,
    attention_sinks="has_sinks",
    rope_per_layer_type=True,
    float32_router="has_float32_router",
    routing_bias=True,
)
_GLM = Family(
    _length(131072) | _HEAD_128 | _HALF_ROPE | {"attention_bias": True}, output_bias=False
)
_GLM_MOE = Family(output_bias=False, float32_router=True, routing_bias=True)
_OLMO2 = _like(_LLAMA, qk_norm=True, qk_norm_span="layer")
_COHERE = Family(_TIED | _length(8192), norms=1, qk_norm="use_qk_norm", qk_norm_span="rank")
_CLASSIC = _biased(Family(gated_mlp=False, mlp_ratio=4, vectors_per_norm=2), True)
_GPT2 = _like(_CLASSIC, _TIED | {"n_positions": 1024}, positions="learned")
_LFM2 = Family(
    _TIED | _length(128000), derive=family_configs.lfm2, qk_norm=True, state_kind="short_conv"
)
_MAMBA1 = Family(
    _MAMBA | _TIED,
    derive=family_configs.mamba,
    state_kind="mamba1",
    single_part_layers=True,
    norms=1,
)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "llama4_text": Family(
        _length(131072) | _HEAD_128 | {"attention_chunk_size": 8192},
        derive=family_configs.llama4,
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _like(_MISTRAL, _length(262144) | _HEAD_128 | {"sliding_window": None}),
    "mixtral": _like(_MISTRAL, {"sliding_window": None}),
    "qwen": Family(derive=family_configs.qwen1, qkv_bias=True, output_bias=False),
    "qwen2": _QWEN2,
    "qwen2_moe": _like(_QWEN2, shared_expert_gate=True),
    "qwen2_vl_text": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen3": _like(_QWEN3, _HEAD_128),
    "qwen3_moe": _QWEN3,
    "qwen3_vl_text": _like(_QWEN3, _HEAD_128 | _length(128000)),
    "qwen3_vl_moe_text": _like(_QWEN3, _length(128000)),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _like(
        _GEMMA3,
        _window(6, 512) | {"global_head_dim": 512, "hidden_size_per_layer_input": 256},
        derive=family_configs.gemma4,
        norms="norms_per_layer",
        routed_modules=("experts.0", "moe.experts.0"),
        shared_modules=("mlp",),
    ),
    "deepseek": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _like(_SPARSE_LATENT, _length(163840)),
    "glm_moe_dsa": _like(_SPARSE_LATENT, _length(202752) | {"index_n_heads": 32}),
    "kimi_k2": _DEEPSEEK_V3,
    "gpt_oss": _like(
        _biased(_LLAMA, True),
        _window(2, 128) | _length(131072) | {"head_dim": 64},
        attention_sinks=True,
        float32_rope=True,
    ),
    "phi": _like(_CLASSIC, _length(2048) | _HALF_ROPE, norms=1, head_bias=True),
    "phi3": Family(_length(4096)),
    "phimoe": Family(
        _length(131072),
        qkv_bias=True,
        output_bias=True,
        vectors_per_norm=2,
        head_bias=True,
    ),
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoeshared": _LLAMA,
    "granitemoehybrid": _like(
        _LLAMA,
        _MAMBA | {"position_embedding_type": "nope", "shared_expert_intermediate_size": 1024},
        state_kind="mamba2",
    ),
    "chatglm": Family(
        _HALF_ROPE,
        derive=family_configs.chatglm,
        qkv_bias="add_qkv_bias",
        output_bias="add_bias_linear",
    ),
    "glm": _GLM,
    "glm4": _like(_GLM, norms=4),
    "glm4_moe": _like(_GLM_MOE, _length(131072) | _HALF_ROPE, qk_norm="use_qk_norm"),
    "glm4v_text": _like(_GLM, _length(32768), norms=4),
    "glm4v_moe_text": _like(
        _GLM_MOE, _length(65536) | _HALF_ROPE | {"attention_bias": True}, qk_norm="use_qk_norm"
    ),
    "glm4_moe_lite": _like(_GLM_MOE, _length(202752)),
    "minimax_m2": Family(
        _length(196608) | _HEAD_128,
        qk_norm=True,
        qk_norm_span="rank",
        float32_router=True,
        routing_bias="use_routing_bias",
    ),
    "minimax_m3_vl_text": Family(
        _length(524288) | _HEAD_128,
        family_configs.minimax_m3,
        layer_configs.minimax_m3,
        qk_norm=True,
        float32_router=True,
        routing_bias=True,
    ),
    "mimo": _QWEN2,
    "mimo_v2": _MIMO_V2,
    "mimo_v2_flash": _MIMO_V2,
    "step3p5": Family(
        _length(128000) | _HEAD_128 | {"use_head_wise_attn_gate": True},
        family_configs.step3p5,
        layer_configs.step3p5,
        output_bias=False,
        head_gate="use_head_wise_attn_gate",
        qk_norm=True,
        rope_per_layer_type=True,
        routed_modules=("moe", "moe.experts.0"),
        shared_modules=("share_expert", "moe.share_expert"),
        float32_router=True,
        routing_bias=True,
    ),
    "olmo": _like(_LLAMA, vectors_per_norm=0),
    "olmo2": _OLMO2,
    "olmo3": _like(_OLMO2, _window(4), rope_per_layer_type=True),
    "olmoe": _like(_OLMO2, _length(4096)),
    "cohere": _COHERE,
    "cohere2": _like(_COHERE, _window(4)),
    "smollm3": Family(_TIED | _length(32768), derive=family_configs.qwen),
    "internlm2": Family(qkv_bias=False, output_bias=False),
    "internlm3": Family(qkv_bias="qkv_bias", output_bias="bias", mlp_bias="bias"),
    "baichuan": Family(derive=family_configs.baichuan),
    "exaone": Family(_length(4096)),
    "exaone4": _like(_LLAMA, _window(4), qk_norm=True),
    "ernie4_5": _biased(Family(_TIED | _length(131072) | _HEAD_128), "use_bias"),
    "ernie4_5_moe": Family(
        _TIED | _length(131072),
        family_configs.ernie_moe,
        qkv_bias="use_bias",
        output_bias=False,
        float32_router=True,
        routing_bias=True,
    ),
    "hunyuan_v1_dense": _like(_LLAMA, qk_norm=True),
    "seed_oss": Family(
        _length(524288) | _HEAD_128 | {"attention_bias": True}, output_bias="attention_out_bias"
    ),
    "arcee": Family(_length(4096), gated_mlp=False),
    "nemotron": Family(_length(4096) | _HALF_ROPE, gated_mlp=False, vectors_per_norm=2),
    "stablelm": Family(
        _length(4096) | _QUARTER_ROPE,
        qkv_bias="use_qkv_bias",
        output_bias=False,
        vectors_per_norm=2,
    ),
    "starcoder2": _like(_biased(_CLASSIC, "use_bias"), _TIED | _length(4096) | {"use_bias": True}),
    "gpt2": _GPT2,
    "gpt_bigcode": _like(_GPT2, {"multi_query": True}, derive=family_configs.multi_query),
    "gpt_neox": _like(_CLASSIC, _length(2048) | _QUARTER_ROPE),
    "gptj": _like(
        _CLASSIC, {"n_positions": 2048}, qkv_bias=False, output_bias=False, norms=1, head_bias=True
    ),
    "opt": _like(
        _CLASSIC,
        _TIED | _length(2048) | {"do_layer_norm_before": True},
        derive=family_configs.opt,
        positions="learned",
        outer_norms="final_norms",
    ),
    "bloom": _like(_CLASSIC, _TIED, positions="none", outer_norms=2),
    "mpt": Family(_TIED, derive=family_configs.mpt, gated_mlp=False, positions="none"),
    "falcon": _like(
        _biased(_CLASSIC, "bias"),
        _TIED | _length(2048) | {"multi_query": True, "parallel_attn": True},
        derive=family_configs.falcon,
        norms="norms_per_layer",
    ),
    "nemotron_h": Family(
        _MAMBA | _HEAD_128 | _length(4096) | {"mamba_ssm_dtype": "float32"},
        derive=family_configs.nemotron_h,
        positions="none",
        state_kind="mamba2",
        gated_mlp=False,
        float32_router=True,
        routing_bias=True,
        norms=1,
        single_part_layers=True,
    ),
    "bamba": Family(
        _MAMBA | _HALF_ROPE | _length(262144), derive=family_configs.bamba, state_kind="mamba2"
    ),
    "jamba": Family(
        _MAMBA | _length(262144), derive=family_configs.jamba, positions="none", state_kind="mamba1"
    ),
    "mamba": _MAMBA1,
    "falcon_mamba": _MAMBA1,
    "mamba2": _like(
        _MAMBA1,
        {"tie_word_embeddings": False, "head_dim": 64, "mamba_d_state": 128},
        state_kind="mamba2",
    ),
    "lfm2": _like(_LFM2, {"block_auto_adjust_ff_dim": True}),
    "lfm2_moe": _like(_LFM2, {"use_expert_bias": True}, routing_bias="use_expert_bias"),
}
