"""Data goes to stdout, and everything else to stderr."""

import json
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from profiler.report.text import printable

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
CalibrationOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Constants from `kvscope calibrate`.")
]


def say(text: str) -> None:
    print("\n".join(map(printable, text.splitlines())), file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data), flush=True)


def print_bytes(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80)
