"""Data goes to stdout, and everything else to stderr."""

import json
import shutil
import sys
from pathlib import Path

import click

from profiler.report.streams import Messages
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
