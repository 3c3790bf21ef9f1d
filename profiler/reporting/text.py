"""Values as text, escaping for each output format, and a stderr that may be closed."""

import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TextIO

from profiler.core.units import format_bytes

UNKNOWN = "-"


_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""Control characters, those that reorder text on a screen, and those that XML forbids."""
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LINKED_BY_GITHUB = re.compile(r"[@#](?=\w)|:(?=//)|(?<=www)\.")
"""GitHub links mentions, issue numbers and URLs even if escaped. A word joiner stops it."""
_LONGEST_LIST_SHOWN = 4


def printable(text: str) -> str:
    """A log or a scenario must not be able to move the terminal's cursor."""
    return _CONTROL.sub(" ", text)


def markdown_safe(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text))
    return _LINKED_BY_GITHUB.sub("\\g<0>\u2060", escaped)


def spreadsheet_safe(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def show_value(value: object, in_full: bool = False) -> str:
    if value is None:
        return "default"
    if isinstance(value, list | tuple) and value:
        if in_full or len(value) <= _LONGEST_LIST_SHOWN:
            return ",".join(map(_show_item, value))
        return f"{_show_item(value[0])}..{_show_item(value[-1])} ({len(value)})"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _show_item(item: object) -> str:
    return json.dumps(item, sort_keys=True) if isinstance(item, dict | list) else str(item)


def show_size(value: float | None) -> str:
    return UNKNOWN if value is None else format_bytes(value)


def show_number(value: float | None, pattern: str = ",") -> str:
    return UNKNOWN if value is None else format(value, pattern)


def show_seconds(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2f} s"


def show_figure(name: str, value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if name == "kv_bytes_per_token":
        return f"{value:,.0f} B"
    if name.endswith("_bytes"):
        return format_bytes(value)
    return f"{value:,.2f}" if name == "max_concurrency" else f"{value:,.0f}"


def show_error(error: float | None) -> str:
    if error is None:
        return UNKNOWN
    if error == 0:
        return "exact"
    return f"{error:+.2%}" if abs(error) >= 0.00005 else "<0.01%"


def show_ranges(numbers: Iterable[int]) -> str:
    """Write 1, 2, 3 and 5 as `1-3,5`."""
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def numbered_remarks(remarks: Iterable[tuple[int, str]]) -> list[str]:
    """Return each remark once, prefixed with the numbers of its runs."""
    runs_by_text = defaultdict(list)
    for number, text in remarks:
        runs_by_text[text].append(number)
    return [f"#{show_ranges(runs)}: {text}" for text, runs in runs_by_text.items()]


def discard(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, so that the flush at exit cannot change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Messages:
    """Writes to stderr, and ignores a closed pipe or terminal, which must not end a sweep."""

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            discard(sys.stderr)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
