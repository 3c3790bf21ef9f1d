"""How data and expert parallelism divide the experts of a layer."""

from dataclasses import replace
from math import ceil

from profiler.architecture.model import Architecture, Layer, Moe
from profiler.architecture.tensors import MLP, Tensor
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.weights.rules import Loading

_SEQUENCE_PARALLEL = ("deepseek", "kimi", "glm_moe_dsa", "qwen3", "llama4", "nemotron_h")
"""Prefixes of the model types that divide an MoE layer's tokens among tensor-parallel ranks."""


def on_rank(
    tensor: Tensor, layer: Layer, model: Architecture, loading: Loading, features: Features
) -> tuple[Tensor, Loading]:
    """The tensor with the experts of the fullest rank, and how many ways each matrix is split."""
    engines, is_expert_parallel = features.data_parallel_size, features.enable_expert_parallel
    if not isinstance(layer.mlp, Moe) or (engines == 1 and not is_expert_parallel):
        return tensor, loading
    ranks = loading.tp * engines
    if tensor.experts and is_expert_parallel:
        return tensor._replace(experts=ceil(tensor.experts / ranks)), replace(loading, tp=1)
    if tensor.experts:  # the engines of an MoE model share its experts in any case
        return tensor, replace(loading, tp=ranks)
    divides_tokens = engines > 1 and model.text_model_type.startswith(_SEQUENCE_PARALLEL)
    if tensor.part == MLP and is_expert_parallel and divides_tokens:
        return tensor, replace(loading, tp=1)  # each rank needs the whole shared expert
    return tensor, loading
