"""Predicts a start of TGI. No figure is fitted, since TGI logs none but the pool's size."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, prod
from typing import TYPE_CHECKING, Any

from profiler.architecture import Architecture
from profiler.core.calibration import Calibration, Setup
from profiler.core.errors import InputError
from profiler.core.figures import Figures, Outcome, RankFigures
from profiler.core.prediction import Prediction, Risk, RiskKind, verdict
from profiler.core.request import Request
from profiler.core.units import GIB, format_bytes
from profiler.engines.base.model import (
    Accounting,
    BlockUse,
    Estimate,
    Explanation,
    MemoryModel,
    Need,
)
from profiler.engines.tgi.defaults import cached_heads, refusal, resolve
from profiler.engines.tgi.flags import with_every_setting
from profiler.engines.tgi.uncertainty import omissions_of, refuse_what_is_not_modelled
from profiler.engines.tgi.warmup import ELEMENT_BYTES, ONLINE_SCHEMES, Shard, weights_bytes
from profiler.hardware import Gpu

if TYPE_CHECKING:
    from profiler.core.record import Record

_NCCL_BYTES = GIB // 2
_LOADING_GAP_SHARE = 0.02
"""TGI joins projections on the GPU. Replayed on torch's allocator, that wastes this much."""
_RELATIVE_MARGINS = {
    "weights_bytes": 0.03,
    "activation_bytes": 0.3,
    "non_torch_bytes": 0.5,
    "cuda_graph_bytes": 0.9,
}
_POOL_FIGURES = ("kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens", "max_concurrency")


class TgiModel(MemoryModel):
    def prepare(self, request: Request) -> Request:
        if request.on_cpu:
            raise InputError("TGI on a CPU is not modelled. Name a GPU, or use another engine.")
        return with_every_setting(request)

    def accounting(self, record: "Record") -> Accounting:
        return Accounting(states_only_tokens=True)

    def predict(
        self, request: Request, model: Architecture, gpu: Gpu | None, calibration: Calibration
    ) -> Estimate:
        assert gpu is not None
        refuse_what_is_not_modelled(request, model)
        start = resolve(request, model, gpu)
        online = ONLINE_SCHEMES.get(request.settings.quantization or "")
        weights = weights_bytes(model, start.shards, online)
        # The CUDA context is the same under any engine, so vLLM's measurements serve.
        setup = Setup("0.19.0", "snapshot", gpu.name, gpu.compute_capability)
        outside = calibration.value("context_bytes", setup) + _NCCL_BYTES * (start.shards > 1)
        non_torch = round(outside + _LOADING_GAP_SHARE * weights)
        shard = Shard(model, start, gpu.total_bytes, weights, non_torch).with_guessed_prefill()
        bare = Prediction(
            outcome=Outcome.INVALID_SETTINGS,
            reason=refusal(shard.start, model),
            predicted=Figures(),
            engine_version=start.version,
            gpu=gpu.name,
            gpu_total_bytes=gpu.total_bytes,
            settings=request.settings.given() | _settings(shard),
        )
        if bare.reason:
            return Estimate(bare)
        stored = model.quantization.weight_bits if model.quantization else online and online.bits
        need = _need(shard, stored or 8 * ELEMENT_BYTES)
        prediction = _predict(bare, request, shard, gpu)
        size, longest = start.block_size, prediction.longest_context or 0
        blocks = BlockUse(lambda length: ceil(length / size), lambda n: min(n * size, longest))
        return Estimate(
            prediction,
            need,
            shard.room,
            blocks,
            lambda: [Explanation("The sums", list(_steps(shard)))],
        )


def _predict(bare: Prediction, request: Request, shard: Shard, gpu: Gpu) -> Prediction:
    outcome, reason = shard.outcome()
    figures, omissions = _figures(shard), list(omissions_of(request, shard))
    margins = {name: share * figures[name] for name, share in _RELATIVE_MARGINS.items()}
    either_way = sum(margins.values()) - margins["cuda_graph_bytes"]
    unseen = sum(each.extra_bytes for each in omissions)
    worst, best = (
        shard._replace(non_torch_bytes=shard.non_torch_bytes + round(extra))
        for extra in (either_way + unseen, -either_way - gpu.total_spread_bytes)
    )
    interval: dict[str, tuple[int | float, int | float]] = {
        name: (value - round(margins.get(name, 0)), value + round(margins.get(name, 0)))
        for name, value in figures.items()
    }
    low, high = interval["activation_bytes"]
    interval["activation_bytes"] = low, high + round(unseen)
    if peak := figures.get("device_peak_bytes"):
        low_end, high_end = _pool(worst, shard.context), _pool(best, shard.context)
        interval |= {name: (low_end[name], high_end[name]) for name in _POOL_FIGURES}
        # An idle server has given back the warm-up's peak.
        idle = peak - figures["activation_bytes"] - round(either_way + unseen)
        interval["device_peak_bytes"] = max(idle, 0), min(peak + GIB, gpu.total_bytes)
    warnings = [*shard.model.warnings, *(each.message for each in omissions)]
    risks = [Risk(each.risk, each.message) for each in omissions if each.risk]
    if outcome is Outcome.OK and worst.outcome()[0] is not Outcome.OK:
        warnings.append("At the low end of the interval, it does not start.")
        risks.append(Risk(RiskKind.MAY_NOT_START, warnings[-1]))
    elif outcome is not Outcome.OK and best.outcome()[0] is Outcome.OK:
        warnings.append("At the high end of the interval, it would start.")
    rank = figures | {"kv_block_bytes": shard.block_bytes}
    known_outcome, reason = verdict(outcome, reason, risks)
    return replace(
        bare,
        outcome=known_outcome,
        reason=reason,
        predicted=Figures.of(figures),
        interval=interval,
        longest_context=_longest_context(shard),
        ranks=tuple(RankFigures.of(rank | {"rank": n}) for n in range(shard.start.shards)),
        warnings=tuple(warnings),
        risks=tuple(risks),
    )


def _figures(shard: Shard) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "budget_bytes": shard.budget_bytes,
        "weights_bytes": shard.weights_bytes,
        "activation_bytes": shard.activation_bytes,
        "non_torch_bytes": shard.non_torch_bytes,
        "cuda_graph_bytes": shard.graph_bytes,
        "kv_bytes_per_token": prod(shard.token_factors),
    }
    if shard.outcome()[0] in (Outcome.OOM_LOAD, Outcome.OOM_PROFILE):
        return figures
    peak = shard.used_bytes + shard.room.pool + shard.graph_bytes
    return (
        figures | _pool(shard, shard.context) | {"device_peak_bytes": min(peak, shard.total_bytes)}
    )


def _pool(shard: Shard, context: int) -> dict[str, int | float]:
    values = shard.room.pool, shard.blocks, shard.tokens, shard.tokens / context
    return dict(zip(_POOL_FIGURES, values, strict=True))


def _longest_context(shard: Shard) -> int | None:
    """A longer context makes for a larger warm-up, so the pool's size alone does not tell."""
    lengths = range(2, max(shard.model.max_model_len, shard.context) + 1)
    fitting = bisect_left(
        lengths, True, key=lambda length: shard.with_context(length).outcome()[0] is not Outcome.OK
    )
    own = shard.context if shard.outcome()[0] is Outcome.OK else 0
    return max(lengths[fitting - 1] if fitting else 0, own) or None


def _settings(shard: Shard) -> dict[str, Any]:
    start = shard.start
    has_context = start.total_tokens or shard.outcome()[0] is Outcome.OK
    return ({"max_model_len": shard.context} if has_context else {}) | {
        "max_num_batched_tokens": start.prefill_tokens,
        "gpu_memory_utilization": start.fraction,
        "block_size": start.block_size,
        "tensor_parallel_size": start.shards,
        "enable_chunked_prefill": start.is_chunked,
        "cudagraph_mode": "FULL_DECODE_ONLY" if start.graph_sizes else "NONE",
        **({"cudagraph_capture_sizes": list(start.graph_sizes)} if start.graph_sizes else {}),
    }


def _need(shard: Shard, bits: int) -> Need:
    model, start = shard.model, shard.start
    _, kv_heads, head_size = cached_heads(model)
    request_bytes = ceil(shard.context / start.block_size) * shard.block_bytes
    return Need(
        parameters=model.parameter_count,
        bits=bits,
        context=shard.context,
        kv_bytes_per_token=2 * len(model.layers) * kv_heads * head_size * start.kv_element_bytes,
        device_bytes=start.shards * (shard.used_bytes + shard.graph_bytes + request_bytes),
    )


def _steps(shard: Shard) -> Iterator[tuple[str, str, str]]:
    def product(factors: tuple[int, ...]) -> str:
        return " × ".join(f"{factor:,}" for factor in factors) + " B"

    start, wiggle = shard.start, f"wiggle room {shard.start.wiggle_room:g} × "
    of_total, of_free = (wiggle, "") if start.is_at_least("3.0") else ("", wiggle)
    twice = "; the tied embedding twice" * shard.model.tied_embeddings
    yield ("weights", f"one shard's tensors{twice}", format_bytes(shard.weights_bytes))
    parts = (
        f"CUDA context{' + NCCL' * (start.shards > 1)} + {_LOADING_GAP_SHARE:.0%} of the weights"
    )
    yield ("non-torch", parts, format_bytes(shard.non_torch_bytes))
    for term, factors in shard.peak_terms.items():
        yield (term, product(factors), format_bytes(prod(factors)))
    block = f"{start.block_size} tokens ({start.attention}) × {product(shard.token_factors)}"
    yield ("per block", block, f"{shard.block_bytes:,} B")
    batch = f"{shard.prompt_tokens:,} prompt tokens in a batch of {shard.requests:,}"
    full = f", each with room for {start.total_tokens:,}" if start.total_tokens else ""
    yield ("warm-up blocks", batch + full, f"{shard.warmup_blocks:,}")
    budget = f"{of_total}fraction {start.fraction:g} × {format_bytes(shard.total_bytes)}"
    yield ("budget", budget, format_bytes(shard.budget_bytes))
    yield ("free", "budget − all of the above, or 0", format_bytes(shard.free_bytes))
    yield ("blocks", f"{of_free}free ÷ per block + warm-up blocks", f"{shard.blocks:,}")
    yield ("tokens", f"{shard.blocks:,} × {start.block_size}", f"{shard.tokens:,}")
    graphs = f"{len(start.graph_sizes)} sizes and their logits, outside the budget"
    yield ("graphs", graphs, format_bytes(shard.graph_bytes))
