"""`kvscope plan`."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from profiler.cli.options import (
    CalibrationFile,
    CompileCache,
    Details,
    Env,
    Json,
    KvQuote,
    ModelAndFlags,
    PredictedVersion,
    Rules,
    path_option,
    split_env,
)
from profiler.cli.output import print_json, print_sections, print_unfiltered, say, terminal_width
from profiler.core.errors import InputError
from profiler.reporting.layout import to_text


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e9:
        raise BadParameter("it must be more than 0, and at most a billion")
    return value


def plan(
    call: Context,
    words: ModelAndFlags = None,
    context: Annotated[
        str | None,
        Option(
            metavar="N", help="Tokens in one request, such as 128k. [default: the model's maximum]"
        ),
    ] = None,
    concurrency: Annotated[
        str | None, Option(metavar="N", help="How many requests must fit at once. [default: 1]")
    ] = None,
    typical_length: Annotated[
        str | None,
        Option(
            metavar="N", help="Tokens in a typical request and its answer. [default: the context]"
        ),
    ] = None,
    traffic_source: Annotated[
        Path | None,
        path_option(
            "--traffic", metavar="DIR", help="Take the requests from a result of `kvscope attach`."
        ),
    ] = None,
    max_replicas: Annotated[
        int, Option(min=1, max=1000, metavar="N", help="Also try up to N replicas.")
    ] = 1,
    gpus: Annotated[
        list[str] | None,
        Option("--gpu", metavar="NAME", help="GPUs that you have, such as h100 or 2xl40s."),
    ] = None,
    instances: Annotated[
        list[str] | None,
        Option(
            "--instance", metavar="NAME", help="Consider only these instances, such as g6e or p*."
        ),
    ] = None,
    hardware_files: Annotated[
        list[Path] | None,
        path_option("--hardware", metavar="CSV", help="Your own catalogue of hardware and prices."),
    ] = None,
    allow_fp8_kv: Annotated[
        bool, Option("--allow-fp8-kv", help="Use an FP8 KV cache where it is needed.")
    ] = False,
    allow_quantized: Annotated[
        bool, Option("--allow-quantized", help="Use 8-bit weights where they are needed.")
    ] = False,
    min_tokens_per_second: Annotated[
        float | None,
        Option(
            callback=_positive,
            metavar="N",
            help="Leave out hardware that cannot generate this fast for each request.",
        ),
    ] = None,
    engine: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The engine: vllm or tgi. [default: vllm, or the one --emit needs]"
        ),
    ] = None,
    engine_version: PredictedVersion = None,
    compile_cache: CompileCache = None,
    env: Env = None,
    kv_quote: KvQuote = None,
    target: Annotated[
        str | None,
        Option(
            "--emit",
            metavar="vllm|tgi|kubernetes|sagemaker|scenario",
            parser=str.lower,
            help="Print a deployment for the first option, or a scenario that verifies it.",
        ),
    ] = None,
    details: Details = False,
    rules: Rules = False,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Choose the hardware and flags for a model. Flags that you give are kept.

    MODEL is a Hub id, a folder or a config file. FLAGS are any flags of `vllm serve`.
    MODEL may also be a deployment, as for `estimate`.
    """
    from profiler.api import plans
    from profiler.reporting.plan import plan_sections

    if target and as_json:
        raise InputError("--emit and --json both print. Give one of them.")
    own_options = [name for each in call.command.params for name in each.opts if name[0] == "-"]
    traffic = plans.read_traffic(traffic_source) if traffic_source else None
    request = plans.plan_request(
        words or (),
        engine,
        split_env(env),
        target=target,
        own_options=own_options,
        traffic=traffic,
        has_context=context is not None,
        on_message=say,
        engine_version=engine_version,
        compile_cache=compile_cache,
    )
    result = plans.plan(
        request,
        context=context,
        concurrency=concurrency,
        typical_length=typical_length,
        traffic=traffic,
        max_replicas=max_replicas,
        rules=rules,
        gpus=gpus or (),
        instances=instances or (),
        hardware_files=hardware_files or (),
        allow_fp8_kv=allow_fp8_kv,
        allow_quantized=allow_quantized,
        min_tokens_per_s=min_tokens_per_second,
        kv_quote=kv_quote,
        target=target,
        calibration=calibration,
        on_message=say,
    )
    if not (target or as_json):
        print_sections(plan_sections(result, details))
    elif not result.options:
        say(to_text(plan_sections(result, details), terminal_width()))
    if as_json:
        for option in result.options:
            print_json(option.to_dict())
    if target:
        print_unfiltered(plans.emit(result, target, on_message=say))
