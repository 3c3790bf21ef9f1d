"""Finds the plainest settings with which a model fits one machine, in the worst case."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil
from typing import Any, NamedTuple

from profiler.analysis.plan.request import PlanRequest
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


class Candidate(NamedTuple):
    """One set of settings on one machine."""

    offer: Offer
    settings: Settings
    why_not: str | None
    """Why it does not fit; None if it does."""
    prediction: Prediction | None = None
    requests: float = 0
    """Of the typical or else the full length, on all replicas, in the worst case."""
    longest_context: int = 0
    """For the concurrency asked, in the worst case."""
    expected_context: int = 0
    """The same by the prediction itself."""
    headroom_bytes: int = 0
    """What the pool has beyond the need in the worst case, on one GPU."""
    bounds: Bounds = Bounds()
    has_room: bool = False
    """Whether it fits as far as memory goes."""
    fits_with: str | None = None
    """A flag that would make it fit."""
    risk: RiskKind | None = None
    """The one that rules it out, if one does."""
    concurrency: int = 0
    """What each replica was asked to hold."""
    full_length_requests: float = 0
    """On each replica."""

    @property
    def requests_each(self) -> float:
        return self.requests / self.offer.replicas

    @property
    def fits(self) -> bool:
        return self.why_not is None

    def to_dict(self) -> dict[str, Any]:
        offer, prediction = self.offer, self.prediction
        assert prediction is not None
        return {
            "instance": offer.instance,
            "gpu": offer.gpu.name,
            "gpu_count": offer.gpu_count,
            "replicas": offer.replicas,
            "usd_per_hour": offer.usd_per_hour,
            "price_date": offer.price_date,
            "engine": prediction.engine,
            "engine_version": prediction.engine_version,
            "settings": self.settings.given(),
            "requests": int(self.requests),
            "full_length_requests": int(self.full_length_requests) * offer.replicas,
            "headroom_bytes": self.headroom_bytes,
            "longest_context": self.longest_context,
            "bounds": self.bounds._asdict(),
            "predicted": vars(prediction.predicted),
            "interval": prediction.interval,
            "is_calibrated": prediction.is_calibrated,
            "warnings": prediction.warnings,
        }


def why_unsupported(plan_request: PlanRequest, gpu: Gpu) -> str | None:
    """What rules a GPU out, whatever its memory."""
    capability = gpu.compute_capability
    return (
        plan_request.planner.why_unsupported(plan_request.demand, capability)
        if capability
        else None
    )


def try_settings(plan_request: PlanRequest, offer: Offer, settings: Settings) -> Candidate:
    plan_request = plan_request._replace(request=plan_request.request.replace(settings=settings))
    request = plan_request.request.replace(gpu=offer.gpu.name)
    estimate = estimate_of(request, calibration=plan_request.calibration, gpu=offer.gpu)
    prediction, blocks = estimate.prediction, estimate.blocks
    if prediction.outcome is Outcome.INVALID_SETTINGS or blocks is None:
        return Candidate(offer, settings, str(prediction.reason))
    if offer.gpu.compute_capability is None:
        prediction = replace(prediction, warnings=(UNKNOWN_CAPABILITY, *prediction.warnings))
    if prediction.outcome not in _POOL_OUTCOMES or "kv_cache_blocks" not in prediction.interval:
        return Candidate(offer, settings, _why_no_pool(prediction), prediction)

    worst_case = int(prediction.interval["kv_cache_blocks"][0])
    usable = max(worst_case - blocks.reserved, 0)
    longest, typical = map(blocks.blocks_per_request, (plan_request.context, plan_request.length))
    wanted, engines = plan_request.demand.concurrency, plan_request.engines
    # A request cannot span two engines.
    full, requests = (
        usable / n if engines == 1 else usable // n * engines for n in (longest, typical)
    )
    spare = usable - max(wanted * typical, longest)
    expected = (prediction.predicted.kv_cache_blocks or 0) - blocks.reserved
    candidate = Candidate(
        offer,
        settings,
        None,
        prediction,
        requests,
        longest_context=blocks.longest_request(usable // wanted),
        expected_context=blocks.longest_request(max(expected, 0) // wanted),
        headroom_bytes=spare * (prediction.ranks[0].kv_block_bytes or 0),
        concurrency=plan_request.concurrency,
        full_length_requests=full,
    )
    if spare < 0:
        return candidate._replace(why_not=_why_too_small(candidate, plan_request))
    if prediction.outcome is not Outcome.OK:
        return candidate._replace(why_not=prediction.reason)
    if risk := prediction.risk(RiskKind.MAY_NOT_START, RiskKind.TIGHT_WARMUP):
        return candidate._replace(why_not=risk.message, risk=risk.kind)
    dtype = str(
        prediction.settings.get("dtype") or plan_request.demand.dtype.replace("auto", "float16")
    )
    bounds = Bounds()
    if plan_request.planner.has_speed_bounds(plan_request.demand):
        model, context = plan_request.model, plan_request.length
        bounds = bounds_of(model, offer.gpu, settings, dtype, context, wanted)
    return candidate._replace(
        bounds=bounds, why_not=_why_too_slow(bounds, plan_request), has_room=True
    )


def _why_no_pool(prediction: Prediction) -> str:
    weights, total = prediction.predicted.weights_bytes or 0, prediction.gpu_total_bytes or 0
    taken = f"The weights take {format_bytes(weights)} of each GPU's {format_bytes(total)}"
    if prediction.outcome is Outcome.OOM_LOAD:
        return f"{taken}."
    if prediction.outcome in (Outcome.NO_MEMORY_FOR_CACHE, Outcome.OOM_PROFILE):
        return f"{taken}, and with the overheads nothing is left for the KV pool."
    return str(prediction.reason)


def _why_too_small(candidate: Candidate, plan_request: PlanRequest) -> str:
    if plan_request.typical_length and candidate.full_length_requests < plan_request.engines:
        return f"In the worst case, its pool does not hold one request of {plan_request.context:,}."
    each = "Each request" if plan_request.concurrency > 1 else "A request"
    return (
        f"{each} could have {candidate.longest_context:,} tokens in the worst case, and "
        f"{candidate.expected_context:,} as predicted."
    )


def _why_too_slow(bounds: Bounds, plan_request: PlanRequest) -> str | None:
    if plan_request.min_tokens_per_s is None:
        return None
    if not plan_request.planner.has_speed_bounds(plan_request.demand):
        return "It fits, but there is no bound on its speed with a drafter or data parallelism."
    if bounds.max_tokens_per_s is None:
        return "It fits, but its bandwidth is unknown, so its speed cannot be checked."
    if bounds.max_tokens_per_s < plan_request.min_tokens_per_s:
        return f"It fits, but a request gets at most {bounds.max_tokens_per_s:,.1f} tokens/s."
    return None


def fit(plan_request: PlanRequest, offer: Offer) -> Candidate:
    """The first candidate that fits, or else the one that comes nearest."""
    candidate = search(plan_request, offer)
    if candidate is None:  # it is far too small, and one candidate at its best says by how much
        *_, settings = _precisions(plan_request, offer)
        candidate = _fit_at(plan_request, offer, settings, is_too_small=True)
    return candidate


def search(plan_request: PlanRequest, offer: Offer) -> Candidate | None:
    """Like `fit`, but None where arithmetic alone rules the machine out, which is far quicker."""
    if why_not := why_unsupported(plan_request, offer.gpu):
        return Candidate(offer, plan_request.request.settings, why_not)
    if why_not := _why_not_admitted(plan_request):
        return Candidate(offer, plan_request.request.settings, why_not)
    misses = []
    for settings in _precisions(plan_request, offer):
        offloaded = offer.gpu_count * plan_request.planner.offloaded_bytes(plan_request.demand)
        if _least_bytes(plan_request, settings) - offloaded < _budget(offer, settings):
            misses.append(_fit_at(plan_request, offer, settings))
            if misses[-1].fits:
                return misses[-1]
    return max(misses, key=_nearness, default=None)


def search_replicas(plan_request: PlanRequest, offer: Offer) -> Candidate | None:
    """The fewest replicas of a machine that one server does not fit; None if none will do."""
    most = min(plan_request.max_replicas, plan_request.concurrency)
    lightest = search(plan_request.shared_by(most), offer) if most > 1 else None
    if not (lightest and lightest.fits):
        return None
    fewest = max(ceil(plan_request.concurrency / int(lightest.requests)), 2)
    for count in range(min(fewest, most), most + 1):
        each = plan_request.shared_by(count)
        is_same = each.concurrency == lightest.concurrency
        found = lightest if is_same else search(each, offer)
        if found and found.fits:
            return found._replace(offer=offer.times(count), requests=int(found.requests) * count)
    return None


def _why_not_admitted(plan_request: PlanRequest) -> str | None:
    """The user's own batch limits may admit the requests only when replicas share them."""
    try:
        plan_request.planner.check(plan_request.demand)
    except InputError as error:
        return str(error)
    return None


def refuse_impossible_layout(plan_request: PlanRequest, offers: Sequence[Offer]) -> None:
    counts = sorted({each.gpu_count for each in offers})
    if not any(any(_layouts(plan_request, count)) for count in counts):
        raise InputError(
            f"The machines on offer have {', '.join(map(str, counts))} GPUs, and a plan uses all "
            "of them. The parallel sizes that you gave fit none: leave them out, or give --gpu."
        )


def _fit_at(
    plan_request: PlanRequest, offer: Offer, common: Settings, is_too_small: bool = False
) -> Candidate:
    misses = []
    for layout in _layouts(plan_request, offer.gpu_count):
        engines = layout.get("data_parallel_size") or plan_request.engines
        demand = plan_request.demand._replace(concurrency=ceil(plan_request.concurrency / engines))
        for batch in plan_request.planner.batch_limits(demand, is_too_small):
            candidate = try_settings(plan_request, offer, common.replace(**layout, **batch))
            if candidate.fits or (candidate.prediction and is_too_small):
                return candidate
            if candidate.prediction and _is_out_of_reach(candidate, plan_request):
                return _fit_at(plan_request, offer, common, is_too_small=True)
            misses.append(candidate)
    share = common.gpu_memory_utilization or 0
    is_tight = any(each.risk is RiskKind.TIGHT_WARMUP for each in misses)
    if is_tight and plan_request.leaves_utilization_open and share > _LEAST_UTILIZATION:
        roomier = common.replace(gpu_memory_utilization=round(share - _UTILIZATION_STEP, 2))
        if (candidate := _fit_at(plan_request, offer, roomier)).has_room:
            return candidate
    why_not = f"No layout that the flags allow uses {offer.gpu_count} GPUs."
    return max(misses, key=_nearness, default=Candidate(offer, common, why_not))


def _is_out_of_reach(candidate: Candidate, plan_request: PlanRequest) -> bool:
    """Another layout or batch limit can only save overheads, and copies of the KV cache."""
    assert candidate.prediction is not None
    known, tp = candidate.prediction.predicted.known(), candidate.settings.tensor_parallel_size or 1
    mixers = (layer.mixer for layer in plan_request.model.distinct_layers if layer.mixer)
    has_copies = any(getattr(each, "kv_heads", 1) < tp for each in mixers)
    overheads = sum(known.get(name, 0) for name in _OVERHEADS)
    return -candidate.headroom_bytes > overheads and not has_copies


def _least_bytes(plan_request: PlanRequest, settings: Settings) -> float:
    stored = plan_request.model.quantization
    bits = stored.weight_bits if stored else 4 if settings.quantization else 16
    bits = 8 if settings.quantization in ("fp8", "eetq") and not stored else bits
    cache = least_kv_bytes(
        plan_request.model, settings, plan_request.length, plan_request.concurrency
    )
    return plan_request.model.parameter_count * bits / 8 + cache


def _budget(offer: Offer, settings: Settings) -> float:
    share = None if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
    return offer.gpu_count * offer.gpu.total_bytes * (share or 1)


def _nearness(candidate: Candidate) -> tuple[bool, float, float]:
    return (
        candidate.prediction is not None,
        candidate.bounds.max_tokens_per_s or 0,
        candidate.requests,
    )


def _precisions(plan_request: PlanRequest, offer: Offer) -> Iterator[Settings]:
    """From the most faithful to the least."""
    fixed, stored = plan_request.request.settings, plan_request.model.quantization
    share = (
        plan_request.utilization
        if plan_request.leaves_utilization_open
        else fixed.gpu_memory_utilization
    )
    common = fixed.replace(max_model_len=plan_request.context, gpu_memory_utilization=share)
    has_fp8 = (offer.gpu.compute_capability or 0) >= FIRST_WITH_FP8
    caches, methods = [fixed.kv_cache_dtype], [fixed.quantization]
    if plan_request.allows_fp8_kv and has_fp8 and fixed.kv_cache_dtype is None:
        caches.append("fp8")
    may_quantize = plan_request.allows_quantized and not (stored or fixed.quantization)
    if may_quantize and (
        eight_bit := plan_request.planner.quantization(plan_request.demand, offer)
    ):
        methods.append(eight_bit)
    for method, cache in product(methods, caches):
        yield common.replace(quantization=method, kv_cache_dtype=cache)


def _layouts(plan_request: PlanRequest, count: int) -> Iterator[_Changes]:
    """Tensor parallelism first, which is the one that makes a request faster."""
    fixed, planner = plan_request.request.settings, plan_request.planner
    has_stages = planner.has_pipeline_stages and (
        plan_request.allows_pipeline or fixed.pipeline_parallel_size or fixed.tensor_parallel_size
    )
    split = []
    for tp in range(count // plan_request.engines, 0, -1):
        pp, rest = divmod(count, tp * plan_request.engines)
        is_asked = fixed.tensor_parallel_size in (None, tp)
        is_asked &= fixed.pipeline_parallel_size in (None, pp)
        if not rest and is_asked and (pp == 1 or has_stages):
            split.append(
                {"tensor_parallel_size": tp, "pipeline_parallel_size": pp if pp > 1 else None}
            )
    yield from (each for each in split if not each["pipeline_parallel_size"])
    if not (fixed.data_parallel_size or fixed.pipeline_parallel_size):
        others = planner.other_layouts(plan_request.demand, count)
        yield from (
            each
            for each in others
            if fixed.tensor_parallel_size in (None, each["tensor_parallel_size"])
        )
    yield from (each for each in split if each["pipeline_parallel_size"])
