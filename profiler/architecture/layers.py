"""Reads the parts of a decoder layer from a config: attention, MLP, experts and state layers."""

from collections.abc import Callable
from math import ceil

from profiler.architecture.families import Family
from profiler.architecture.keys import LARGEST_COUNT, LONGEST_CONTEXT, Keys
from profiler.architecture.model import Attention, DenseMlp, LatentAttention, Moe, StateSpace
from profiler.architecture.tensors import (
    ATTENTION,
    EXPERTS,
    MLP,
    NORMS,
    ROUTER,
    STATE,
    Dim,
    Tensor,
    Tensors,
    linear,
    norms,
    split,
    whole,
)

# The module names that checkpoints use, which quantization configs refer to.
_QKV = ("self_attn.q_proj", "self_attn.qkv_proj", "mixer.q_proj")
_ATTENTION_OUTPUT = ("self_attn.o_proj", "mixer.o_proj")
LATENT_UP_PROJECTION = ("self_attn.kv_b_proj",)
_DENSE_MLP = ("mlp", "feed_forward", "mixer")
_ROUTED_EXPERTS = (
    "mlp.experts.0",
    "block_sparse_moe.experts.0",
    "feed_forward.experts.0",
    "mixer.experts.0",
)
_SHARED_EXPERTS = (
    "mlp.shared_expert",
    "mlp.shared_experts",
    "feed_forward.shared_expert",
    "block_sparse_moe.shared_experts",
    "mixer.shared_experts",
    "shared_mlp",
)
_UP_AND_DOWN = (("up_proj", "w3"), ("down_proj", "w2"))
_STATE_INPUT = ("mamba.in_proj", "mixer.in_proj", "conv.in_proj")
_STATE_OUTPUT = ("mamba.out_proj", "mixer.out_proj", "conv.out_proj", "linear_attn.out_proj")


def read_attention(
    keys: Keys, family: Family, layer_type: str, shares_kv: bool
) -> tuple[Attention, Tensors]:
    hidden = keys.size("hidden_size")
    attention = _attention_dimensions(keys, layer_type, shares_kv)
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    queries = heads * size * (2 if keys.flag(family.output_gate) else 1)
    # An indexer has one query for each KV head, and one key that every rank computes.
    indexer = attention.indexer_head_size or 0
    rows = Dim(queries, indexer, kv_heads, size + attention.value_head_size + indexer)
    qkv = linear(ATTENTION, rows, whole(hidden), _QKV, bias=keys.flag(family.qkv_bias))
    if layer_type == "full_attention" and keys.flag("attention_k_eq_v"):
        qkv = (qkv[0]._replace(copied_rows=kv_heads * size), *qkv[1:])
    values = split(heads * attention.value_head_size)
    output = linear(
        ATTENTION, whole(hidden), values, _ATTENTION_OUTPUT, bias=keys.flag(family.output_bias)
    )
    sinks = (Tensor(ATTENTION, split(heads)),) if keys.flag(family.attention_sinks) else ()
    qk_norms = _qk_norms(attention, family.qk_norm_span) if keys.flag(family.qk_norm) else ()
    tensors = qkv + output + sinks + qk_norms + norms(indexer, 2 * bool(indexer))
    if keys.flag(family.head_gate):
        tensors += linear(ATTENTION, split(heads), whole(hidden), ("self_attn.g_proj",))
    return attention, tensors


def _attention_dimensions(keys: Keys, layer_type: str, shares_kv: bool) -> Attention:
    heads = keys.size("num_attention_heads", most=LARGEST_COUNT)
    kv_heads = keys.size("num_key_value_heads", heads, LARGEST_COUNT)
    if heads % kv_heads:
        raise keys.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if not keys.has("head_dim") and heads > keys.size("hidden_size"):
        raise keys.invalid("num_attention_heads", "at most hidden_size")
    size = keys.size("head_dim", keys.size("hidden_size") // heads)
    if layer_type == "full_attention":
        size = keys.size("global_head_dim", size)
        if keys.flag("attention_k_eq_v"):
            kv_heads = keys.size("num_global_key_value_heads", kv_heads, heads)

    def span(key: str, of_type: str) -> int | None:
        return keys.count(key, LONGEST_CONTEXT) or None if layer_type == of_type else None

    return Attention(
        heads,
        kv_heads,
        head_size=size,
        value_head_size=keys.size("v_head_dim", size),
        window=span("sliding_window", "sliding_attention"),
        chunk=span("attention_chunk_size", "chunked_attention"),
        shares_kv=shares_kv,
        indexer_head_size=keys.count("block_indexer_size") or None,
    )


def _qk_norms(attention: Attention, span: str) -> Tensors:
    size, heads, kv_heads = attention.head_size, attention.heads, attention.kv_heads
    query, key = {
        "head": (whole(size), whole(size)),
        "layer": (whole(heads * size), whole(kv_heads * size)),
        "rank": (split(heads * size), Dim(groups=kv_heads, group_size=size)),
    }[span]
    return Tensor(NORMS, query), Tensor(NORMS, key)


def read_latent_attention(keys: Keys) -> tuple[LatentAttention, Tensors]:
    hidden, rank = whole(keys.size("hidden_size")), keys.size("kv_lora_rank")
    heads = keys.size("num_attention_heads", most=LARGEST_COUNT)
    rope, nope = keys.size("qk_rope_head_dim"), keys.size("qk_nope_head_dim")
    value, query_rank = keys.size("v_head_dim"), keys.count("q_lora_rank")
    has_indexer = keys.has("index_topk") and not keys.flag("shares_indexer")
    indexer = keys.size("index_head_dim", 128) if has_indexer else None
    query_module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    query_input = whole(query_rank) if query_rank else hidden
    compressed = whole(query_rank + rank + rope)
    tensors = (
        linear(ATTENTION, compressed, hidden, ("self_attn.kv_a_proj_with_mqa",))
        + linear(ATTENTION, split(heads * (nope + rope)), query_input, (query_module,))
        + linear(ATTENTION, split(heads * (nope + value)), whole(rank), LATENT_UP_PROJECTION)
        + linear(ATTENTION, hidden, split(heads * value), _ATTENTION_OUTPUT)
        + norms(query_rank + rank)
    )
    if indexer:
        indexer_heads = keys.size("index_n_heads", 64)
        queries = whole(indexer_heads * indexer)
        tensors += linear(ATTENTION, queries, query_input, ("self_attn.indexer.wq_b",))
        tensors += linear(ATTENTION, whole(indexer + indexer_heads), hidden)
        tensors += (Tensor(NORMS, whole(indexer), float32=True),) * 2
    selected = keys.count("index_topk") or None
    return LatentAttention(heads, rank, rope, nope, value, indexer, selected), tensors


def _mlp_projections(
    keys: Keys, family: Family, hidden: int, width: int, parents: tuple[str, ...], experts: int = 0
) -> Tensors:
    part, bias = EXPERTS if experts else MLP, keys.flag(family.mlp_bias)
    up, down = (tuple(f"{name}.{end}" for name in parents for end in ends) for ends in _UP_AND_DOWN)
    rows = split(2 * width if keys.flag(family.gated_mlp) else width)
    return (
        *linear(part, rows, whole(hidden), up, bias=bias, experts=experts),
        *linear(part, whole(hidden), split(width), down, bias=bias, experts=experts),
    )


def read_dense_mlp(keys: Keys, family: Family, width_factor: int) -> tuple[DenseMlp, Tensors]:
    hidden = keys.size("hidden_size")
    if keys.raw("num_experts") == 0 and keys.has("shared_expert_intermediate_size"):
        width = keys.size("shared_expert_intermediate_size")  # an MoE with only shared experts
    else:
        width = keys.size("intermediate_size", family.mlp_ratio and family.mlp_ratio * hidden)
    width *= width_factor
    return DenseMlp(width, keys.flag(family.gated_mlp)), _mlp_projections(
        keys, family, hidden, width, _DENSE_MLP
    )


def read_moe(keys: Keys, family: Family) -> tuple[Moe, Tensors]:
    hidden, experts = keys.size("hidden_size"), keys.size("num_experts")
    has_own_width = keys.has("moe_intermediate_size")
    width = keys.size("moe_intermediate_size" if has_own_width else "intermediate_size")
    shared = keys.count("shared_expert_intermediate_size") or keys.count("n_shared_experts") * width
    tensors = _router(keys, family, hidden, experts)
    if shared:
        tensors += _mlp_projections(
            keys, family, hidden, shared, family.shared_modules or _SHARED_EXPERTS
        )
        tensors += linear(ROUTER, whole(1), whole(hidden)) * family.shared_expert_gate
    if latent := keys.count("moe_latent_size"):
        tensors += linear(MLP, whole(latent), whole(hidden), ("mixer.fc1_latent_proj",))
        tensors += linear(MLP, whole(hidden), whole(latent), ("mixer.fc2_latent_proj",))
    routed = family.routed_modules or _ROUTED_EXPERTS
    tensors += _mlp_projections(keys, family, latent or hidden, width, routed, experts)
    top_k = keys.size("num_experts_per_tok", most=experts)
    return Moe(experts, top_k, width, shared, keys.flag(family.gated_mlp)), tensors


def _router(keys: Keys, family: Family, hidden: int, experts: int) -> Tensors:
    is_float32 = keys.flag(family.float32_router)
    tensors = [Tensor(ROUTER, whole(experts), whole(hidden), float32=is_float32)]
    if family.mlp_bias is True:
        tensors.append(Tensor(ROUTER, whole(experts)))
    if keys.flag(family.routing_bias):
        tensors.append(Tensor(ROUTER, whole(experts), float32=True))
    if keys.flag("scaled_router"):
        tensors.append(Tensor(ROUTER, whole(hidden + experts)))
    return tuple(tensors)


def _state_dtype(keys: Keys) -> str | None:
    dtype = keys.text("mamba_ssm_dtype")
    if dtype not in ("", "auto", "float32", "float16", "bfloat16"):
        raise keys.invalid("mamba_ssm_dtype", "float32, float16 or bfloat16")
    return None if dtype in ("", "auto") else dtype


def _mamba1(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden = keys.size("hidden_size")
    width, state = keys.size("mamba_expand") * hidden, keys.size("mamba_d_state")
    kernel, bias = keys.size("mamba_d_conv"), keys.flag("mamba_proj_bias")
    usual_rank = ceil(hidden / 16)
    is_auto = keys.raw("mamba_dt_rank") == "auto"
    step_rank = usual_rank if is_auto else keys.size("mamba_dt_rank", usual_rank)
    channels, selection = split(width), step_rank + 2 * state
    tensors = (
        linear(STATE, channels, whole(kernel), bias=keys.flag("mamba_conv_bias"))
        + linear(STATE, split(2 * width), whole(hidden), _STATE_INPUT, bias=bias)
        + linear(STATE, whole(selection), channels)
        + linear(STATE, channels, whole(step_rank), bias=True)
        + (Tensor(STATE, channels, whole(state), float32=True), Tensor(STATE, channels))
        + linear(STATE, whole(hidden), channels, _STATE_OUTPUT, bias=bias)
        + norms(selection, keys.has("attn_layer_period"))  # Jamba normalizes the selection
    )
    return StateSpace("mamba1", width, channels, kernel, state, _state_dtype(keys)), tensors


def _mamba2(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, heads = keys.size("hidden_size"), keys.size("mamba_n_heads")
    usual_size = keys.size("mamba_expand") * hidden // heads
    is_auto = keys.raw("mamba_d_head") == "auto"
    head_size = usual_size if is_auto else keys.size("mamba_d_head", usual_size)
    width, state, kernel = heads * head_size, keys.size("mamba_d_state"), keys.size("mamba_d_conv")
    channels = Dim(width, groups=keys.size("mamba_n_groups"), group_size=2 * state)
    projected, bias = channels._replace(split=2 * width + heads), keys.flag("mamba_proj_bias")
    tensors = (
        linear(STATE, channels, whole(kernel), bias=keys.flag("mamba_conv_bias"))
        + linear(STATE, projected, whole(hidden), _STATE_INPUT, bias=bias)
        + (Tensor(STATE, split(heads), float32=True), Tensor(STATE, split(2 * heads)))
        + linear(STATE, whole(hidden), split(width), _STATE_OUTPUT, bias=bias)
        + (Tensor(STATE, split(width)),)
    )
    mixer = StateSpace("mamba2", heads, channels, kernel, head_size * state, _state_dtype(keys))
    return mixer, tensors


def _gated_delta(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, kernel = whole(keys.size("hidden_size")), keys.size("linear_conv_kernel_dim")
    heads, size = keys.size("linear_num_value_heads"), keys.size("linear_value_head_dim")
    key_heads, key_size = keys.size("linear_num_key_heads"), keys.size("linear_key_head_dim")
    channels = Dim(heads * size, groups=key_heads, group_size=2 * key_size)
    projected = channels._replace(split=2 * heads * size)
    tensors = (
        linear(STATE, channels, whole(kernel))
        + linear(STATE, projected, hidden, ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv"))
        + linear(STATE, split(2 * heads), hidden)
        + (Tensor(STATE, split(heads)), Tensor(STATE, split(heads), float32=True))
        + norms(size)
        + linear(STATE, hidden, split(heads * size), _STATE_OUTPUT)
    )
    mixer = StateSpace("gated_delta", heads, channels, kernel, size * key_size, _state_dtype(keys))
    return mixer, tensors


def _short_conv(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, kernel = keys.size("hidden_size"), keys.size("conv_L_cache", 3)
    bias = keys.flag("conv_bias")
    tensors = (
        linear(STATE, split(hidden), whole(kernel), bias=bias)
        + linear(STATE, split(3 * hidden), whole(hidden), _STATE_INPUT, bias=bias)
        + linear(STATE, whole(hidden), split(hidden), _STATE_OUTPUT, bias=bias)
    )
    return StateSpace("short_conv", hidden, split(hidden), kernel, 0), tensors


STATE_READERS: dict[str, Callable[[Keys], tuple[StateSpace, Tensors]]] = {
    "mamba1": _mamba1,
    "mamba2": _mamba2,
    "gated_delta": _gated_delta,
    "short_conv": _short_conv,
}
