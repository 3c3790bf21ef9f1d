"""`kvscope report` and `kvscope compare`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from profiler.cli.options import (
    CalibrationFile,
    Details,
    EngineOverride,
    Gpu,
    Json,
    MaxLoss,
    ModelOverride,
    Rules,
    SettingOverrides,
    Thresholds,
    VersionOverride,
    argument,
    overrides,
    path_option,
    split_thresholds,
)
from profiler.cli.output import print_unfiltered, say, say_skipped, terminal_width
from profiler.core.errors import GateError, InputError
from profiler.reporting.export import Format, GateFormat

_FORMAT = Option(
    "--format",
    case_sensitive=False,
    help="The output format. [default: from the suffix of --out, or table]",
)


def report(
    folders: Annotated[
        list[Path],
        argument("DIR"),
    ],
    form: Annotated[Format | None, _FORMAT] = None,
    out: Annotated[Path | None, path_option(metavar="FILE", help="Write to this file.")] = None,
    history: Annotated[
        Literal["version", "date"] | None,
        Option(
            help="How to order each figure's history. "
            "[default: date if a version was measured more than once, or version]"
        ),
    ] = None,
    by_workload: Annotated[
        bool,
        Option("--by-workload", help="In CSV, JSON and Parquet, write a row for each workload."),
    ] = False,
    details: Details = False,
    rules: Rules = False,
    as_json: Json = False,
) -> None:
    """Show where the memory went, observed and predicted.

    DIR is a results folder, a log, or a file of records or measurements.
    """
    from profiler.api import reports

    if as_json and form is not None:
        raise InputError("--json prints whole records and --format a report. Give one of them.")
    form = form or (out and Format.of_file(out)) or Format.TABLE
    if by_workload and (as_json or not form.holds_a_frame):
        raise InputError(
            "--by-workload needs the format csv, json or parquet, as in --out workloads.csv. "
            "The other formats always show each workload."
        )
    if form in (Format.PARQUET, Format.HTML) and out is None and sys.stdout.isatty():
        raise InputError(f"A terminal cannot show that format. Add --out FILE.{form}.")
    content = reports.report(
        folders,
        None if as_json else form,
        out,
        width=80 if out else terminal_width(),
        history=history,
        by_workload=by_workload,
        details=details or bool(history),
        rules=rules,
        on_skip=say_skipped,
    )
    if out:
        say(f"Wrote {out}")
    else:
        print_unfiltered(content)


def compare(
    base: Annotated[Path, argument("BASE")],
    new: Annotated[Path | None, argument("NEW")] = None,
    max_loss: MaxLoss = None,
    thresholds: Thresholds = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Pair runs even if they differ in this key. Repeatable."),
    ] = None,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Pass even if some runs of BASE are not in NEW.")
    ] = False,
    form: Annotated[GateFormat | None, _FORMAT] = None,
    out: Annotated[
        Path | None, path_option(metavar="FILE", help="Write to this file, and print the table.")
    ] = None,
    gpu: Gpu = None,
    model: ModelOverride = None,
    engine: EngineOverride = None,
    engine_version: VersionOverride = None,
    settings: SettingOverrides = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Show how KV capacity changed and why. Exits 1 on a regression.

    BASE is the baseline and NEW is compared with it. Each is a results folder or a log.
    DIR@0.34.0 selects one engine version from a folder. With only BASE, its last two engine
    versions are compared.
    """
    from profiler.api import reports
    from profiler.reporting.gate import render_gate, verdict_line

    if as_json and form and not out:
        raise InputError("--json and --format both print. Give one of them, or add --out FILE.")
    default = GateFormat.JSON if as_json else GateFormat.TABLE
    gate = reports.compare(
        base,
        new,
        overrides(gpu, model, engine, engine_version, settings, calibration),
        max_loss=max_loss,
        thresholds=split_thresholds(thresholds),
        ignored=ignore or (),
        allow_missing=allow_missing,
        out=out,
        out_format=form or (out and GateFormat.of_file(out)) or default,
    )
    if out:
        say(f"Wrote {out}")
    printed = form if form and not out else default
    print_unfiltered(render_gate(gate, printed, terminal_width()))
    if printed is not GateFormat.TABLE:
        say("\n".join([*gate.damage, verdict_line(gate)]))
    if not gate.passes:
        raise GateError
