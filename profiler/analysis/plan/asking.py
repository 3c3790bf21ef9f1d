"""Checks what a plan is asked, and gathers the machines to choose from."""

from collections.abc import Iterable
from pathlib import Path

from profiler.analysis.plan.question import Question
from profiler.core import kinds
from profiler.core.constants import Calibration
from profiler.core.errors import InputError, sentence
from profiler.core.request import Request
from profiler.core.settings import AUTO_FIT
from profiler.engines.vllm.releases import NEWEST_RELEASE
from profiler.engines.vllm.weights import context_limits
from profiler.estimate.prediction import architecture_of
from profiler.hardware.offers import Offer, shipped_hardware

TGI_RELEASE = "3.3.6"
"""The newest that SageMaker has an image of."""
_MOST_REQUESTS = 10_000


def ask(
    request: Request, context: object, concurrency: object, calibration: Calibration
) -> Question:
    """`context` may be None, for the request's max_model_len or else the model's own."""
    if request.engine == "transformers":
        raise InputError("A plan is for a server. Give --engine vllm or tgi.")
    version = request.engine_version or (TGI_RELEASE if request.engine == "tgi" else NEWEST_RELEASE)
    request = request._replace(engine_version=version)
    model, fixed = architecture_of(request), request.settings
    limits = context_limits(model, version if request.engine == "vllm" else NEWEST_RELEASE)
    stated = None if fixed.max_model_len == AUTO_FIT else fixed.max_model_len
    length = (stated or limits.default) if context is None else _count("--context", context)
    requests = _count("--concurrency", concurrency)
    if stated not in (None, length):
        raise InputError("--context and --max-model-len differ. Give one of them.")
    may_exceed = request.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1"
    if length > (limits.longest or length) and not may_exceed:
        raise InputError(
            f"{request.model} takes at most {limits.longest:,} tokens, and {length:,} were asked "
            "for. Lower --context, or extend the model with --hf-overrides."
        )
    if requests > _MOST_REQUESTS:
        raise InputError(
            f"A plan is for one server. Give --concurrency at most {_MOST_REQUESTS:,}."
        )
    if requests > (fixed.max_num_seqs or requests):
        raise InputError("--max-num-seqs is below --concurrency. Raise it, or leave it out.")
    return Question(request, model, length, requests, calibration)


def _count(option: str, value: object) -> int:
    try:
        count: int = kinds.COUNT.parse(value)
    except ValueError as error:
        raise InputError(sentence(f"{option}: {error}")) from error
    return count


def offers_for(
    gpus: Iterable[str], instances: Iterable[str], files: Iterable[Path]
) -> tuple[list[Offer], list[str]]:
    """With neither GPUs nor instances named, every instance. Also gives notes on the files."""
    hardware, notes = shipped_hardware(), []
    for path in files:
        from profiler.hardware.own import with_own

        hardware, unread = with_own(hardware, path)
        notes += [f"{path}: these columns were not read: {', '.join(unread)}."] * bool(unread)
    owned = [offer for text in _items(gpus) for offer in hardware.owned(text)]
    chosen = list(dict.fromkeys([*owned, *hardware.matching(_items(instances))]))
    return chosen or list(hardware.instances), notes


def _items(texts: Iterable[str]) -> list[str]:
    return [item for text in texts for item in text.split(",")]
