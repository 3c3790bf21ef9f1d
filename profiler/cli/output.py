"""Data goes to stdout, and everything else to stderr. Both pass through the filter for secrets."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from profiler.core.redaction import Redactor, map_strings
from profiler.core.typography import with_plain_dashes
from profiler.reporting.export import Format, render
from profiler.reporting.layout import Section, to_text
from profiler.reporting.text import Messages, discard, printable

if TYPE_CHECKING:
    from profiler.core.record import Record


def without_secrets(text: str) -> str:
    return _filter(tuple(sys.argv[1:]))(text)


@lru_cache(maxsize=1)
def _filter(args: tuple[str, ...]) -> Callable[[str], str]:
    """It knows this command's own secrets, which a message may quote with no name beside them."""
    words = [with_plain_dashes(word.strip("'\"")) for arg in args for word in arg.split()]
    return lru_cache(4096)(Redactor({}, words, inherited=os.environ, hides_home=False).text)


def say(text: str) -> None:
    lines = without_secrets(text).splitlines()
    Messages().write("".join(f"{printable(line)}\n" for line in lines))


def say_skipped(reason: str) -> None:
    say(f"Skipped: {reason}")


def print_text(text: str, end: str = "\n") -> None:
    print_unfiltered(without_secrets(text) + end)


def print_json(data: object) -> None:
    print_unfiltered(json.dumps(map_strings(without_secrets, data)) + "\n")


def print_record(record: "Record") -> None:
    print_unfiltered(json.dumps(record.model_dump(mode="json")) + "\n")


def print_report(records: "Sequence[Record]", details: bool = False, rules: bool = False) -> None:
    print_unfiltered(render(records, Format.TABLE, terminal_width(), details, rules))


def print_sections(sections: Sequence[Section], end: str = "") -> None:
    print_text(to_text(sections, terminal_width()), end)


def print_unfiltered(data: str | bytes) -> None:
    """For records, which are filtered when built or read, and for scripts that refuse a secret.

    If nobody reads any more, the command still finishes its work and exits with its own code.
    """
    try:
        if isinstance(data, str):
            sys.stdout.write(data)
        else:
            sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, ConnectionError):
            raise


def terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80)


@contextmanager
def explain_resuming(out: Path) -> Iterator[None]:
    """Say how to resume if Ctrl-C interrupts a sweep."""
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted. The finished runs are in {out}; the same command resumes.")
        raise
