"""The attention of one layer, plain or latent."""

from profiler.architecture.family import Family
from profiler.architecture.keys import LARGEST_COUNT, LONGEST_CONTEXT, Keys
from profiler.architecture.model import Attention, LatentAttention
from profiler.architecture.tensors import (
    ATTENTION,
    NORMS,
    Dim,
    Tensor,
    Tensors,
    linear,
    norms,
    split,
    whole,
)

_QKV = ("self_attn.q_proj", "self_attn.qkv_proj", "mixer.q_proj")
_OUTPUT = ("self_attn.o_proj", "mixer.o_proj")
LATENT_UP_PROJECTION = ("self_attn.kv_b_proj",)


def read_attention(
    keys: Keys, family: Family, layer_type: str, shares_kv: bool
) -> tuple[Attention, Tensors]:
    hidden = keys.size("hidden_size")
    attention = _dimensions(keys, layer_type, shares_kv)
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    queries = heads * size * (2 if keys.flag(family.output_gate) else 1)
    rows = Dim(queries, groups=kv_heads, group_size=size + attention.value_head_size)
    qkv = linear(ATTENTION, rows, whole(hidden), _QKV, bias=keys.flag(family.qkv_bias))
    if layer_type == "full_attention" and keys.flag("attention_k_eq_v"):
        qkv = (qkv[0]._replace(copied_rows=kv_heads * size), *qkv[1:])
    values = split(heads * attention.value_head_size)
    output = linear(ATTENTION, whole(hidden), values, _OUTPUT, bias=keys.flag(family.output_bias))
    sinks = (Tensor(ATTENTION, split(heads)),) if family.attention_sinks else ()
    qk_norms = _qk_norms(attention, family.qk_norm_span) if keys.flag(family.qk_norm) else ()
    return attention, qkv + output + sinks + qk_norms


def _dimensions(keys: Keys, layer_type: str, shares_kv: bool) -> Attention:
    heads = keys.size("num_attention_heads", most=LARGEST_COUNT)
    kv_heads = keys.size("num_key_value_heads", heads, LARGEST_COUNT)
    if heads % kv_heads:
        raise keys.fault("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if not keys.has("head_dim") and heads > keys.size("hidden_size"):
        raise keys.fault("num_attention_heads", "at most hidden_size")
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
    indexer = keys.size("index_head_dim", 128) if keys.has("index_topk") else None
    query_module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    query_input = whole(query_rank) if query_rank else hidden
    compressed = whole(query_rank + rank + rope)
    tensors = (
        linear(ATTENTION, compressed, hidden, ("self_attn.kv_a_proj_with_mqa",))
        + linear(ATTENTION, split(heads * (nope + rope)), query_input, (query_module,))
        + linear(ATTENTION, split(heads * (nope + value)), whole(rank), LATENT_UP_PROJECTION)
        + linear(ATTENTION, hidden, split(heads * value), _OUTPUT)
        + norms(query_rank + rank)
    )
    if indexer:
        indexer_heads = keys.size("index_n_heads", 64)
        queries = whole(indexer_heads * indexer)
        tensors += linear(ATTENTION, queries, query_input, ("self_attn.indexer.wq_b",))
        tensors += linear(ATTENTION, whole(indexer + indexer_heads), hidden)
        tensors += (Tensor(NORMS, whole(indexer), float32=True),) * 2
    return LatentAttention(heads, rank, rope, nope, value, indexer), tensors
