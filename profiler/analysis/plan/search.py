"""Finds the plainest settings with which a model fits one machine, in the worst case."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from profiler.analysis.plan.request import Question
from profiler.analysis.plan.roofline import Bounds, bounds_of, least_kv_bytes
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.prediction import Prediction, RiskKind
from profiler.core.settings import Settings
from profiler.core.units import format_bytes
from profiler.engines.base.planning import FIRST_WITH_FP8
from profiler.estimate.prediction import estimate_of
from profiler.hardware import Gpu
from profiler.hardware.offers import Offer

UNKNOWN_CAPABILITY = (
    "The GPU's compute capability is unknown, so it may not run this dtype or this engine."
)
_POOL_OUTCOMES = (Outcome.OK, Outcome.KV_CACHE_TOO_SMALL)
_LEAST_UTILIZATION, _UTILIZATION_STEP = 0.7, 0.05
_OVERHEADS = (
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "cuda_graph_estimate_bytes",
)
_Changes = dict[str, Any]


class Trial(NamedTuple):
    """One set of settings on one machine."""

    offer: Offer
    settings: Settings
    objection: str | None
    """None if it fits."""
    prediction: Prediction | None = None
    requests: float = 0
    """Of full length, at the cautious end of the interval."""
    longest_context: int = 0
    """For the concurrency asked, likewise."""
    expected_context: int = 0
    """The same by the prediction itself."""
    headroom_bytes: int = 0
    """What the cautious pool has beyond the need, on one GPU."""
    bounds: Bounds = Bounds()
    has_room: bool = False
    """Whether it fits as far as memory goes."""
    fits_with: str | None = None
    """A flag that would make it fit."""
    risk: RiskKind | None = None
    """The one that rules it out, if one does."""

    @property
    def fits(self) -> bool:
        return self.objection is None

    def to_dict(self) -> dict[str, Any]:
        offer, prediction = self.offer, self.prediction
        assert prediction is not None
        return {
            "instance": offer.instance,
            "gpu": offer.gpu.name,
            "gpu_count": offer.gpu_count,
            "usd_per_hour": offer.usd_per_hour,
            "price_date": offer.price_date,
            "engine": prediction.engine,
            "engine_version": prediction.engine_version,
            "settings": self.settings.given(),
            "full_length_requests": int(self.requests),
            "headroom_bytes": self.headroom_bytes,
            "longest_context": self.longest_context,
            "bounds": self.bounds._asdict(),
            "predicted": vars(prediction.predicted),
            "interval": prediction.interval,
            "is_calibrated": prediction.is_calibrated,
            "warnings": prediction.warnings,
        }


def why_unsupported(question: Question, gpu: Gpu) -> str | None:
    """What rules a GPU out, whatever its memory."""
    capability = gpu.compute_capability
    return question.planner.why_unsupported(question.demand, capability) if capability else None


def try_settings(question: Question, offer: Offer, settings: Settings) -> Trial:
    request = question.request.replace(gpu=offer.gpu.name, settings=settings)
    estimate = estimate_of(request, calibration=question.calibration, gpu=offer.gpu)
    prediction, blocks = estimate.prediction, estimate.blocks
    if prediction.outcome is Outcome.INVALID_SETTINGS or blocks is None:
        return Trial(offer, settings, str(prediction.reason))
    if offer.gpu.compute_capability is None:
        prediction = replace(prediction, warnings=(UNKNOWN_CAPABILITY, *prediction.warnings))
    if prediction.outcome not in _POOL_OUTCOMES or "kv_cache_blocks" not in prediction.interval:
        return Trial(offer, settings, _why_no_pool(prediction), prediction)

    cautious = int(prediction.interval["kv_cache_blocks"][0])
    usable = max(cautious - blocks.reserved, 0)
    per_request = blocks.blocks_per_request(question.context)
    requests, wanted = usable / per_request, question.concurrency
    spare = usable - wanted * per_request
    expected = (prediction.predicted.kv_cache_blocks or 0) - blocks.reserved
    trial = Trial(
        offer,
        settings,
        None,
        prediction,
        requests,
        longest_context=blocks.longest_request(usable // wanted),
        expected_context=blocks.longest_request(max(expected, 0) // wanted),
        headroom_bytes=spare * (prediction.ranks[0].kv_block_bytes or 0),
    )
    if spare < 0:
        return trial._replace(objection=_why_too_small(trial, question))
    if prediction.outcome is not Outcome.OK:
        return trial._replace(objection=prediction.reason)
    if risk := prediction.risk(RiskKind.MAY_NOT_START, RiskKind.TIGHT_WARMUP):
        return trial._replace(objection=risk.message, risk=risk.kind)
    dtype = str(
        prediction.settings.get("dtype") or question.demand.dtype.replace("auto", "float16")
    )
    bounds = bounds_of(question.model, offer.gpu, settings, dtype, question.context, wanted)
    return trial._replace(bounds=bounds, objection=_why_too_slow(bounds, question), has_room=True)


def _why_no_pool(prediction: Prediction) -> str:
    weights, total = prediction.predicted.weights_bytes or 0, prediction.gpu_total_bytes or 0
    taken = f"The weights take {format_bytes(weights)} of each GPU's {format_bytes(total)}"
    if prediction.outcome is Outcome.OOM_LOAD:
        return f"{taken}."
    if prediction.outcome in (Outcome.NO_MEMORY_FOR_CACHE, Outcome.OOM_PROFILE):
        return f"{taken}, and with the overheads nothing is left for the KV pool."
    return str(prediction.reason)


def _why_too_small(trial: Trial, question: Question) -> str:
    each = "Each request" if question.concurrency > 1 else "A request"
    return (
        f"{each} could have {trial.longest_context:,} tokens at the cautious end, and "
        f"{trial.expected_context:,} as predicted."
    )


def _why_too_slow(bounds: Bounds, question: Question) -> str | None:
    if question.min_tokens_per_s is None:
        return None
    if bounds.max_tokens_per_s is None:
        return "It fits, but its bandwidth is unknown, so its speed cannot be checked."
    if bounds.max_tokens_per_s < question.min_tokens_per_s:
        return f"It fits, but a request gets at most {bounds.max_tokens_per_s:,.1f} tokens/s."
    return None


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
