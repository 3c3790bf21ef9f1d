"""CSV files as spreadsheets save them, in any locale."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from profiler.core.errors import InputError

_DELIMITERS = ",;\t|"
_LARGEST_FILE = 2**24
_GROUPED = re.compile(r"\d{1,3}([.,'’ ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", re.ASCII)  # noqa: RUF001
_PLAIN = re.compile(r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d\d?)?", re.ASCII)


def read_sheet(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank or a comment, with its line. The first is the header."""
    lines = io.StringIO(_text(path), newline=None).readlines()
    content = [n for n, line in enumerate(lines) if line.strip().strip(_DELIMITERS + '" ')]
    content = [n for n in content if not lines[n].lstrip('" ').lower().startswith(("#", "sep="))]
    if not content:
        raise InputError(f"{path} is empty. It needs a header, and a row for each GPU or instance.")
    first = content[0]
    delimiter = max(_DELIMITERS, key=lines[first].count)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [" ".join(cell.split()) for cell in cells]
            if any(cells) and not cells[0].startswith("#"):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}:{first + reader.line_num}: {error}. Check the quotes.") from error


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or len(data) > _LARGEST_FILE:
        raise InputError(f"{path} is a workbook, or too large. Save the one sheet as CSV.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        return data.decode("cp1252", errors="replace")


def parse_number(text: str, least: float = 0) -> float:
    """Read `1.5`, `1,5`, `1,234.5` or `1.234,5`. Raises ValueError.

    `1,555` is a fraction unless that would put it below `least`, and then it has a thousands mark.
    """
    if _PLAIN.fullmatch(text) and (number := float(text.replace(",", "."))) >= least:
        return number
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if _PLAIN.fullmatch(text):
        return number
    raise ValueError(f"expected a number, got {text[:40]!r}")
