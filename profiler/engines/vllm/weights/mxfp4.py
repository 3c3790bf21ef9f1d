"""MXFP4 experts, which each of vLLM's backends pads in its own way."""

from profiler.architecture.tensors import round_up
from profiler.engines.vllm.weights.loading import Loading
from profiler.engines.vllm.weights.rules import Rules

_GROUP_SIZE = 32
_SCALE_TILE_ROWS = 256
_WEIGHT_TILE = (64, 128)


def _backend(loading: Loading, rules: Rules) -> str:
    least, beyond = rules.mxfp4_triton_capabilities
    if loading.on_cpu:
        return "cpu"
    if int(loading.capability) == 10:
        return "trtllm"
    return "triton" if least <= loading.capability < beyond else "marlin"


def has_float32_biases(loading: Loading, rules: Rules) -> bool:
    return _backend(loading, rules) != "marlin"


def padded_expert(
    rows: int, columns: int, loading: Loading, rules: Rules, *, is_gate_and_up: bool
) -> tuple[int, int, int]:
    """The rows, columns and scale bytes of one expert's matrix."""
    backend = _backend(loading, rules)
    hidden_step, width_step = {
        "cpu": (32, 32),
        "trtllm": (256, rules.trtllm_expert_alignment),
        "triton": (1, 64),
        "marlin": (256, 128),
    }[backend]
    if is_gate_and_up:
        rows, columns = 2 * round_up(rows // 2, width_step), round_up(columns, hidden_step)
    else:
        rows, columns = round_up(rows, hidden_step), round_up(columns, width_step)
    groups = columns // _GROUP_SIZE
    if backend != "triton":
        return rows, columns, rows * groups
    # Triton's kernels work on a tiled copy, and for long vLLM held on to the original scales.
    scales = (round_up(rows, _SCALE_TILE_ROWS) + rows * rules.keeps_untiled_scales) * groups
    if rules.tiles_mxfp4_weights:
        rows, columns = round_up(rows, _WEIGHT_TILE[0]), round_up(columns, _WEIGHT_TILE[1])
    return rows, columns, scales
