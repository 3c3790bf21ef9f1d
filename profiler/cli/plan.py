"""`kvscope plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profiler.cli.output import (
    PATH,
    calibration_option,
    json_option,
    print_json,
    say,
    split_pairs,
    terminal_width,
)
from profiler.core.errors import InputError

if TYPE_CHECKING:
    from profiler.analysis.plan import Plan
    from profiler.core.request import Request

_ENGINE_OF_TARGET = {"vllm": "vllm", "tgi": "tgi", "sagemaker": "tgi", "scenario": None}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="MODEL [vllm serve flags]")
@click.option(
    "--context", metavar="N", help="Tokens in a request, as in 128k. [default: the model's]"
)
@click.option("--concurrency", default="1", metavar="N", help="Such requests at once. [default: 1]")
@click.option(
    "--gpu", "gpus", multiple=True, metavar="NAME", help="GPUs you have: h100, 2xl40s, ..."
)
@click.option(
    "--instance", "instances", multiple=True, metavar="NAME", help="Only these: g6e, p*, ..."
)
@click.option(
    "--hardware", "files", multiple=True, type=PATH, metavar="CSV", help="Your own catalogue."
)
@click.option("--allow-fp8-kv", is_flag=True, help="Use an FP8 KV cache where it is needed.")
@click.option("--allow-quantized", is_flag=True, help="Use 8-bit weights where they are needed.")
@click.option(
    "--min-tokens-per-second",
    "speed",
    type=click.FloatRange(min=0, max=1e9, min_open=True),
    metavar="N",
    help="For each request. It drops options whose bound is lower.",
)
@click.option("--engine", metavar="NAME", help="vllm or tgi.  [default: vllm, or --emit's]")
@click.option("--engine-version", metavar="VERSION", help="[default: the newest]")
@click.option("--compile-cache", metavar="cold|warm", help="[default: a first start]")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable of the engine's.")
@click.option("--kv-quote", metavar="SIZE/TOKENS", help="For the KV rule, as in 14GB/32k.")
@click.option(
    "--emit",
    "target",
    type=click.Choice(list(_ENGINE_OF_TARGET), case_sensitive=False),
    help="Print the first option's deployment, or a scenario that verifies it.",
)
@calibration_option
@json_option
def plan(
    words: tuple[str, ...],
    context: str | None,
    concurrency: str,
    gpus: tuple[str, ...],
    instances: tuple[str, ...],
    files: tuple[Path, ...],
    allow_fp8_kv: bool,
    allow_quantized: bool,
    speed: float | None,
    kv_quote: str | None,
    target: str | None,
    calibration: Path | None,
    as_json: bool,
    **engine_options: Any,
) -> None:
    """Say what to rent, and with which flags. Flags that you give are kept."""
    from profiler.analysis.plan import ask, make_plan
    from profiler.analysis.plan.asking import offers_for
    from profiler.estimate import load_calibration
    from profiler.estimate.rules import quoted_bytes_per_token
    from profiler.report.layout import to_text
    from profiler.report.plan import plan_sections

    if target and as_json:
        raise InputError("--emit and --json both print. Give one of them.")
    request = _request(words, target, **engine_options)
    question = ask(request, context, concurrency, load_calibration(calibration))._replace(
        allows_fp8_kv=allow_fp8_kv, allows_quantized=allow_quantized, min_tokens_per_s=speed
    )
    offers, notes = offers_for(gpus, instances, files)
    say("\n".join(notes))
    if target == "sagemaker":
        from profiler.report.emit.sagemaker import on_sagemaker

        offers = on_sagemaker(offers)
    answer = make_plan(question, offers, quoted_bytes_per_token(kv_quote) if kv_quote else None)
    if not (target or as_json):
        print(to_text(plan_sections(answer), terminal_width()), end="")
    elif not answer.options:
        say(to_text(plan_sections(answer), terminal_width()))
    if as_json:
        for option in answer.options:
            print_json(option.to_dict())
    if target:
        _emit(target, answer)


def _request(
    words: tuple[str, ...],
    target: str | None,
    engine: str | None,
    env: tuple[str, ...],
    **rest: Any,
) -> "Request":
    from difflib import get_close_matches

    from profiler.engines.vllm.serve_line import parse_serve_line
    from profiler.estimate import read_request

    needed = _ENGINE_OF_TARGET.get(target or "")
    engine = engine.strip().lower() if engine else needed
    if needed not in (None, engine):
        raise InputError(f"--emit {target} is for {needed}. Leave out --engine.")
    if engine == "tgi":
        from profiler.engines.tgi.sizing.line import respelled

        words = tuple(respelled(words))
    line = parse_serve_line(words)
    own = [name for each in plan.params for name in each.opts if name.startswith("--")]
    for flag in line.extra_args:  # any other flag is the engine's, so a typo would pass for one
        if flag.startswith("--") and (near := get_close_matches(flag, own, 1, 0.8)):
            raise InputError(f"Unknown option {flag}. Did you mean '{near[0]}'?")
    if not line.model:
        raise InputError("Name a model, as in: kvscope plan Qwen/Qwen3-32B --context 32k")
    fields = {"model": line.model, "gpu": "", "engine": engine, "settings": line.settings, **rest}
    variables = line.env | split_pairs(env, "--env takes NAME=VALUE")
    return read_request(fields | {"env": variables, "extra_args": line.extra_args})


def _emit(target: str, answer: "Plan") -> None:
    from profiler.report.emit import emit

    if not answer.options:
        raise InputError("There is nothing to emit. Ease the question as above.")
    option = answer.options[0]
    text = emit(target, answer.question, option)
    warnings = option.prediction.warnings if option.prediction else ()
    say(
        "\n".join(
            [f"This is for {option.offer.title}; --instance or --gpu picks another.", *warnings]
        )
    )
    print(text, end="")
