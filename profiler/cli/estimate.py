"""`kvscope estimate`."""

from pathlib import Path

import click

from profiler.cli.output import PATH, calibration_option, json_option, split_pairs


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="MODEL [vllm serve flags]")
@click.option("--gpu", metavar="NAME", help="h100, A100-80GB, 24GiB, cpu, ...")
@click.option("--gpu-total-bytes", "total", metavar="SIZE", help="What CUDA sees, if you know it.")
@click.option("--engine", metavar="NAME", help="vllm, tgi or transformers.  [default: vllm]")
@click.option("--engine-version", "version", metavar="VERSION", help="[default: the newest]")
@click.option("--compile-cache", "cache", metavar="cold|warm", help="[default: a first start]")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable of the engine's.")
@click.option("--from", "source", type=PATH, metavar="FILE", help="JSON lines; - is stdin.")
@click.option("--explain", is_flag=True, help="Print every formula.")
@click.option("--rules", is_flag=True, help="Add the rules of thumb. MODEL may then be 70B.")
@click.option("--bits", type=click.IntRange(1, 64), help="Per parameter, for the rules.")
@click.option("--kv-quote", metavar="SIZE/TOKENS", help="For the KV rule, as in 14GB/32k.")
@click.option("--fetch-headers", is_flag=True, help="Read the checkpoint's size from the Hub.")
@calibration_option
@json_option
def estimate(
    words: tuple[str, ...],
    gpu: str | None,
    total: str | None,
    engine: str | None,
    version: str | None,
    cache: str | None,
    env: tuple[str, ...],
    source: Path | None,
    explain: bool,
    rules: bool,
    bits: int | None,
    kv_quote: str | None,
    fetch_headers: bool,
    calibration: Path | None,
    as_json: bool,
) -> None:
    """Predict where the memory will go, with no GPU and no weights.

    MODEL is a Hub id, a folder or a config file. A whole `vllm serve` line works too, and so
    do the flags of TGI's launcher with --engine tgi.
    """
    from profiler.cli import estimating
    from profiler.engines.vllm.serve_line import parse_serve_line
    from profiler.estimate import load_calibration

    if engine is None and any("text-generation-launcher" in word for word in words):
        engine = "tgi"
    if engine is not None and engine.strip().lower() == "tgi":
        from profiler.engines.tgi.sizing.line import respelled

        words = tuple(respelled(words))
    line = parse_serve_line(words)
    given = {
        "model": line.model,
        "gpu": gpu or total,
        "gpu_total_bytes": total,
        "engine": engine,
        "engine_version": version,
        "compile_cache": cache,
        "settings": line.settings,
        "extra_args": line.extra_args,
        "env": line.env | split_pairs(env, "--env takes NAME=VALUE"),
    }
    view = estimating.View(
        calibration=load_calibration(calibration),
        as_json=as_json,
        explain=explain,
        rules=estimating.RuleInputs(bits, kv_quote) if rules or bits or kv_quote else None,
        fetch_headers=fetch_headers,
    )
    fields = {name: value for name, value in given.items() if value}
    if source is not None:
        estimating.answer_file(source, fields, view)
    else:
        estimating.answer_one(fields, view)
