"""Data goes to stdout, and everything else to stderr."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from profiler.report.export import Format, render
from profiler.report.layout import Section, to_text
from profiler.report.text import Messages, discard, printable

if TYPE_CHECKING:
    from profiler.core.record import Record


def say(text: str) -> None:
    Messages().write("".join(f"{printable(line)}\n" for line in text.splitlines()))


def say_skipped(reason: str) -> None:
    say(f"Skipped: {reason}")


def print_json(data: object) -> None:
    print(json.dumps(data), flush=True)


def print_record(record: "Record") -> None:
    print_json(record.model_dump(mode="json"))


def print_report(records: "Sequence[Record]") -> None:
    print_bytes(render(records, Format.TABLE, terminal_width()))


def print_sections(sections: Sequence[Section], end: str = "") -> None:
    print(to_text(sections, terminal_width()), end=end)


def print_bytes(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80)


@contextmanager
def explain_resuming(out: Path) -> Iterator[None]:
    """Say how to resume if Ctrl-C or a closed pipe interrupts a sweep."""
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if isinstance(error, BrokenPipeError):
            discard(sys.stdout)
        say(f"Interrupted. The finished runs are in {out}; the same command resumes.")
        raise KeyboardInterrupt from error
