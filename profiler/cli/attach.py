"""`kvscope attach`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profiler.cli.hints import hint_options, read_hints
from profiler.cli.output import PATH, json_option, print_bytes, print_json, say, terminal_width
from profiler.core.units import parse_seconds

if TYPE_CHECKING:
    from profiler.core.watch import Moment

_PROGRESS_EVERY_S = 10


def _seconds(text: str) -> float:
    if (seconds := parse_seconds(text)) < 0:
        raise ValueError("it cannot be negative")
    return seconds


@click.command()
@click.argument("url")
@click.option("--duration", type=_seconds, default="30s", metavar="TIME", help="[default: 30s]")
@click.option("--interval", type=_seconds, default="1s", metavar="TIME", help="[default: 1s]")
@click.option("--out", type=PATH, metavar="DIR", help="Keep the record in this folder.")
@click.option("--gpus", metavar="LIST", help="The server's GPUs here, if they are not found.")
@click.option(
    "--api-key-env",
    metavar="NAME",
    help="The variable that holds the key. [default: KVSCOPE_API_KEY, then VLLM_API_KEY]",
)
@hint_options
@json_option
def attach(
    url: str,
    duration: float,
    interval: float,
    out: Path | None,
    gpus: str | None,
    api_key_env: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Watch a running vLLM or TGI: its capacity, KV in use and preemptions.

    It only reads status pages, and sends no prompt. Ctrl-C ends the watch early.
    """
    from profiler.report.export import Format, render
    from profiler.report.watch import show_moment
    from profiler.runner.attach import Vigil, attach
    from profiler.store import ResultsFolder

    next_report_s = 0.0

    def show_progress(moment: "Moment") -> None:
        nonlocal next_report_s
        if moment.time_s >= next_report_s:
            say(f"{moment.time_s:4.0f} of {duration:g} s  {show_moment(moment)}")
            next_report_s = moment.time_s + max(_PROGRESS_EVERY_S, duration / 100)

    vigil = Vigil(url, duration, interval, gpus, api_key_env)
    results = ResultsFolder(out) if out else None
    record, was_interrupted = attach(vigil, read_hints(**options), results, show_progress)
    if as_json:
        print_json(record.model_dump(mode="json"))
    else:
        say(" ")
        print_bytes(render([record], Format.TABLE, terminal_width()))
    if was_interrupted:
        raise KeyboardInterrupt
