"""The buffers that vLLM reserves for LoRA adapters, whether or not any is loaded."""

from collections.abc import Iterable

from profiler.architecture.model import Architecture, Layer
from profiler.architecture.tensors import ONE, ROUTER, Tensor
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.releases import traits_of
from profiler.engines.vllm.weights.allocator import Term
from profiler.engines.vllm.weights.experts import on_rank
from profiler.engines.vllm.weights.rules import Loading

_FUSED = {
    "q_proj": ("qkv_proj", "q_proj", "k_proj", "v_proj"),
    "up_proj": ("gate_up_proj", "gate_proj", "up_proj"),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkvz", "in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
}
"""A fused matrix's own name, and its parts. Each part has an A matrix."""
_STACKED_EXPERTS = ("gpt_oss", "qwen3_vl_moe", "qwen3_5_moe")
"""In these model types the gate and up projections of an expert share one A matrix."""
_ADAPTABLE_EMBEDDINGS = ("llama", "mistral", "mixtral", "qwen3", "granite", "exaone", "lfm2")
"""Prefixes of the model types whose embedding and output head take adapters."""
_EMBEDDING_MODULES = {"embed_tokens", "lm_head"}


def lora_term(
    model: Architecture, layers: Iterable[Layer], loading: Loading, features: Features, heads: int
) -> Term:
    """`heads` is how many of the embedding and the output head the stage has."""
    rank = features.max_lora_rank
    elements = sum(
        _elements(*on_rank(tensor, layer, model, loading, features), model, features)
        for layer in layers
        for tensor in layer.tensors
    )
    if _adapts_embeddings(model, loading, features):
        elements += heads * rank * (model.vocab_size + model.hidden_size)
    slots, size = features.max_loras, loading.element_bytes
    formula = f"{slots} slots × {elements:,} elements at rank {rank} × {size} B"
    return Term("LoRA buffers", formula, slots * elements * size)


def _adapts_embeddings(model: Architecture, loading: Loading, features: Features) -> bool:
    if not model.text_model_type.startswith(_ADAPTABLE_EMBEDDINGS):
        return False
    if features.lora_target_modules:
        return bool(_EMBEDDING_MODULES & {*features.lora_target_modules})
    return features.enable_lora_embedding_modules or traits_of(loading.version).adapts_embeddings


def _elements(tensor: Tensor, loading: Loading, model: Architecture, features: Features) -> int:
    """Of one slot's A and B matrices for this tensor."""
    if not (tensor.modules or (tensor.part == ROUTER and tensor.columns != ONE)):
        return 0
    name = tensor.modules[0].rpartition(".")[2] if tensor.modules else "gate"
    names = _FUSED.get(name, (name, name))
    targets = {*features.lora_target_modules}
    if targets and not targets & {*names, *["experts"] * bool(tensor.experts)}:
        return 0
    parts, rank = len(names) - 1, features.max_lora_rank
    if tensor.experts:
        if not traits_of(loading.version).adapts_experts:
            return 0
        rank = features.max_expert_lora_rank or rank
        parts = 1 if model.model_type in _STACKED_EXPERTS else parts
    inputs, outputs = parts * tensor.columns.on_rank(loading.tp), tensor.rows.on_rank(loading.tp)
    if features.fully_sharded_loras and tensor.columns.split:
        outputs //= loading.tp
    elif features.fully_sharded_loras and tensor.rows.split:
        inputs //= loading.tp
    return (tensor.experts or 1) * rank * (inputs + outputs)
