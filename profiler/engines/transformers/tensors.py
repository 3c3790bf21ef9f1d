"""The bytes of the tensors that Transformers holds: weights, KV cache and activations.

The activation is how far the allocator's peak rises above the weights and the final cache. It
counts the tensors that are alive together in the last layer, from reading the models' code.
"""

from typing import NamedTuple

from profiler.architecture import Architecture
from profiler.architecture.model import Attention, DenseMlp
from profiler.architecture.tensors import ATTENTION, MLP, Tensor
from profiler.core.errors import InputError
from profiler.core.units import MIB
from profiler.engines.transformers.job import Job
from profiler.hardware import Gpu

# The architecture lists Q, K and V as one matrix, and so the gate and the up projection.
# Transformers keeps them apart, except in these families.
_FUSED_QKV = frozenset({"bloom", "gpt2", "gpt_neox", "mpt", "phi3"})
_FUSED_GATE = frozenset({"glm", "glm4", "phi3"})
_WEIGHTS_PER_SCALE = 64
_SCALES_PER_SECOND_SCALE = 256
_TABLE_BYTES = 4 * (16 + 256 + 1)
"""Each 4-bit matrix has a code table for its weights, one for its scales, and their offset."""
_UNFUSED_ATTENTION = frozenset({"bloom", "falcon", "gemma2", "mpt"})
"""These may write out every attention score, which is not modelled."""
_ERROR_FACTOR = 2
"""Families differ in how many copies they keep alive."""
_HIDDEN_COPIES = 5
"""The embeddings, the layer's input, the residual, its norm, and one result."""
_CUBLAS_WORKSPACE_BYTES = 8 * MIB, 64 * MIB
_FIRST_WITH_FLASH_ATTENTION = 8.0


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


class Activation(NamedTuple):
    size: int
    low: int
    high: int
    may_write_scores: bool


def activation_of(
    model: Architecture, layers: list[Attention], job: Job, element_bytes: int, gpu: Gpu | None
) -> Activation | None:
    """None for a mixture of experts, and where attention is not fused."""
    mlps = [layer.mlp for layer in model.layers if isinstance(layer.mlp, DenseMlp)]
    if len(mlps) < len(layers) or model.model_type in _UNFUSED_ATTENTION:
        return None
    last, tokens = layers[-1], job.batch * job.prompt
    # The gate, the up projection and their product; or the steps of GELU.
    mlp = max(each.width * (3 if each.gated else 4) for each in mlps) * element_bytes
    rows, columns = _largest_matrix(model)
    if job.quantization == "int8":
        mlp += 2 * 4 * rows  # the product is in int32, and is scaled in float32
    attention = (4 * last.heads * last.head_size + token_elements(last)) * element_bytes
    if any((each.window or each.chunk or job.length) <= job.prompt for each in layers):
        attention += job.prompt * (element_bytes + 1)  # a window needs a mask
    per_token = _HIDDEN_COPIES * model.hidden_size * element_bytes + max(mlp, attention)
    unpacked = rows * columns * element_bytes if job.quantization in ("nf4", "fp4") else 0
    logits = job.batch * model.vocab_size * (element_bytes + 8)
    longer_copy = job.batch * max(_copied_elements(each, job) for each in layers) * element_bytes
    prefill, decode = tokens * per_token + unpacked, logits + max(longer_copy, unpacked)
    # Until the first decode step, a windowed layer holds the whole prompt.
    prompt_elements = job.prompt * sum(map(token_elements, layers))
    surplus = job.batch * (prompt_elements - cache_elements(layers, job.length)) * element_bytes

    def peak(factor: float, scores: int = 0) -> int:
        return round(max(surplus + factor * prefill + scores, factor * decode))

    if gpu is None:
        return Activation(peak(1), peak(1 / _ERROR_FACTOR), peak(_ERROR_FACTOR), False)
    # Of PyTorch's fused kernels, only those for 16 bits on Ampere or later take grouped heads.
    has_flash = element_bytes == 2 and (gpu.compute_capability or 0) >= _FIRST_WITH_FLASH_ATTENTION
    is_open = last.kv_heads < last.heads and not has_flash
    scores = 3 * 4 * tokens * last.heads * job.prompt if is_open else 0
    least, most = _CUBLAS_WORKSPACE_BYTES
    return Activation(
        peak(1) + least, peak(1 / _ERROR_FACTOR), peak(_ERROR_FACTOR, scores) + most, is_open
    )


def _copied_elements(layer: Attention, job: Job) -> int:
    """A decode step copies the keys and then the values; in a windowed layer, both at once."""
    return cache_elements([layer], job.length) // (1 if layer.window or layer.chunk else 2)


def _largest_matrix(model: Architecture) -> tuple[int, int]:
    matrices = (each for layer in model.distinct_layers for each in layer.tensors if each.modules)
    shapes = ((max(matrix_rows(each, model)), each.columns.on_rank(1)) for each in matrices)
    return max(shapes, key=lambda shape: (shape[0] * shape[1], shape))
