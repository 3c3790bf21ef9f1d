"""The constants that `calibrate` fits. docs/constants.md says what each one stands for."""

from profiler.core.calibration import ConstantSpec
from profiler.core.units import MIB

_SETUP = ("version", "budget_rule", "gpu", "compute_capability")
_DRIVER = (*_SETUP, "total_mib", "captures_twice")
_LAYOUT = (*_SETUP, "layout")
_ANY_RUN = "any start with the default KV size and a stated compile_cache"


def _sampler_constant(needs: str, first_guess: float) -> ConstantSpec:
    return ConstantSpec("activation_bytes", (), f"two values of max_num_seqs {needs}", first_guess)


def _graph_constants(prefix: str, figure: str) -> dict[str, ConstantSpec]:
    needs = "six lists of capture sizes that differ in length and in their largest size"
    return {
        f"{prefix}_bytes_per_layer": ConstantSpec(figure, _DRIVER, needs, 200_000),
        f"{prefix}_fixed_bytes": ConstantSpec(figure, _DRIVER, needs, 100 * MIB),
        f"{prefix}_pool_factor": ConstantSpec(figure, _DRIVER, needs, 1),
    }


CONSTANTS = {
    "library_workspace_bytes": ConstantSpec("activation_bytes", _SETUP, _ANY_RUN),
    "sort_bytes_per_logit": _sampler_constant("of 128 or more, on vLLM before 0.17", 32),
    "small_sort_bytes_per_logit": _sampler_constant("from 32 to 127, on vLLM before 0.17", 48),
    "triton_bytes_per_logit": _sampler_constant("of 256 or more, on vLLM 0.17 to 0.20", 12),
    "flashinfer_bytes_per_logit": _sampler_constant(
        "of 256 or more, with FlashInfer's sampler", 12
    ),
    "forward_factor": ConstantSpec(
        "activation_bytes", (), "two values of max_num_batched_tokens, with max_num_seqs 8", 1
    ),
    "compile_embedding_factor": ConstantSpec(
        "activation_bytes",
        (),
        "compile_cache cold with max_num_seqs 8, on vLLM 0.13 or later",
        1,
        needs_cold_cache=True,
    ),
    "autotune_bytes": ConstantSpec(
        "activation_bytes",
        ("gpu", "compute_capability"),
        "compile_cache cold and warm with max_num_seqs 8, on vLLM before 0.13",
        64 * MIB,
        needs_cold_cache=True,
    ),
    "non_torch_bytes": ConstantSpec("non_torch_bytes", _SETUP, f"{_ANY_RUN}, on one GPU"),
    "communication_bytes": ConstantSpec(
        "non_torch_bytes", _LAYOUT, "starts on one GPU and in this layout", may_be_negative=True
    ),
    "warmup_bytes": ConstantSpec(
        "warmup_bytes", _SETUP, f"{_ANY_RUN}, on vLLM 0.34 or later", may_be_negative=True
    ),
    "context_bytes": ConstantSpec("context_bytes", _SETUP, "any start on a GPU that is not shared"),
    "communication_context_bytes": ConstantSpec(
        "context_bytes", _LAYOUT, "starts on one GPU and in this layout"
    ),
    **_graph_constants("graph", "cuda_graph_bytes"),
    **_graph_constants("graph_estimate", "cuda_graph_estimate_bytes"),
    "triton_attention_bytes": ConstantSpec(
        "cuda_graph_estimate_bytes", (), "a start with Triton's attention, on vLLM 0.29 to 0.33"
    ),
}
"""Within a figure, an earlier constant is preferred where the data cannot tell two apart."""
