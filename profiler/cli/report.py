"""`kvscope report`."""

import sys
from pathlib import Path

import click

from profiler.cli.output import PATH, check_writable, json_option, print_bytes, say, terminal_width
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.report.export import Format, render_sets


@click.command()
@click.argument("folders", type=PATH, nargs=-1, required=True, metavar="DIR...")
@click.option(
    "--format",
    "form",
    type=click.Choice(Format, case_sensitive=False),
    help="[default: by --out's suffix, or table]",
)
@click.option("--out", type=PATH, metavar="FILE", help="Write to this file.")
@click.option(
    "--history",
    type=click.Choice(["version", "date"]),
    help="The order of each figure's history. [default: date if a version recurs]",
)
@json_option
def report(
    folders: tuple[Path, ...],
    form: Format | None,
    out: Path | None,
    history: str | None,
    as_json: bool,
) -> None:
    """Show where the memory went, observed beside predicted.

    DIR is a results folder, a log, or a file of records or measurements.
    """
    from profiler.runner.gather import gather

    if as_json and form is not None:
        raise InputError("--json prints whole records and --format a report. Give one of them.")
    check_writable(out, *folders)
    form = form or (out and Format.of_file(out)) or Format.TABLE
    if form in (Format.PARQUET, Format.HTML) and out is None and sys.stdout.isatty():
        raise InputError(f"That format is not for a terminal. Add --out FILE.{form}.")

    gathered = gather(folders)
    if not gathered.found:
        raise InputError("\n".join([*gathered.damage, "No record could be read."]))
    for problem in gathered.damage:
        say(f"Skipped: {problem}")
    if as_json:
        content = "".join(record.model_dump_json() + "\n" for record in gathered.records).encode()
    else:
        width = 80 if out else terminal_width()
        content = render_sets(gathered.found, form, width, history, gathered.damage)
    if out is None:
        print_bytes(content)
    else:
        write_atomically(out, content)
        say(f"Wrote {out}")
