"""Bounds on speed, from a GPU's bandwidth and peak arithmetic. Real engines are slower."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from profiler.architecture.model import Architecture, Attention, LatentAttention, Layer, Mixer, Moe
from profiler.architecture.tensors import ONE, Tensor
from profiler.core.settings import Settings
from profiler.engines.base.planning import FIRST_WITH_FP8
from profiler.hardware import Gpu

_BITS_ON_LOADING = {"fp8": 8, "eetq": 8, "bitsandbytes-8bit": 8, "bitsandbytes": 4}


class Bounds(NamedTuple):
    """None where a rate of the GPU is unknown."""

    min_first_token_s: float | None = None
    """For one prompt of full length."""
    max_tokens_per_s: float | None = None
    """For each request, with all of them at full length."""
    max_total_tokens_per_s: float | None = None


class _Precision(NamedTuple):
    bits: int
    on_loading: str | None
    kv_bits: int
    has_narrow_arithmetic: bool


class _Work(NamedTuple):
    """Operations are counted at the 16-bit rate, so that one in FP8 is a half."""

    prefill_operations: float = 0
    step_operations: float = 0
    step_weight_bytes: float = 0
    step_kv_bytes: float = 0


def bounds_of(
    model: Architecture, gpu: Gpu, settings: Settings, dtype: str, context: int, batch: int
) -> Bounds:
    tp, pp = settings.tensor_parallel_size or 1, settings.pipeline_parallel_size or 1
    bits = 32 if dtype == "float32" else 16
    precision = _Precision(
        bits,
        settings.quantization,
        kv_bits=_kv_bits(model, settings) or bits,
        has_narrow_arithmetic=(gpu.compute_capability or FIRST_WITH_FP8) >= FIRST_WITH_FP8,
    )
    work = _work(model, precision, tp, context, batch)
    tflops = {"bfloat16": gpu.bf16_tflops, "float16": gpu.fp16_tflops}.get(dtype)
    operations_per_s = tflops and tflops * 1e12 * tp * pp
    first_token_s = work.prefill_operations / operations_per_s if operations_per_s else None
    if not gpu.bandwidth_gb_s:
        return Bounds(first_token_s)
    # A token passes the stages in turn, while each stage can work on its own share of the batch.
    bytes_per_s = gpu.bandwidth_gb_s * 1e9 * tp
    share = _work(model, precision, tp, context, -(-batch // pp))
    step_s = (share.step_weight_bytes + share.step_kv_bytes) / bytes_per_s
    if operations_per_s and first_token_s:
        step_s = max(step_s, work.step_operations / operations_per_s)
        alone = _work(model, precision, tp, context, 1)
        first_token_s = max(first_token_s, alone.step_weight_bytes / bytes_per_s)
    return Bounds(first_token_s, 1 / step_s, batch / step_s)


def least_kv_bytes(model: Architecture, settings: Settings, context: int, batch: int) -> float:
    """What a step reads, which no pool can be smaller than."""
    precision = _Precision(16, None, _kv_bits(model, settings) or 16, has_narrow_arithmetic=False)
    return _work(model, precision, 1, context, batch).step_kv_bytes


def _kv_bits(model: Architecture, settings: Settings) -> int | None:
    """None for a cache that is as wide as the model."""
    stored = model.quantization.kv_cache_dtype if model.quantization else None
    asked = None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    kind = (asked or stored or "").partition("_")[0]
    return 4 if "4" in kind else 8 if "8" in kind else 16 if "16" in kind else None


@lru_cache(maxsize=256)
def _work(model: Architecture, precision: _Precision, tp: int, context: int, batch: int) -> _Work:
    head = model.vocab_size * model.hidden_size
    parts = [(1, _Work(2 * head, 2 * head * batch, head * precision.bits / 8))]
    counts = Counter(map(id, model.layers))
    for layer in model.distinct_layers:
        matrices = (each for each in layer.tensors if each.columns != ONE)
        own = [_matrix(each, layer, precision, context, batch) for each in matrices]
        own.append(_attention(layer.mixer, precision, tp, context, batch))
        parts += ((counts[id(layer)], each) for each in own)
    return _Work(*(sum(n * part[i] for n, part in parts) for i in range(len(_Work._fields))))


def _matrix(tensor: Tensor, layer: Layer, precision: _Precision, context: int, batch: int) -> _Work:
    bits, is_narrow = precision.bits, False
    if tensor.scheme:
        bits, is_narrow = tensor.scheme.bits, not tensor.scheme.weight_only
    elif tensor.modules and precision.on_loading:
        bits, is_narrow = _BITS_ON_LOADING.get(precision.on_loading, 4), True
    used = touched = 1.0
    if tensor.experts and isinstance(layer.mlp, Moe):
        used = layer.mlp.top_k / tensor.experts
        touched = 1 - (1 - used) ** batch  # with even routing
    elements = tensor.elements()
    cost = 2 * elements * used * (bits / 16 if is_narrow and precision.has_narrow_arithmetic else 1)
    return _Work(cost * context, cost * batch, elements * touched * bits / 8)


def _attention(
    mixer: Mixer | None, precision: _Precision, tp: int, context: int, batch: int
) -> _Work:
    if isinstance(mixer, Attention):
        width = mixer.head_size + mixer.value_head_size
        cached = max(mixer.kv_heads, tp) * width
        span = min(mixer.window or mixer.chunk or context, context)
        pairs = span * context / 2 if mixer.chunk else span * (context - span / 2)
        seen = span / 2 if mixer.chunk else span
    elif isinstance(mixer, LatentAttention) and not mixer.indexer_head_size:
        width = mixer.nope_head_size + mixer.rope_head_size + mixer.value_head_size
        cached = tp * (mixer.kv_lora_rank + mixer.rope_head_size)  # every rank reads all of it
        pairs, seen = context**2 / 2, context
    else:  # state layers and sparse attention cost little, and leaving them out keeps the bound
        return _Work()
    is_narrow = precision.has_narrow_arithmetic and precision.kv_bits < 16
    cost = 2 * mixer.heads * width * (precision.kv_bits / 16 if is_narrow else 1)
    return _Work(
        cost * pairs, cost * seen * batch, 0, batch * seen * cached * precision.kv_bits / 8
    )
