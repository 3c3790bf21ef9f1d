"""`kvscope import`."""

from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profiler.cli.hints import hint_options, read_hints
from profiler.cli.output import PATH, json_option, print_bytes, print_json, say, terminal_width
from profiler.core.errors import InputError
from profiler.core.units import counted

if TYPE_CHECKING:
    from profiler.core.record import Record

_MOST_SHOWN = 500


@click.command("import")
@click.argument("logs", type=PATH, nargs=-1, required=True, metavar="LOG...")
@click.option("--out", type=PATH, metavar="DIR", help="Keep the records in this folder.")
@hint_options
@json_option
def import_logs(logs: tuple[Path, ...], out: Path | None, as_json: bool, **options: Any) -> None:
    """Read logs of vLLM or TGI, and say where the memory went or why the start failed.

    LOG is a file, a .gz file, a folder, or - for stdin.
    """
    from profiler.report.export import Format, render
    from profiler.runner.importing import find_logs, import_log
    from profiler.store import ResultsFolder

    files, hints = find_logs(logs), read_hints(**options)
    results = ResultsFolder(out) if out else None
    shown: deque[Record] = deque(maxlen=_MOST_SHOWN)
    counts: Counter[str] = Counter()
    for log in files:
        try:
            for record, is_new in import_log(log, results, hints):
                counts["new" if is_new else "known"] += 1
                if as_json:
                    print_json(record.model_dump(mode="json"))
                else:
                    shown.append(record)
        except InputError as error:
            if len(files) == 1:
                raise
            counts["faulty" if log.was_named else "passed over"] += 1
            say(f"Skipped: {error}")
    found = counts["new"] + counts["known"]
    if found:
        say(_summary(found, counts["known"], len(shown), out))
    if shown:
        print_bytes(render(list(shown), Format.TABLE, terminal_width()))
    if counts["faulty"] or not found:
        raise InputError(f"{counts['faulty'] or len(files)} of {len(files)} files gave no record.")


def _summary(found: int, known: int, shown: int, out: Path | None) -> str:
    parts = [f"Found {counted(found, 'start-up')}."]
    if out is None:
        parts.append("Add --out DIR to keep the records.")
    else:
        parts.append(f"{out} has {found - known:,} more{f', and had {known:,}' if known else ''}.")
    if 0 < shown < found:
        parts.append(f"The last {shown} are shown.")
    return " ".join(parts) + "\n" * bool(shown)
