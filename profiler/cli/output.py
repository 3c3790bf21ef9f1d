"""Data goes to stdout, and everything else to stderr."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from profiler.core.errors import InputError
from profiler.report.streams import Messages, discard
from profiler.report.text import printable

PATH = click.Path(path_type=Path, readable=False)
"""Unchecked, since the code that opens a path knows best what to say about it."""

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object per line."
)
calibration_option = click.option(
    "--calibration", type=PATH, metavar="FILE", help="Constants from `kvscope calibrate`."
)


def say(text: str) -> None:
    Messages().write("".join(f"{printable(line)}\n" for line in text.splitlines()))


def print_json(data: object) -> None:
    print(json.dumps(data), flush=True)


def print_bytes(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80)


def print_result(data: bytes) -> None:
    """A reader that leaves early must not turn a failed gate into exit code 0."""
    try:
        print_bytes(data)
    except BrokenPipeError:
        discard(sys.stdout)


def check_writable(out: Path | None, *inputs: Path | None) -> None:
    from profiler.store import is_stored_file

    if out is None:
        return
    if out.is_dir() or not out.parent.is_dir() or is_stored_file(out):
        raise InputError(
            f"Cannot write to {out}. Give a file in a folder that exists, "
            "outside the runs' own folders."
        )
    if out.exists() and any(each and each.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"{out} is an input, and would be lost. Name another file.")


def split_pairs(pairs: Sequence[str], usage: str) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"{usage}; got '{bad[0]}'.")
    return dict(pair.split("=", 1) for pair in pairs)
