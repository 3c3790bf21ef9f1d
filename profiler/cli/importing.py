"""`kvscope import` and `kvscope attach`."""

from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from profiler.cli.options import (
    CalibrationFile,
    Details,
    EngineOverride,
    Gpu,
    Json,
    ModelOverride,
    Rules,
    SettingOverrides,
    VersionOverride,
    argument,
    overrides,
    path_option,
)
from profiler.cli.output import print_record, print_report, say, say_skipped
from profiler.core.errors import InputError
from profiler.core.units import counted, parse_seconds

if TYPE_CHECKING:
    from profiler.api.importing import ImportCounts
    from profiler.core.record import Moment, Record

_MOST_RECORDS_SHOWN = 500
_PROGRESS_EVERY_S = 10

_Out = Annotated[
    Path | None, path_option(metavar="DIR", help="Save the records in this results folder.")
]


def import_logs(
    logs: Annotated[list[Path], argument("LOG")],
    out: _Out = None,
    gpu: Gpu = None,
    model: ModelOverride = None,
    engine: EngineOverride = None,
    engine_version: VersionOverride = None,
    settings: SettingOverrides = None,
    calibration: CalibrationFile = None,
    details: Details = False,
    rules: Rules = False,
    as_json: Json = False,
) -> None:
    """Read vLLM or TGI logs for memory use and failed starts.

    LOG is a file, a .gz file, a folder, or - for stdin.
    """
    from profiler.api.importing import import_files

    given = overrides(gpu, model, engine, engine_version, settings, calibration)
    shown: deque[Record] = deque(maxlen=_MOST_RECORDS_SHOWN)
    counts = import_files(logs, out, given, print_record if as_json else shown.append, say_skipped)
    if shown:
        print_report(list(shown), details, rules)
    if counts.records:
        say(_summary(counts, len(shown), out))
    if counts.failed_files or not counts.records:
        failed = counts.failed_files or counts.files
        raise InputError(f"{failed} of {counts.files} files gave no record.")


def _summary(counts: "ImportCounts", shown: int, out: Path | None) -> str:
    parts = [f"Found {counted(counts.records, 'start-up')}."]
    if out is None:
        parts.append("Add --out DIR to keep the records.")
    else:
        known = counts.records - counts.new_records
        already = f"; it already had {known:,}" if known else ""
        parts.append(f"Added {counts.new_records:,} to {out}{already}.")
    if 0 < shown < counts.records:
        parts.append(f"The report covers the last {shown}.")
    return " ".join(parts)


def _seconds(text: str | float) -> float:
    try:
        seconds = parse_seconds(str(text))
    except ValueError as error:
        raise BadParameter(str(error)) from error
    if seconds < 0:
        raise BadParameter("it cannot be negative")
    return seconds


def attach(
    url: Annotated[str, argument("URL")],
    duration: Annotated[
        float, Option(parser=_seconds, metavar="TIME", help="How long to watch: seconds, or 5m.")
    ] = 30,
    interval: Annotated[
        float, Option(parser=_seconds, metavar="TIME", help="Seconds between readings.")
    ] = 1,
    out: _Out = None,
    gpus: Annotated[
        str | None,
        Option(metavar="LIST", help="The server's GPUs on this machine, if they are not detected."),
    ] = None,
    api_key_env: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The environment variable that holds the API key. "
            "[default: KVSCOPE_API_KEY, then VLLM_API_KEY]",
        ),
    ] = None,
    gpu: Gpu = None,
    model: ModelOverride = None,
    engine: EngineOverride = None,
    engine_version: VersionOverride = None,
    settings: SettingOverrides = None,
    calibration: CalibrationFile = None,
    details: Details = False,
    rules: Rules = False,
    as_json: Json = False,
) -> None:
    """Watch the KV cache of a running vLLM or TGI server.

    URL is the server's address.
    It only reads status pages, and sends no prompt. Ctrl-C ends the watch early.
    """
    from profiler.api.importing import watch_server
    from profiler.reporting.progress import show_moment

    next_report_s = 0.0

    def show_progress(moment: "Moment") -> None:
        nonlocal next_report_s
        if moment.time_s >= next_report_s:
            say(f"{moment.time_s:4.0f} of {duration:g} s  {show_moment(moment)}")
            next_report_s = moment.time_s + max(_PROGRESS_EVERY_S, duration / 100)

    record, was_interrupted = watch_server(
        url,
        out,
        overrides(gpu, model, engine, engine_version, settings, calibration),
        duration_s=duration,
        interval_s=interval,
        gpus=gpus,
        api_key_env=api_key_env,
        on_reading=show_progress,
    )
    if as_json:
        print_record(record)
    else:
        say(" ")
        print_report([record], details, rules)
    if was_interrupted:
        raise KeyboardInterrupt
