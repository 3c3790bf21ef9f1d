"""Finds the plainest settings with which a model fits one machine."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from profiler.analysis.plan.question import Question, Trial
from profiler.analysis.plan.roofline import least_kv_bytes
from profiler.analysis.plan.trial import try_settings, why_unsupported
from profiler.core.errors import InputError
from profiler.core.prediction import RiskKind
from profiler.core.settings import Settings
from profiler.engines.base.planning import FIRST_WITH_FP8
from profiler.hardware.offers import Offer

_LEAST_UTILIZATION, _UTILIZATION_STEP = 0.7, 0.05
_OVERHEADS = (
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "cuda_graph_estimate_bytes",
)
_Changes = dict[str, Any]


def fit(question: Question, offer: Offer) -> Trial:
    """The first trial that fits, or else the one that comes nearest."""
    trial = search(question, offer)
    if trial is None:  # it is far too small, and one trial at its best says by how much
        *_, settings = _precisions(question, offer)
        trial = _fit_at(question, offer, settings, is_hopeless=True)
    return trial


def search(question: Question, offer: Offer) -> Trial | None:
    """Like `fit`, but None where arithmetic alone rules the machine out, which is far quicker."""
    if objection := why_unsupported(question, offer.gpu):
        return Trial(offer, question.request.settings, objection)
    misses = []
    for settings in _precisions(question, offer):
        if _least_bytes(question, settings) < _budget(offer, settings):
            misses.append(_fit_at(question, offer, settings))
            if misses[-1].fits:
                return misses[-1]
    return max(misses, key=_nearness, default=None)


def refuse_impossible_layout(question: Question, offers: Sequence[Offer]) -> None:
    counts = sorted({each.gpu_count for each in offers})
    if not any(any(_layouts(question, count)) for count in counts):
        raise InputError(
            f"The machines on offer have {', '.join(map(str, counts))} GPUs, and a plan uses all "
            "of them. The parallel sizes that you gave fit none: leave them out, or give --gpu."
        )


def _fit_at(question: Question, offer: Offer, common: Settings, is_hopeless: bool = False) -> Trial:
    misses = []
    for layout in _layouts(question, offer.gpu_count):
        for batch in question.planner.batch_limits(question.demand, is_hopeless):
            trial = try_settings(question, offer, common.replace(**layout, **batch))
            if trial.fits or (trial.prediction and is_hopeless):
                return trial
            if trial.prediction and _is_out_of_reach(trial, question):
                return _fit_at(question, offer, common, is_hopeless=True)
            misses.append(trial)
    share = common.gpu_memory_utilization or 0
    is_tight = any(each.risk is RiskKind.TIGHT_WARMUP for each in misses)
    if is_tight and question.leaves_utilization_open and share > _LEAST_UTILIZATION:
        roomier = common.replace(gpu_memory_utilization=round(share - _UTILIZATION_STEP, 2))
        if (trial := _fit_at(question, offer, roomier)).has_room:
            return trial
    objection = f"No layout that the flags allow uses {offer.gpu_count} GPUs."
    return max(misses, key=_nearness, default=Trial(offer, common, objection))


def _is_out_of_reach(trial: Trial, question: Question) -> bool:
    """Another layout or batch limit can only save overheads, and copies of the KV cache."""
    assert trial.prediction is not None
    known, tp = trial.prediction.predicted.known(), trial.settings.tensor_parallel_size or 1
    mixers = (layer.mixer for layer in question.model.distinct_layers if layer.mixer)
    has_copies = any(getattr(each, "kv_heads", 1) < tp for each in mixers)
    overheads = sum(known.get(name, 0) for name in _OVERHEADS)
    return -trial.headroom_bytes > overheads and not has_copies


def _least_bytes(question: Question, settings: Settings) -> float:
    stored = question.model.quantization
    bits = stored.weight_bits if stored else 4 if settings.quantization else 16
    bits = 8 if settings.quantization in ("fp8", "eetq") and not stored else bits
    cache = least_kv_bytes(question.model, settings, question.context, question.concurrency)
    return question.model.parameter_count * bits / 8 + cache


def _budget(offer: Offer, settings: Settings) -> float:
    share = None if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
    return offer.gpu_count * offer.gpu.total_bytes * (share or 1)


def _nearness(trial: Trial) -> tuple[bool, float, float]:
    return trial.prediction is not None, trial.bounds.max_tokens_per_s or 0, trial.requests


def _precisions(question: Question, offer: Offer) -> Iterator[Settings]:
    """From the most faithful to the least."""
    fixed, stored = question.request.settings, question.model.quantization
    share = (
        question.planner.utilization
        if question.leaves_utilization_open
        else fixed.gpu_memory_utilization
    )
    common = fixed.replace(max_model_len=question.context, gpu_memory_utilization=share)
    has_fp8 = (offer.gpu.compute_capability or 0) >= FIRST_WITH_FP8
    caches, methods = [fixed.kv_cache_dtype], [fixed.quantization]
    if question.allows_fp8_kv and has_fp8 and fixed.kv_cache_dtype is None:
        caches.append("fp8")
    may_quantize = question.allows_quantized and not (stored or fixed.quantization)
    if may_quantize and (eight_bit := question.planner.quantization(question.demand, offer)):
        methods.append(eight_bit)
    for method, cache in product(methods, caches):
        yield common.replace(quantization=method, kv_cache_dtype=cache)


def _layouts(question: Question, count: int) -> Iterator[_Changes]:
    """Tensor parallelism first, which is the one that makes a request faster."""
    fixed = question.request.settings
    for tp in range(count, 0, -1):
        pp, rest = divmod(count, tp)
        is_asked = fixed.tensor_parallel_size in (None, tp) and fixed.pipeline_parallel_size in (
            None,
            pp,
        )
        if not rest and is_asked and (pp == 1 or question.planner.has_pipeline_stages):
            yield {"tensor_parallel_size": tp, "pipeline_parallel_size": pp if pp > 1 else None}
