"""Choose hardware and flags for a model, and write the deployment."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from profiler.analysis.plan import PlanResult, make_plan, read_plan_request
from profiler.analysis.plan.request import engine_of_target, offers_for
from profiler.api.arguments import OnMessage, ignore
from profiler.api.estimates import parse_command
from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.estimate import load_calibration, read_request
from profiler.estimate.rules import quoted_bytes_per_token


def plan_request(
    words: Sequence[str],
    engine: str | None,
    env: Mapping[str, str],
    *,
    target: str | None = None,
    own_options: Sequence[str] = (),
    **fields: str | None,
) -> Request:
    """Read a model's name or an engine's command line. The plan chooses the GPU.

    Any unknown flag counts as the engine's, so one that resembles `own_options` is refused.
    """
    engine = _engine_for_target(engine, target)
    line = parse_command(words, engine)
    for flag in line.extra_args:
        if flag.startswith("--") and (near := get_close_matches(flag, own_options, 1, 0.8)):
            raise InputError(f"Unknown option {flag}. Did you mean '{near[0]}'?")
    if not line.model:
        raise InputError("Name a model, as in: kvscope plan Qwen/Qwen3-32B --context 32k")
    given = {"model": line.model, "gpu": "", "engine": engine, "settings": line.settings, **fields}
    return read_request(given | {"env": {**line.env, **env}, "extra_args": line.extra_args})


def _engine_for_target(engine: str | None, target: str | None) -> str | None:
    needed = None if target is None else engine_of_target(target)
    engine = engine.strip().lower() if engine else needed
    if needed not in (None, engine):
        raise InputError(f"--emit {target} is for {needed}. Leave out --engine.")
    return engine


def plan(
    request: Request,
    *,
    context: str | None = None,
    concurrency: str = "1",
    gpus: Sequence[str] = (),
    instances: Sequence[str] = (),
    hardware_files: Sequence[Path] = (),
    allow_fp8_kv: bool = False,
    allow_quantized: bool = False,
    min_tokens_per_s: float | None = None,
    kv_quote: str | None = None,
    target: str | None = None,
    calibration: Path | None = None,
    on_message: OnMessage = ignore,
) -> PlanResult:
    """Find the hardware on which the request fits, cheapest first."""
    plan_request = read_plan_request(
        request, context, concurrency, load_calibration(calibration)
    )._replace(
        allows_fp8_kv=allow_fp8_kv,
        allows_quantized=allow_quantized,
        min_tokens_per_s=min_tokens_per_s,
    )
    offers, notes = offers_for(gpus, instances, hardware_files)
    for note in notes:
        on_message(note)
    quoted = quoted_bytes_per_token(kv_quote) if kv_quote else None
    deployment = plan_request.planner.targets.get(target or "")
    return make_plan(
        plan_request, deployment.select_offers(offers) if deployment else offers, quoted
    )


def emit(result: PlanResult, target: str, on_message: OnMessage = ignore) -> str:
    """Return the first option as a deployment, or as a scenario that verifies it."""
    from profiler.reporting.deployment import emit as write_option  # it loads the YAML library

    if not result.options:
        raise InputError("No option fits, so there is nothing to emit. Try a change listed above.")
    option = result.options[0]
    text = write_option(target, result.plan_request, option)
    on_message(f"This is for {option.offer.title}. Use --instance or --gpu to choose another.")
    for warning in option.prediction.warnings if option.prediction else ():
        on_message(warning)
    return text
