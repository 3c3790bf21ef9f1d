"""Whether one set of settings fits one machine, at the cautious end of the interval."""

from dataclasses import replace

from profiler.analysis.plan.question import Question, Trial
from profiler.analysis.plan.roofline import Bounds, bounds_of
from profiler.core.figures import Outcome
from profiler.core.prediction import Prediction, RiskKind
from profiler.core.settings import Settings
from profiler.core.units import format_bytes
from profiler.estimate.prediction import estimate_of
from profiler.hardware import Gpu
from profiler.hardware.offers import Offer

UNKNOWN_CAPABILITY = (
    "The GPU's compute capability is unknown, so it may not run this dtype or this engine."
)
_POOL_OUTCOMES = (Outcome.OK, Outcome.KV_CACHE_TOO_SMALL)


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
