"""`kvscope report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import JsonOption, print_bytes, say, terminal_width
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.report.export import Format, render


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Results folders.")],
    form: Annotated[
        Format | None,
        typer.Option(
            "--format", case_sensitive=False, help="[default: by --out's suffix, or table]"
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file.")] = None,
    as_json: JsonOption = False,
) -> None:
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
