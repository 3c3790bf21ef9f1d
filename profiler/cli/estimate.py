"""`kvscope estimate` and `kvscope calibrate`."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from profiler.cli.options import (
    CalibrationFile,
    CompileCache,
    Env,
    Gpu,
    Json,
    KvQuote,
    ModelAndFlags,
    ModelOverride,
    PredictedVersion,
    SettingOverrides,
    Simulate,
    VersionOverride,
    argument,
    overrides,
    path_option,
    split_env,
)
from profiler.cli.output import print_json, print_sections, say
from profiler.core.errors import GateError
from profiler.core.units import counted

if TYPE_CHECKING:
    from profiler.api.estimates import Estimate, FailedRequest


def estimate(
    words: ModelAndFlags = None,
    gpu: Gpu = None,
    gpu_total_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="The GPU's total memory as CUDA reports it.")
    ] = None,
    engine: Annotated[
        str | None,
        Option(metavar="NAME", help="The engine: vllm, tgi or transformers. [default: vllm]"),
    ] = None,
    engine_version: PredictedVersion = None,
    compile_cache: CompileCache = None,
    env: Env = None,
    source: Annotated[
        Path | None,
        path_option(
            "--from", metavar="FILE", help="Read one JSON request per line. Use - for stdin."
        ),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Print every formula.")] = False,
    rules: Annotated[
        bool,
        Option(
            "--rules",
            help="Also apply the rules of thumb. MODEL may then be a parameter count, such as 70B.",
        ),
    ] = False,
    bits: Annotated[
        int | None,
        Option(min=1, max=64, metavar="N", help="Bits per parameter, for the rules of thumb."),
    ] = None,
    kv_quote: KvQuote = None,
    fetch_headers: Annotated[
        bool, Option("--fetch-headers", help="Read the checkpoint's size from the Hub.")
    ] = False,
    simulate: Simulate = False,
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless every server is predicted to start.")
    ] = False,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Predict where the memory will go, without a GPU or the weights.

    MODEL is a Hub id, a folder or a config file. FLAGS are any flags of `vllm serve`.
    You can paste a whole `vllm serve` or `docker run` line, or name Compose files, Kubernetes
    manifests, Helm values or a folder of them. For the flags of TGI's launcher, add --engine tgi.
    """
    from profiler.api import estimates

    words, variables = words or [], split_env(env)
    given = {
        "gpu": gpu or gpu_total_bytes,
        "gpu_total_bytes": gpu_total_bytes,
        "engine_version": engine_version,
        "compile_cache": compile_cache,
    }
    options = estimates.EstimateOptions(
        calibration=calibration,
        explain=explain,
        rules=rules,
        bits=bits,
        kv_quote=kv_quote,
        fetch_headers=fetch_headers,
        simulate=simulate,
        with_tables=not as_json,
        on_message=say,
    )
    answers: Iterable[estimates.Estimate | estimates.FailedRequest]
    if source and source.suffix in (".yaml", ".yml"):
        words, source = [str(source), *words], None
    if not source and estimates.is_deployment(words):
        answers = estimates.estimate_deployment(words, variables, given, options)
    else:
        fields = estimates.request_fields(words, engine, variables, **given)
        answers = (
            estimates.estimate_file(source, fields, options)
            if source
            else [estimates.estimate(fields, options)]
        )
    starts = _print_answers(answers, as_json, only_verdicts=check and not (explain or rules))
    if check and len(starts) > 1:
        say(f"{sum(starts)} of {len(starts)} servers are predicted to start.")
    if check and not all(starts):
        raise GateError


def _print_answers(
    answers: "Iterable[Estimate | FailedRequest]", as_json: bool, only_verdicts: bool
) -> list[bool]:
    """Return whether each server starts."""
    from profiler.api.estimates import FailedRequest

    starts = []
    for answer in answers:
        if isinstance(answer, FailedRequest):
            say(answer.message)
            if as_json:
                print_json({"error": str(answer.error)})
            continue
        starts.append(answer.starts)
        if as_json:
            print_json(answer.data)
        else:
            first, *rest = answer.sections
            rest = [each for each in rest if not only_verdicts or each.title == "Warnings"]
            print_sections([first, *rest], end="\n")
    return starts


def calibrate(
    sources: Annotated[list[Path], argument("SOURCE")],
    out: Annotated[Path, path_option(metavar="FILE", help="Write the constants to this file.")],
    gpu: Gpu = None,
    model: ModelOverride = None,
    engine_version: VersionOverride = None,
    settings: SettingOverrides = None,
    compile_cache: Annotated[
        str | None,
        Option(metavar="cold|warm", help="The cache's state, if a log does not show it."),
    ] = None,
    fetch_configs: Annotated[
        bool,
        Option("--fetch-configs", help="Ask the Hub for the configs of the models that logs name."),
    ] = False,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Do not start from the built-in constants.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fit the memory model's constants to your own measurements.

    SOURCE is a results folder, a log, a folder of logs or a measurement file.
    Options such as --gpu fill in only what a log does not show.
    """
    from profiler.api import calibration
    from profiler.reporting.calibration import calibration_sections

    fit, summary, dataset = calibration.calibrate(
        sources,
        out,
        overrides=overrides(gpu, model, None, engine_version, settings, None),
        compile_cache=compile_cache,
        fetch_configs=fetch_configs,
        from_scratch=from_scratch,
        on_message=say,
    )
    if as_json:
        undetermined = [asdict(each) for each in fit.undetermined]
        print_json(summary | {"left_out": dataset.left_out, "undetermined": undetermined})
    else:
        print_sections(calibration_sections(fit), end="\n")
    fitted_on = f"{counted(summary['runs'], 'run')} of {counted(summary['models'], 'model')}"
    say(f"Wrote {out}, from {fitted_on}. Use it with --calibration {out}")
