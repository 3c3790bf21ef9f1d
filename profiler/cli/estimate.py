"""`kvscope estimate`."""

from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import CalibrationOption, JsonOption
from profiler.core.errors import InputError


def _text(name: str, metavar: str, explanation: str) -> object:
    return typer.Option(name, metavar=metavar, help=explanation)


def estimate(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL [vllm serve flags]",
            help="A Hub id, folder or config file, then flags; or a whole `vllm serve` line.",
        ),
    ] = None,
    gpu: Annotated[str | None, _text("--gpu", "NAME", "h100, A100-80GB, 24GiB, cpu, ...")] = None,
    total: Annotated[
        str | None, _text("--gpu-total-bytes", "SIZE", "What CUDA sees, if you know it.")
    ] = None,
    engine: Annotated[str | None, _text("--engine", "NAME", "Only vllm so far.")] = None,
    version: Annotated[
        str | None, _text("--engine-version", "VERSION", "[default: the newest supported]")
    ] = None,
    cache: Annotated[
        str | None, _text("--compile-cache", "cold|warm", "[default: cold, a first start]")
    ] = None,
    env: Annotated[
        list[str] | None, _text("--env", "NAME=VALUE", "A variable of the engine's.")
    ] = None,
    source: Annotated[
        Path | None, _text("--from", "FILE", "Requests, one JSON object per line; - is stdin.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Print every formula.")] = False,
    rules: Annotated[
        bool, typer.Option("--rules", help="Add the rules of thumb. MODEL may then be 70B.")
    ] = False,
    bits: Annotated[
        int | None, typer.Option(min=1, max=64, help="Per parameter, for the rules. [default: 16]")
    ] = None,
    kv_quote: Annotated[
        str | None, _text("--kv-quote", "SIZE/TOKENS", "For the KV rule, as in 14GB/32k.")
    ] = None,
    headers: Annotated[
        bool, typer.Option("--fetch-headers", help="Read the checkpoint's size from the Hub.")
    ] = False,
    calibration: CalibrationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict where the memory will go, with no GPU and no weights."""
    from profiler.cli import estimating
    from profiler.engines.vllm.serve_line import parse_serve_line
    from profiler.estimate import load_calibration

    line = parse_serve_line(words or [])
    if bad := next((pair for pair in env or [] if "=" not in pair), None):
        raise InputError(f"--env takes NAME=VALUE, got '{bad}'.")
    given = {
        "model": line.model,
        "gpu": gpu or total,
        "gpu_total_bytes": total,
        "engine": engine,
        "engine_version": version,
        "compile_cache": cache,
        "settings": line.settings,
        "extra_args": line.extra_args,
        "env": line.env | dict(pair.split("=", 1) for pair in env or []),
    }
    view = estimating.View(
        calibration=load_calibration(calibration),
        as_json=as_json,
        explain=explain,
        rules=estimating.RuleInputs(bits, kv_quote) if rules or bits or kv_quote else None,
        fetch_headers=headers,
    )
    fields = {name: value for name, value in given.items() if value}
    if source is not None:
        estimating.answer_file(source, fields, view)
    else:
        estimating.answer_one(fields, view)
