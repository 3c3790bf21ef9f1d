"""`kvscope report`."""

import sys
from pathlib import Path

import click

from profiler.cli.output import PATH, json_option, print_bytes, say, terminal_width
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.report.export import Format, render


@click.command()
@click.argument("folders", type=PATH, nargs=-1, required=True, metavar="DIR...")
@click.option(
    "--format",
    "form",
    type=click.Choice(Format, case_sensitive=False),
    help="[default: by --out's suffix, or table]",
)
@click.option("--out", type=PATH, metavar="FILE", help="Write to this file.")
@json_option
def report(folders: tuple[Path, ...], form: Format | None, out: Path | None, as_json: bool) -> None:
    """Show where the memory went, observed beside predicted."""
    from profiler.store import is_stored_file, read_records

    if as_json and form is not None:
        raise InputError("--json prints whole records and --format a report. Give one of them.")
    if out is not None and (out.is_dir() or not out.parent.is_dir() or is_stored_file(out)):
        raise InputError(
            f"Cannot write the report to {out}. Give --out a file in a folder that exists, "
            "outside the runs' own folders."
        )
    form = form or (out and Format.of_file(out)) or Format.TABLE
    if form is Format.PARQUET and out is None and sys.stdout.isatty():
        raise InputError("Parquet is binary. Add --out FILE.parquet.")

    records, problems = read_records(folders)
    for problem in problems:
        say(f"Skipped: {problem}")
    if as_json:
        content = "".join(record.model_dump_json() + "\n" for record in records).encode()
    else:
        content = render(records, form, 80 if out else terminal_width())
    if out is None:
        print_bytes(content)
    else:
        write_atomically(out, content)
        say(f"Wrote {out}")
