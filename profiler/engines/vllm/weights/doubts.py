"""How far the loaded weights may be from our figure, and why."""

from profiler.architecture.model import Architecture
from profiler.engines.vllm.weights.contents import takes_mistral_format
from profiler.engines.vllm.weights.loading import Loading
from profiler.engines.vllm.weights.rules import Rules
from profiler.engines.vllm.weights.storage import ON_LINE_SCHEMES

# These are bounds by judgement, for what the config cannot tell; none is fitted.
_UNKNOWN_ARCHITECTURE = 0.15
_UNKNOWN_METHOD = 0.75
_KERNEL_LAYOUT = 0.01
_UNCHECKED_KERNEL_LAYOUT = 0.03
_LAYOUTS_SEEN_IN_LOGS = ("fp8", "awq", "gptq", "compressed-tensors", "mxfp4")


def doubts_about(
    architecture: Architecture, loading: Loading, rules: Rules
) -> tuple[float, tuple[str, ...]]:
    """The relative uncertainty, and the warnings beyond the architecture's own."""
    doubts = _about_quantization(architecture, loading, rules)
    if not architecture.is_exact:
        doubts.append((_UNKNOWN_ARCHITECTURE, ""))
    if loading.tp > 1 and takes_mistral_format(architecture, rules):
        warning = (
            "The vision tower is counted in full on every rank, as vLLM loads it from Mistral's "
            "own format. A checkpoint without params.json splits it, and needs less."
        )
        doubts.append((_KERNEL_LAYOUT, warning))
    return sum(size for size, _ in doubts), tuple(text for _, text in doubts if text)


def _about_quantization(
    architecture: Architecture, loading: Loading, rules: Rules
) -> list[tuple[float, str]]:
    checkpoint = architecture.quantization
    method = checkpoint.method if checkpoint else loading.quantization
    if method is None:
        return []
    if checkpoint is None and method not in ON_LINE_SCHEMES:
        warning = f"--quantization {method} is not modelled; the weights are counted unquantized."
        return [(_UNKNOWN_METHOD, warning)]
    is_checked = method in _LAYOUTS_SEEN_IN_LOGS and not loading.on_cpu
    doubts = [(_KERNEL_LAYOUT if is_checked else _UNCHECKED_KERNEL_LAYOUT, "")]
    if method == "bitsandbytes" and not rules.has_bitsandbytes:
        warning = (
            f"vLLM {loading.version} has no bitsandbytes of its own. "
            "The weights are counted as earlier releases load them."
        )
        doubts.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    if method == "mxfp4" and loading.compute_capability is None and not loading.on_cpu:
        warning = "MXFP4 experts are padded by GPU generation. Name the GPU; Hopper is assumed."
        doubts.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    return doubts
