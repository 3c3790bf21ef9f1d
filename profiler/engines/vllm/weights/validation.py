"""The combinations of model, parallelism and precision that vLLM refuses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import gcd

from profiler.architecture.model import Architecture, Attention, Layer, Moe, StateSpace
from profiler.architecture.tensors import Scheme, Tensor, round_up
from profiler.engines.vllm.features import NO_FEATURES, Features
from profiler.engines.vllm.weights.experts import on_rank, padded
from profiler.engines.vllm.weights.rules import Loading, Rules, rules_of
from profiler.engines.vllm.weights.stages import tower_tensors
from profiler.engines.vllm.weights.tensor_sizes import VOCABULARY_PADDING, scheme_of

_BFLOAT16_CAPABILITY = 8.0
_SMALLEST_BLOCK = 32
_USUAL_TP_SIZES = range(1, 17)
_FLAGS_BY_METHOD = {
    "awq": {"awq_marlin", "auto_awq", "moe_wna16", "marlin", "humming"},
    "gptq": {"gptq_marlin", "auto_gptq", "moe_wna16", "marlin", "humming"},
    "auto-round": {"inc", "gptq", "gptq_marlin", "awq", "awq_marlin"},
    "mxfp4": {"gpt_oss_mxfp4"},
    "mxfp8": {"modelopt_mxfp8"},
}
"""The other `--quantization` values that go with a checkpoint's method."""
_NEEDS_CHECKPOINT = {"compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin"}
_MINIMUM_CAPABILITY = {"awq": 7.5, "mxfp4": 8.0, "bitsandbytes": 7.0}


@lru_cache(maxsize=1024)
def layout_problem(
    architecture: Architecture, loading: Loading, features: Features = NO_FEATURES
) -> str | None:
    """Why vLLM would not start, with the next step; None if it would."""
    rules = rules_of(loading.version)
    if architecture.model_type in rules.removed:
        return f"vLLM {loading.version} no longer runs {architecture.name}. Use an older release."
    if loading.pp > len(architecture.layers):
        return (
            f"{loading.pp} pipeline stages are more than the model's {len(architecture.layers)} "
            "layers. Lower pipeline_parallel_size."
        )
    if problem := next(_precision_problems(architecture, loading, rules), None):
        return problem
    if problem := next(_parallelism_problems(architecture, loading.tp, features), None):
        return problem
    if problem := _split_problem(architecture, loading, features):
        sizes = (replace(loading, tp=tp) for tp in _USUAL_TP_SIZES)
        valid = [str(size.tp) for size in sizes if not _split_problem(architecture, size, features)]
        is_moe = any(isinstance(layer.mlp, Moe) for layer in architecture.distinct_layers)
        experts = features.model_copy(update={"enable_expert_parallel": True})
        is_mended = is_moe and not _split_problem(architecture, loading, experts)
        other = "enable_expert_parallel" if is_mended else "pipeline_parallel_size"
        advice = f"Choose from {', '.join(valid)}, or use {other}" if valid else f"Use {other}"
        return f"tensor_parallel_size {loading.tp} {problem}. {advice}."
    return None


def _precision_problems(
    architecture: Architecture, loading: Loading, rules: Rules
) -> Iterator[str]:
    capability = None if loading.on_cpu else loading.compute_capability
    checkpoint, flag = architecture.quantization, loading.quantization
    method = checkpoint.method if checkpoint else flag
    if loading.dtype == "float16" and architecture.model_type in rules.no_float16:
        yield f"vLLM refuses float16 for {architecture.model_type}. Use bfloat16 or float32."
    if loading.dtype == "bfloat16" and capability and capability < _BFLOAT16_CAPABILITY:
        yield f"bfloat16 needs compute capability 8.0, and this GPU has {capability}. Use float16."
    if checkpoint and flag and not _accepts(checkpoint.method, flag):
        yield f"The checkpoint is quantized with {method}, not {flag}. Leave quantization unset."
    if not checkpoint and flag in _NEEDS_CHECKPOINT:
        yield f"{flag} needs a checkpoint that was quantized with it. Give one, or use fp8."
    if method in ("awq", "gptq", "mxfp4") and loading.dtype == "float32":
        yield f"{method} does not run in float32. Leave dtype unset."
    minimum = (
        rules.marlin_capability if method == "fp8" else _MINIMUM_CAPABILITY.get(method or "", 0)
    )
    if capability and capability < minimum:
        yield (
            f"{method} needs compute capability {minimum}, and this GPU has {capability}. "
            "Use another checkpoint or GPU."
        )


def _accepts(method: str, flag: str) -> bool:
    """vLLM replaces whatever was asked for with a ModelOpt checkpoint's own method."""
    return method.startswith("modelopt") or flag in (method, *_FLAGS_BY_METHOD.get(method, ()))


def _parallelism_problems(architecture: Architecture, tp: int, features: Features) -> Iterator[str]:
    layers, ranks = architecture.distinct_layers, features.decode_context_parallel_size
    if features.enable_expert_parallel and not any(isinstance(each.mlp, Moe) for each in layers):
        yield "The model has no experts. Leave out enable_expert_parallel."
    has_state = any(isinstance(each.mixer, StateSpace) for each in layers)
    has_attention = any(each.mixer and not isinstance(each.mixer, StateSpace) for each in layers)
    if features.disable_hybrid_kv_cache_manager and has_state and has_attention:
        yield "State layers need the hybrid KV cache manager. Do not disable it."
    if tp % ranks:
        yield f"decode_context_parallel_size {ranks} must divide tensor_parallel_size {tp}."
    for mixer in (each.mixer for each in layers if ranks > 1):
        if isinstance(mixer, Attention) and (mixer.window or mixer.chunk):
            yield "Decode context parallelism does not support sliding windows. Leave it out."
        elif isinstance(mixer, Attention) and ranks * mixer.kv_heads > tp:
            yield (
                f"decode_context_parallel_size {ranks} divides a KV head among ranks, so with "
                f"{mixer.kv_heads} KV heads it needs tensor_parallel_size {ranks * mixer.kv_heads}."
            )


def _split_problem(architecture: Architecture, loading: Loading, features: Features) -> str | None:
    if loading.tp * features.data_parallel_size == 1:
        return None
    return next(_split_problems(architecture, loading, features), None)


def _split_problems(
    architecture: Architecture, loading: Loading, features: Features
) -> Iterator[str]:
    tp, vision, rules = loading.tp, architecture.vision, rules_of(loading.version)
    is_bitsandbytes = (
        architecture.quantization and architecture.quantization.method == "bitsandbytes"
    )
    if is_bitsandbytes and rules.has_bitsandbytes and tp > 1:
        yield "cannot split a checkpoint that bitsandbytes has already quantized"
    for layer in architecture.distinct_layers:
        yield from _layer_problems(layer, tp, features)
    if (vocabulary := round_up(architecture.vocab_size, VOCABULARY_PADDING)) % tp:
        yield f"does not divide the padded vocabulary of {vocabulary:,}"
    is_tower_split = any(
        tensor.rows.split for tensor in tower_tensors(architecture, rules, features)[0]
    )
    if vision and is_tower_split and vision.heads % tp:
        yield f"does not divide the vision tower's {vision.heads} heads"
    for layer in architecture.distinct_layers:
        for tensor in layer.tensors:
            if scheme := scheme_of(tensor, architecture, loading):
                _, split = on_rank(tensor, layer, architecture, loading, features)
                if tensor.experts and _refines_blocks(architecture, rules) and scheme.group_size:
                    scheme = scheme._replace(group_size=gcd(scheme.group_size, _SMALLEST_BLOCK))
                loaded = padded(tensor, layer, architecture, split, features)
                yield from _scale_problems(loaded, scheme, split.tp)


def _refines_blocks(architecture: Architecture, rules: Rules) -> bool:
    checkpoint = architecture.quantization
    return rules.refines_expert_blocks and checkpoint is not None and checkpoint.method == "fp8"


def _layer_problems(layer: Layer, tp: int, features: Features) -> Iterator[str]:
    mixer, mlp = layer.mixer, layer.mlp
    if mixer and mixer.heads % tp:
        kind = "state" if isinstance(mixer, StateSpace) else "attention"
        yield f"does not divide the {mixer.heads} {kind} heads"
    if isinstance(mixer, Attention) and mixer.kv_heads % tp and tp % mixer.kv_heads:
        yield f"is neither a divisor nor a multiple of the {mixer.kv_heads} KV heads"
    if isinstance(mixer, StateSpace) and (groups := mixer.conv_channels.groups) > 1 and groups % tp:
        yield f"does not divide the {groups} groups of the state layers"
    engines = features.data_parallel_size if isinstance(mlp, Moe) else 1
    is_split = not (isinstance(mlp, Moe) and features.enable_expert_parallel)
    if mlp and is_split and mlp.width % (tp * engines):
        together = f"with {engines} data-parallel engines " * (engines > 1)
        yield f"{together}does not divide the MLP width of {mlp.width:,}"
    if isinstance(mlp, Moe) and mlp.shared_width % tp:
        yield f"does not divide the shared experts' width of {mlp.shared_width:,}"


def _scale_problems(tensor: Tensor, scheme: Scheme, tp: int) -> Iterator[str]:
    """A rank's share of a matrix has to hold whole groups and blocks."""
    if scheme.format in ("nf4", "mxfp4") or (scheme.format == "int" and tensor.experts):
        return  # these are padded, or their kernels fall back on smaller groups
    inputs = tensor.columns.split // tp
    if scheme.group_size and inputs % scheme.group_size:
        yield (
            f"leaves each rank {inputs:,} inputs of a quantized matrix, "
            f"which cannot be divided into its groups of {scheme.group_size}"
        )
