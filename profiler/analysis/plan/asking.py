"""Checks what a plan is asked, and gathers the machines to choose from."""

import re
from collections.abc import Iterable
from pathlib import Path

from profiler.analysis.plan.question import Question
from profiler.core.constants import Calibration
from profiler.core.errors import InputError, sentence
from profiler.core.request import Request
from profiler.core.settings import AUTO_FIT
from profiler.core.value_types import Count, parse_as
from profiler.engines.tgi.flags import given_options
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
    request = request.replace(engine_version=version)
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
    _refuse_lower_limits(request, length, requests)
    _refuse_speculation(request)
    return Question(request, model, length, requests, calibration)


def _refuse_lower_limits(request: Request, context: int, concurrency: int) -> None:
    """The engine would queue the requests that the pool has room for."""
    fixed = request.settings
    limits: dict[str, tuple[object, int]] = {
        "--max-num-seqs": (fixed.max_num_seqs, concurrency),
        "--max-num-batched-tokens": (fixed.max_num_batched_tokens, concurrency),
    }
    if request.engine == "tgi":
        given = given_options(request.extra_args, request.env)
        needs = {
            "--max-batch-size": concurrency,
            "--max-concurrent-requests": concurrency,
            "--max-batch-total-tokens": concurrency * context,
        }
        given |= {"--max-batch-size": str(fixed.max_num_seqs)} if fixed.max_num_seqs else {}
        limits = {flag: (given.get(flag), need) for flag, need in needs.items()}
    for flag, (limit, need) in limits.items():
        if limit is not None and _count(flag, limit) < need:
            raise InputError(
                f"{flag} is too low for --concurrency. Raise it to {need:,}, or leave it out."
            )


def _refuse_speculation(request: Request) -> None:
    for flag in given_options(request.extra_args, request.env):
        if re.match("--(num[-_])?speculat", flag):
            raise InputError(
                f"{flag}: a plan counts no draft model, and its speed bounds would not hold. "
                "Plan without it, then add it to the scenario from --emit and run that."
            )


def _count(option: str, value: object) -> int:
    try:
        count: int = parse_as(Count, value)
    except ValueError as error:
        raise InputError(sentence(f"{option}: {error}")) from error
    return count


def offers_for(
    gpus: Iterable[str], instances: Iterable[str], files: Iterable[Path]
) -> tuple[list[Offer], list[str]]:
    """With neither GPUs nor instances named, every instance. Also gives notes on the files."""
    hardware = shipped_hardware()
    notes: list[str] = []
    for path in files:
        from profiler.hardware.user_catalog import with_own

        hardware, remarks = with_own(hardware, path)
        notes += (f"{path}: {each}" for each in remarks)
    owned = [offer for text in _items(gpus) for offer in hardware.owned(text)]
    chosen = list(dict.fromkeys([*owned, *hardware.matching(_items(instances))]))
    if not chosen:
        rented = {each.gpu for each in hardware.instances}
        idle = (each.name for each in hardware.own_gpus if each not in rented)
        notes += (f"No instance has {name}. To plan on it, give --gpu '{name}'." for name in idle)
    return chosen or list(hardware.instances), notes


def _items(texts: Iterable[str]) -> list[str]:
    return [item for text in texts for item in text.split(",")]
