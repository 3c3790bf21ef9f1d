"""Choose hardware and flags for a model, and write the deployment."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from profiler.analysis.plan import PlanResult, make_plan, read_plan_request
from profiler.analysis.plan.request import engine_of_target, offers_for
from profiler.api.arguments import OnMessage, ignore
from profiler.api.estimates import parse_command
from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.core.settings import FIXED_POOL_SETTINGS
from profiler.deployments import is_deployment
from profiler.estimate import load_calibration, read_request
from profiler.estimate.rules import quoted_bytes_per_token

if TYPE_CHECKING:
    from profiler.core.record import Record

_OF_THE_MACHINE = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "gpu_memory_utilization",
    *FIXED_POOL_SETTINGS,
)


def plan_request(
    words: Sequence[str],
    engine: str | None,
    env: Mapping[str, str],
    *,
    target: str | None = None,
    own_options: Sequence[str] = (),
    traffic: "Traffic | None" = None,
    has_context: bool = False,
    on_message: OnMessage = ignore,
    **fields: str | None,
) -> Request:
    """Read a model's name, an engine's command line or a deployment. The plan chooses the GPU.

    Any unknown flag counts as the engine's, so one that resembles `own_options` is refused.
    With `has_context`, the user's context replaces a deployment's own.
    """
    if is_deployment(words):
        from profiler.api.deployments import fields_of, only_server

        server = only_server(words, env, fields.get("engine_version"))
        engine_for_target(server.engine, target)
        for warning in server.warnings:
            on_message(warning)
        given = fields_of(server) | {name: value for name, value in fields.items() if value}
        request = read_request(given | {"gpu": ""})
        # Its layout and pool were chosen for its present machine, so they are left open.
        names = (*_OF_THE_MACHINE, *["max_model_len"] * has_context)
        unset = dict.fromkeys(name for name in names if name not in server.added_settings)
        return request.replace(settings=request.settings.replace(**unset))
    engine = engine_for_target(engine, target)
    line = parse_command(words, engine)
    for flag in line.extra_args:
        if flag.startswith("--") and (near := get_close_matches(flag, own_options, 1, 0.8)):
            raise InputError(f"Unknown option {flag}. Did you mean '{near[0]}'?")
    if not (model := line.model or (traffic and traffic.model)):
        raise InputError("Name a model, as in: kvscope plan Qwen/Qwen3-32B --context 32k")
    given = {"model": model, "gpu": "", "engine": engine, "settings": line.settings, **fields}
    return read_request(given | {"env": {**line.env, **env}, "extra_args": line.extra_args})


class Traffic(NamedTuple):
    """What a watched server had to hold."""

    model: str
    context: int | None
    concurrency: int
    typical_length: int


def read_traffic(source: "Path | Record") -> Traffic:
    """From the latest result of `attach` in a folder or a file."""
    from profiler.runner.sources import load_sources

    records = load_sources([source]).records if isinstance(source, Path) else [source]
    watched = [(each, each.watch) for each in records if each.watch]
    if not watched:
        raise InputError("--traffic takes a result of `kvscope attach`. Save one with --out DIR.")
    record, watch = max(watched, key=lambda each: str(each[0].started_at))
    if not (watch.peak_requests and watch.request_tokens):
        raise InputError(
            "That watch saw no request finish. Attach again while the server is busy, or give "
            "--concurrency and --typical-length."
        )
    context = record.setting("max_model_len")
    context = context if isinstance(context, int) and context > 0 else None
    return Traffic(record.model, context, watch.peak_requests, ceil(watch.request_tokens))


def engine_for_target(engine: str | None, target: str | None) -> str | None:
    needed = None if target is None else engine_of_target(target)
    engine = engine.strip().lower() if engine else needed
    if needed not in (None, engine):
        raise InputError(f"--emit {target} is for {needed}. Leave out --engine.")
    return engine


def plan(
    request: Request,
    *,
    context: str | int | None = None,
    concurrency: str | int | None = None,
    typical_length: str | int | None = None,
    traffic: Traffic | None = None,
    max_replicas: int = 1,
    rules: bool = False,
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
    if traffic:
        context = context or (None if request.settings.max_model_len else traffic.context)
        concurrency = concurrency or traffic.concurrency
        typical_length = typical_length or traffic.typical_length
    plan_request = read_plan_request(
        request,
        context,
        1 if concurrency is None else concurrency,
        load_calibration(calibration),
        typical_length,
        max_replicas,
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
        plan_request,
        deployment.select_offers(offers) if deployment else offers,
        quoted,
        rules or bool(kv_quote),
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
