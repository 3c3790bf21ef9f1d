"""How the ranks divide the experts of a layer, and how the kernels pad each rank's share."""

from dataclasses import replace
from math import ceil, lcm

from profiler.architecture.model import Architecture, Layer, Moe
from profiler.architecture.tensors import MLP, ONE, Scheme, Tensor, round_up, split
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.weights.rules import Loading, rules_of
from profiler.engines.vllm.weights.tensor_sizes import scheme_of

_SEQUENCE_PARALLEL = ("deepseek", "kimi", "glm_moe_dsa", "qwen3", "llama4", "nemotron_h")
"""Prefixes of the model types that divide an MoE layer's tokens among tensor-parallel ranks."""
_NOT_ON_TRTLLM = ("gemma4", "gpt_oss", "minimax_m3", "phimoe")
"""Prefixes of the model types whose activation or routing its unquantized kernel lacks."""


def on_rank(
    tensor: Tensor, layer: Layer, model: Architecture, loading: Loading, features: Features
) -> tuple[Tensor, Loading]:
    """The tensor with the experts of the fullest rank, and how many ways each matrix is split."""
    engines, is_expert_parallel = features.data_parallel_size, features.enable_expert_parallel
    if engines == 1 and not is_expert_parallel:
        return tensor, loading
    ranks = loading.tp * engines
    if tensor.experts and is_expert_parallel:
        return tensor._replace(experts=ceil(tensor.experts / ranks)), replace(loading, tp=1)
    if tensor.experts:  # the engines of an MoE model share its experts in any case
        return tensor, replace(loading, tp=ranks)
    divides_tokens = engines > 1 and model.text_model_type.startswith(_SEQUENCE_PARALLEL)
    if not isinstance(layer.mlp, Moe):
        divides_tokens &= model.text_model_type in rules_of(loading.version).sequence_parallel_mlps
    if tensor.part == MLP and is_expert_parallel and divides_tokens:
        return tensor, replace(loading, tp=1)  # each rank needs the whole MLP for its tokens
    return tensor, loading


def padded(
    tensor: Tensor, layer: Layer, model: Architecture, loading: Loading, features: Features
) -> Tensor:
    """An expert's matrix, with the width that its kernel needs. `loading` is `on_rank`'s."""
    moe = layer.mlp
    if not (tensor.experts and isinstance(moe, Moe)) or tensor.columns == ONE or loading.on_cpu:
        return tensor
    multiple = _width_multiple(scheme_of(tensor, model, loading), moe, model, loading, features)
    width = round_up(moe.width // loading.tp, multiple) * loading.tp
    if tensor.rows.split:
        return tensor._replace(rows=split(tensor.rows.split // moe.width * width))
    return tensor._replace(columns=split(width))


def _width_multiple(
    scheme: Scheme | None, moe: Moe, model: Architecture, loading: Loading, features: Features
) -> int:
    rules, backend = rules_of(loading.version), (features.moe_backend or "auto").lower()
    may_be_flashinfer = backend == "auto" or backend.startswith("flashinfer")
    may_be_flashinfer &= not features.enable_lora
    if scheme is None:
        is_trtllm = may_be_flashinfer and backend in ("auto", "flashinfer_trtllm")
        is_trtllm &= int(loading.capability) == 10 and loading.dtype == "bfloat16"
        is_trtllm &= not model.text_model_type.startswith(_NOT_ON_TRTLLM)
        return 128 if is_trtllm and rules.pads_unquantized_experts else 1
    if scheme.format == "nvfp4" and may_be_flashinfer and loading.capability >= 10:
        return rules.gated_nvfp4_expert_alignment if moe.gated else 128
    is_mxfp8 = scheme.format == "fp8" and scheme.scale_bytes == 1
    if is_mxfp8 and may_be_flashinfer and int(loading.capability) == 10:
        return 128
    is_per_tensor = scheme.format == "fp8" and scheme.block_rows is None
    if is_per_tensor and may_be_flashinfer and loading.capability >= 9:
        return 16 if moe.gated else 128
    if scheme.format == "fp8" and not model.quantization and rules.pads_online_expert_blocks:
        return scheme.block_rows or 1
    is_marlin = scheme.format == "nvfp4" or (scheme.format == "int" and scheme.weight_only)
    is_marlin &= moe.width // loading.tp % (scheme.group_size or 1) == 0
    return lcm(64, scheme.group_size or 1) if is_marlin and rules.pads_marlin_experts else 1
