"""The bytes of the tensors that Transformers keeps: weights and the KV cache. It is arithmetic."""

from profiler.architecture import Architecture
from profiler.architecture.model import Attention
from profiler.architecture.tensors import ATTENTION, MLP, Tensor
from profiler.core.errors import InputError

# The architecture lists Q, K and V as one matrix, and so the gate and the up projection.
# Transformers keeps them apart, except in these families.
_FUSED_QKV = frozenset({"bloom", "gpt2", "gpt_neox", "mpt", "phi3"})
_FUSED_GATE = frozenset({"glm", "glm4", "phi3"})
_WEIGHTS_PER_SCALE = 64
_SCALES_PER_SECOND_SCALE = 256
_TABLE_BYTES = 4 * (16 + 256 + 1)
"""Each 4-bit matrix has a code table for its weights, one for its scales, and their offset."""


def attention_layers(model: Architecture) -> list[Attention]:
    """Raises InputError if any layer keeps something else than plain keys and values."""
    mixers = [layer.mixer for layer in model.layers]
    plain = [each for each in mixers if isinstance(each, Attention) and not each.shares_kv]
    if len(plain) < len(mixers):
        raise not_modelled(f"The latent, recurrent or shared cache of {model.name}")
    return plain


def not_modelled(what: str) -> InputError:
    return InputError(f"{what} is not modelled for Transformers. Measure it with `kvscope run`.")


def token_elements(layer: Attention) -> int:
    return layer.kv_heads * (layer.head_size + layer.value_head_size)


def cache_elements(layers: list[Attention], length: int) -> int:
    """Of one sequence that has been decoded up to `length`."""
    return sum(
        token_elements(each) * min(length, each.window or each.chunk or length) for each in layers
    )


def parameter_bytes(model: Architecture, element_bytes: int, quantization: str | None) -> int:
    total = 0
    in_layers = (tensor for layer in model.layers for tensor in layer.tensors)
    for tensor in (*model.input_tensors, *in_layers, *model.output_tensors):
        if quantization and tensor.modules:
            columns = tensor.columns.on_rank(1)
            matrices = matrix_rows(tensor, model)
            total += sum(_quantized(rows, columns, quantization) for rows in matrices)
        else:
            total += tensor.elements() * element_bytes
    return total


def matrix_rows(tensor: Tensor, model: Architecture) -> list[int]:
    rows = tensor.rows
    if tensor.part == ATTENTION and rows.groups and model.model_type not in _FUSED_QKV:
        return [rows.split, *[rows.groups * rows.group_size // 2] * 2]
    is_gated = any(layer.mlp and layer.mlp.gated for layer in model.distinct_layers)
    if tensor.part == MLP and rows.split and is_gated and model.model_type not in _FUSED_GATE:
        return [rows.split // 2] * 2
    return [rows.on_rank(1)]


def _quantized(rows: int, columns: int, quantization: str) -> int:
    weights = rows * columns
    if quantization == "int8":
        return weights + 4 * rows
    scales = -(-weights // _WEIGHTS_PER_SCALE)  # a byte each: they are quantized in turn
    return -(-weights // 2) + scales + 4 * -(-scales // _SCALES_PER_SECOND_SCALE) + _TABLE_BYTES


def rope_bytes(model: Architecture) -> int:
    """Two copies of the frequencies, in float32. There is no table of positions."""
    return sum(4 * rope.width for rope in {layer.rope for layer in model.distinct_layers} if rope)
