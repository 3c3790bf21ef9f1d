"""Whether one set of settings fits one machine, at the cautious end of the interval."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from profiler.analysis.plan.question import Question, Trial
from profiler.analysis.plan.roofline import Bounds, bounds_of
from profiler.core.figures import Outcome
from profiler.core.prediction import MAY_NOT_START, Prediction
from profiler.core.request import Request
from profiler.core.settings import Settings
from profiler.core.units import format_bytes
from profiler.engines import size_without_fitting
from profiler.engines.vllm.releases import NEWEST_RELEASE, release_of
from profiler.engines.vllm.sizing.budget import longest_context
from profiler.engines.vllm.sizing.problem import RefusedSettingsError
from profiler.engines.vllm.weights.rules import rules_of
from profiler.estimate.intervals import TIGHT_WARMUP
from profiler.estimate.prediction import prediction_of, problem_of
from profiler.hardware import Gpu
from profiler.hardware.offers import Offer

UNKNOWN_CAPABILITY = (
    "The GPU's compute capability is unknown, so it may not run this dtype or this engine."
)
_FIRST_WITH_BF16 = 8.0
_OLDEST_IN_NEW_BUILDS = 7.5
_FIRST_ON_CUDA_13 = "0.20.0"
_NEWEST_IN_TGI = 9.0
_POOL_OUTCOMES = (Outcome.OK, Outcome.KV_CACHE_TOO_SMALL)


class _Sized(NamedTuple):
    prediction: Prediction
    blocks_per_request: int
    longest_in: Callable[[int], int]
    """The longest request that so many blocks hold."""
    reserved_blocks: int = 0


def why_unsupported(question: Question, gpu: Gpu) -> str | None:
    """What rules a GPU out, whatever its memory."""
    request, capability = question.request, gpu.compute_capability
    if capability is None:
        return None
    if request.engine == "tgi" and not _OLDEST_IN_NEW_BUILDS <= capability <= _NEWEST_IN_TGI:
        return f"TGI's image is not built for compute capability {capability}."
    version = release_of(request.engine_version or NEWEST_RELEASE)
    is_vllm = request.engine == "vllm"
    is_new = is_vllm and version >= release_of(_FIRST_ON_CUDA_13)
    if dtype_of(question) == "bfloat16" and capability < _FIRST_WITH_BF16:
        is_refused = is_vllm and question.model.model_type in rules_of(str(version)).no_float16
        way_out = "vLLM refuses FP16 for this model" if is_refused else "--dtype float16 tries FP16"
        return f"It has no BF16 (compute capability {capability}); {way_out}."
    if is_new and capability < _OLDEST_IN_NEW_BUILDS:
        return f"vLLM {version} is built on CUDA 13, which lacks compute capability {capability}."
    return None


def dtype_of(question: Question) -> str:
    """The engines narrow a float32 checkpoint to whichever 16-bit type the GPU has."""
    asked = question.request.settings.dtype
    if asked not in (None, "auto"):
        return str(asked)
    return "auto" if question.model.dtype == "float32" else question.model.dtype


def try_settings(question: Question, offer: Offer, settings: Settings) -> Trial:
    request = question.request.replace(gpu=offer.gpu.name, settings=settings)
    try:
        sized = (_by_vllm if request.engine == "vllm" else _by_tgi)(question, request, offer.gpu)
    except RefusedSettingsError as refusal:
        return Trial(offer, settings, str(refusal))
    prediction = sized.prediction
    if offer.gpu.compute_capability is None:
        prediction = replace(prediction, warnings=(UNKNOWN_CAPABILITY, *prediction.warnings))
    if prediction.outcome not in _POOL_OUTCOMES or "kv_cache_blocks" not in prediction.interval:
        return Trial(offer, settings, _why_no_pool(prediction), prediction)

    cautious = int(prediction.interval["kv_cache_blocks"][0])
    usable = max(cautious - sized.reserved_blocks, 0)
    requests, wanted = usable / sized.blocks_per_request, question.concurrency
    spare = usable - wanted * sized.blocks_per_request
    expected = (prediction.predicted.kv_cache_blocks or 0) - sized.reserved_blocks
    trial = Trial(
        offer,
        settings,
        None,
        prediction,
        requests,
        longest_context=sized.longest_in(usable // wanted),
        expected_context=sized.longest_in(max(expected, 0) // wanted),
        headroom_bytes=spare * (prediction.ranks[0].kv_block_bytes or 0),
    )
    if spare < 0:
        return trial._replace(objection=_why_too_small(trial, question))
    if prediction.outcome is not Outcome.OK:
        return trial._replace(objection=prediction.reason)
    if MAY_NOT_START in prediction.warnings:
        return trial._replace(objection=MAY_NOT_START)
    if tight := next((each for each in prediction.warnings if each.endswith(TIGHT_WARMUP)), None):
        return trial._replace(objection=tight)
    dtype = str(prediction.settings.get("dtype") or dtype_of(question).replace("auto", "float16"))
    bounds = bounds_of(question.model, offer.gpu, settings, dtype, question.context, wanted)
    return trial._replace(bounds=bounds, objection=_why_too_slow(bounds, question), has_room=True)


def _by_vllm(question: Question, request: Request, gpu: Gpu) -> _Sized:
    problem = problem_of(request, gpu=gpu)
    kept_back = problem.resolved.traits.fit_leaves_out_null_block
    return _Sized(
        prediction_of(problem, question.calibration),
        problem.layout.blocks_per_request(question.context),
        lambda blocks: longest_context(problem, blocks + kept_back),
        reserved_blocks=not problem.resolved.is_v0,
    )


def _by_tgi(question: Question, request: Request, gpu: Gpu) -> _Sized:
    sizing = size_without_fitting(request, question.model, gpu, question.calibration)
    prediction = replace(sizing.prediction, engine=request.engine)
    if prediction.outcome is Outcome.INVALID_SETTINGS:
        raise RefusedSettingsError(prediction.reason)
    size, longest = prediction.settings["block_size"], prediction.longest_context or 0
    return _Sized(prediction, -(-question.context // size), lambda n: min(n * size, longest))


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
