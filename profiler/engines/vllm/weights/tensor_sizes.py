"""The bytes that one rank keeps for one tensor, in the layout of the kernel that vLLM picks."""

from typing import NamedTuple

from profiler.architecture import quantization as schemes
from profiler.architecture.model import Architecture
from profiler.architecture.tensors import EMBEDDING, OUTPUT_HEAD, Scheme, Tensor, round_up
from profiler.engines.vllm.weights.rules import Loading, Rules

VOCABULARY_PADDING = 64
_NATIVE_FP8_CAPABILITY = 8.9


class OnlineSchemes(NamedTuple):
    linear: Scheme | None
    experts: Scheme | None


def _everywhere(scheme: Scheme) -> OnlineSchemes:
    return OnlineSchemes(scheme, scheme)


ONLINE_SCHEMES = {
    "fp8": _everywhere(schemes.FP8_PER_TENSOR),
    "fp8_per_tensor": _everywhere(schemes.FP8_PER_TENSOR),
    "fp8_per_channel": _everywhere(schemes.FP8_PER_CHANNEL),
    "fp8_per_block": _everywhere(schemes.FP8_PER_BLOCK),
    "mxfp8": _everywhere(schemes.MXFP8),
    "mxfp4": _everywhere(schemes.MXFP4),
    "bitsandbytes": _everywhere(schemes.NF4._replace(scale_bytes=1)),
    "experts_int8": OnlineSchemes(None, schemes.INT8),
    "int8_per_channel_weight_only": OnlineSchemes(None, schemes.INT8),
    "nvfp4_per_token": OnlineSchemes(None, schemes.NVFP4),
    "nvfp4_weight_only": OnlineSchemes(schemes.NVFP4, None),
    "mxfp4_hadamard32": OnlineSchemes(schemes.MXFP4, None),
}
"""The `--quantization` methods that quantize an ordinary checkpoint as it loads."""
_MXFP4_GROUP_SIZE = 32
_MXFP4_SCALE_TILE_ROWS = 256
_MXFP4_SCALE_TILE_GROUPS = 4
_MXFP4_WEIGHT_TILE = (64, 128)


class LoadedTensor(NamedTuple):
    """A tensor as one rank holds it."""

    part: str
    shape: tuple[int, ...]
    bits: int
    weight_bytes: int
    scale_bytes: int = 0
    """Includes zero points and group indices."""
    is_repacked: bool = False
    """Copied into the kernel's layout after loading."""
    has_separate_scales: bool = False
    """The scales are allocated later, in many small pieces, and not with the weights."""


def scheme_of(tensor: Tensor, architecture: Architecture, loading: Loading) -> Scheme | None:
    if architecture.quantization or not loading.quantization or not tensor.modules:
        return tensor.scheme
    online = ONLINE_SCHEMES.get(loading.quantization, OnlineSchemes(None, None))
    return online.experts if tensor.experts else online.linear


def loaded_tensor(
    tensor: Tensor, architecture: Architecture, loading: Loading, rules: Rules
) -> LoadedTensor:
    rows, columns = tensor.rows.on_rank(loading.tp), tensor.columns.on_rank(loading.tp)
    if tensor.part in (EMBEDDING, OUTPUT_HEAD):
        rows = round_up(tensor.rows.split, VOCABULARY_PADDING) // loading.tp
    scheme = scheme_of(tensor, architecture, loading)
    method = architecture.quantization.method if architecture.quantization else ""
    if scheme is None:
        is_mxfp4_bias = method == "mxfp4" and tensor.experts and not tensor.modules
        is_float32 = tensor.float32 or (
            is_mxfp4_bias and _mxfp4_backend(architecture, loading, rules) != "marlin"
        )
        bits = 32 if is_float32 else 8 * loading.element_bytes
        return _matrices(tensor, rows, columns, bits)
    if scheme.format == "mxfp4" and tensor.experts:
        rows, columns, scales = _padded_mxfp4_expert(
            rows,
            columns,
            _mxfp4_backend(architecture, loading, rules),
            rules,
            is_gate_and_up=tensor.rows.split > 0,
        )
        return _matrices(tensor, rows, columns, scheme.bits, scales, is_repacked=True)
    scheme = _as_loaded(scheme, method, tensor, loading, rules)
    groups = -(-columns // (scheme.group_size or columns or 1))
    if scheme.reordered:  # any input may be in any group, so each rank keeps all the scales
        groups = -(-tensor.columns.on_rank(1) // (scheme.group_size or tensor.columns.on_rank(1)))
    scales = groups * -(-rows // (scheme.block_rows or rows or 1))
    extra = scales * (scheme.scale_bytes or loading.element_bytes)
    extra += scales * scheme.bits // 8 * scheme.zero_points + 8 * columns * scheme.reordered
    if scheme.format == "nf4":
        return _matrices(tensor, rows, columns, scheme.bits, extra)._replace(
            has_separate_scales=True
        )
    return _matrices(tensor, rows, columns, scheme.bits, extra, is_repacked=scheme.weight_only)


def _matrices(
    tensor: Tensor, rows: int, columns: int, bits: int, extra: int = 0, is_repacked: bool = False
) -> LoadedTensor:
    count = tensor.experts or 1
    shape = (count, rows, columns) if tensor.experts else (rows, columns)
    size = count * rows * columns * bits // 8
    return LoadedTensor(tensor.part, shape, bits, size, count * extra, is_repacked)


def _as_loaded(
    scheme: Scheme, method: str, tensor: Tensor, loading: Loading, rules: Rules
) -> Scheme:
    if scheme.format == "nf4" and rules.unpacks_nested_scales:
        return scheme._replace(scale_bytes=4)
    if loading.on_cpu:
        return scheme
    if scheme.format == "fp8" and (
        scheme.weight_only or loading.capability < _NATIVE_FP8_CAPABILITY
    ):
        # Marlin needs a scale for every output, in the model's dtype.
        return scheme._replace(block_rows=1, scale_bytes=None, weight_only=True)
    # Marlin drops GPTQ's constant zero points. Hopper's Machete and the expert kernels keep them.
    has_marlin = loading.capability >= rules.marlin_capability and loading.quantization != "gptq"
    if method == "gptq" and has_marlin and loading.capability != 9.0 and not tensor.experts:
        return scheme._replace(zero_points=False)
    return scheme


def _mxfp4_backend(architecture: Architecture, loading: Loading, rules: Rules) -> str:
    least, beyond = rules.mxfp4_triton_capabilities
    if loading.on_cpu:
        return "cpu"
    if int(loading.capability) == 10:
        return "trtllm"
    has_triton = architecture.model_type == "gpt_oss" and least <= loading.capability < beyond
    return "triton" if has_triton else "marlin"


def _padded_mxfp4_expert(
    rows: int, columns: int, backend: str, rules: Rules, *, is_gate_and_up: bool
) -> tuple[int, int, int]:
    """The rows, columns and scale bytes of an MXFP4 expert's matrix, as the backend pads it."""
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
    groups = columns // _MXFP4_GROUP_SIZE
    if backend != "triton":
        return rows, columns, rows * groups
    # Triton's kernels work on a tiled copy, and older releases keep the original scales too.
    groups = round_up(groups, _MXFP4_SCALE_TILE_GROUPS if rules.pads_mxfp4_scale_groups else 1)
    scales = (round_up(rows, _MXFP4_SCALE_TILE_ROWS) + rows * rules.keeps_untiled_scales) * groups
    if rules.tiles_mxfp4_weights:
        rows, columns = (
            round_up(rows, _MXFP4_WEIGHT_TILE[0]),
            round_up(columns, _MXFP4_WEIGHT_TILE[1]),
        )
    return rows, columns, scales
