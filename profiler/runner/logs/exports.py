"""Turns what a log console exports into the plain log: JSON, CSV, or the newest line first."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice, pairwise
from statistics import mode
from typing import Any, NamedTuple

from profiler.core.errors import InputError
from profiler.core.files import LARGEST_DOCUMENT
from profiler.core.units import MIB
from profiler.engines.base.log_format import LogFormat, StartupStep
from profiler.engines.base.log_lines import message_of

_JSON_OPENING = re.compile(r'\s*(?:\{\s*"|\[\s*[{\["])')
_NEXT_VALUE = re.compile(r"[^\s,]")
_SEVERAL_MESSAGES = re.compile(r'(?:(?:INFO|ERROR) .{1,2000}?"[,}\]].{0,2000}?){3}')
_CLOCK = re.compile(r"\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{3})?")
_TIME_FIELD = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S{0,17}|\d{10,19}")
_COLUMN_NAME = re.compile(r"(?:[A-Za-z_@][\w@. ()/-]{0,80})?")
_LINES_FOR_ORDER = 2000
_ROWS_FOR_TABLE = 20
_MOST_TITLE_ROWS = 4
_UNPACK = "jq -r '.. | strings' FILE | kvscope import -"


class _Entry(NamedTuple):
    """One message of an export, which may have several lines."""

    text: str
    time: str | None = None


def plain_blocks(blocks: Iterator[str], name: str, formats: Sequence[LogFormat]) -> Iterator[str]:
    """A plain log passes through unread. Raises InputError for an export that cannot be read."""
    head = list(islice(blocks, 2))  # a last line with no newline is a block of its own
    first, blocks = "".join(head), chain(head, blocks)
    opening = first[: first.find("\n")]
    is_json = bool(_JSON_OPENING.match(first)) and not _is_json_record(opening)
    delimiter = None if is_json else _csv_delimiter(first)
    if not (is_json or delimiter or _is_newest_first(_first_lines(first), formats)):
        return blocks
    command = _UNPACK if is_json else None if delimiter else "tac FILE | kvscope import -"
    text = _whole(blocks, name, command)
    if is_json:
        streams = _json_streams(text, name)
    elif delimiter:
        streams = [_csv_entries(text, delimiter, name)]
    else:
        streams = [list(map(_Entry, text.splitlines()))]
    return iter(["".join(f"{entry.text}\n" for entry in _oldest_first(streams, formats))])


def _whole(blocks: Iterator[str], name: str, command: str | None) -> str:
    text = io.StringIO()
    for block in blocks:
        if text.write(block) and text.tell() > LARGEST_DOCUMENT:
            raise InputError(
                f"{name} is JSON, CSV or has its newest line first, and such a log is read only "
                f"up to {LARGEST_DOCUMENT // MIB} MiB. Export a shorter time"
                + (f", or convert it: {command}" if command else ".")
            )
    return text.getvalue()


def _is_json_record(line: str) -> bool:
    """JSON lines need no conversion."""
    try:
        record = json.loads(line)
        is_record = isinstance(record, dict) and message_of(record) is not None
        return is_record and not any(map(_is_log, _streams_in(record)))
    except (ValueError, RecursionError):
        return False


def _json_streams(text: str, name: str) -> list[list[_Entry]]:
    decoder, position, values = json.JSONDecoder(), 0, []
    try:
        while following := _NEXT_VALUE.search(text, position):
            value, position = decoder.raw_decode(text, following.start())
            values.append(value)
        return list(_streams_in(values))
    except (ValueError, RecursionError) as error:
        if _SEVERAL_MESSAGES.search(text, 0, MIB):
            raise InputError(
                f"{name} is JSON that is cut off or damaged. Export it again; `jq . FILE` shows "
                "where it breaks."
            ) from error
    return [list(map(_Entry, text.splitlines()))]  # each line still holds at most one message


def _streams_in(value: Any) -> Iterator[list[_Entry]]:
    """Yield each list of messages. An export may have one for each pod, or for stderr."""
    items = list(value.values()) if isinstance(value, dict) else value
    entries = []
    for item in items:
        inner = list(_streams_in(item)) if isinstance(item, dict | list) else []
        if not any(map(_is_log, inner)) and (entry := _entry_of(item)):
            entries.append(entry)
        else:
            yield from inner
    if entries:
        yield entries


def _is_log(stream: list[_Entry]) -> bool:
    """As against the labels of one message. What holds a log is no message, whatever its keys."""
    return len(stream) > 1 and all(entry.time for entry in stream)


def _entry_of(item: Any) -> _Entry | None:
    """A message is a log record, a text, or a row of values whose longest text it is."""
    if isinstance(item, str):
        return _Entry(item.rstrip("\n"))
    if not isinstance(item, dict | list):
        return None
    fields = _fields(item)
    time = _time_in(fields.values())
    if message_of(fields) is not None:
        is_record = isinstance(item, dict) and message_of(item) is not None
        return _Entry(json.dumps(item if is_record else fields), time)
    texts = [each for each in fields.values() if _is_text(each) and each != time]
    listed = chain.from_iterable(each for each in fields.values() if isinstance(each, list))
    if (
        time
        and texts
        and not any(_is_text(each) or isinstance(each, dict | list) for each in listed)
    ):
        return _Entry(max(texts, key=len).rstrip("\n"), time)
    return None


def _fields(item: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """The values of a row, or of a record and the objects in it."""
    if isinstance(item, list):  # a cell may be an object that has the column's name and a value
        cells = (each.get("value", [each]) if isinstance(each, dict) else each for each in item)
        return {str(column): cell for column, cell in enumerate(cells)}
    fields = {name: value for name, value in item.items() if not isinstance(value, dict)}
    for inner in (each for each in item.values() if isinstance(each, dict)):
        fields |= {name: value for name, value in _fields(inner).items() if name not in fields}
    return fields


def _is_text(value: object) -> bool:
    return isinstance(value, str) and " " in value


def _time_in(values: Iterable[object]) -> str | None:
    texts = (str(each) for each in values if not isinstance(each, list))
    return next(filter(_TIME_FIELD.fullmatch, texts), None)


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(LARGEST_DOCUMENT)
    return filter(any, csv.reader(io.StringIO(text), delimiter=delimiter))


def _csv_delimiter(block: str) -> str | None:
    """A table has a row of names, perhaps under a title, and then rows that are as wide."""
    for delimiter in ",;\t":
        with suppress(csv.Error):
            rows = list(islice(_rows(block, delimiter), _ROWS_FOR_TABLE))
            for at, names in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
                is_header = len(names) > 1 and all(_COLUMN_NAME.fullmatch(n.strip()) for n in names)
                are_as_wide = [len(row) == len(names) for row in rows[at + 1 :]]
                if is_header and sum(are_as_wide) > 0.75 * len(are_as_wide):
                    return delimiter
    return None


def _csv_entries(text: str, delimiter: str, name: str) -> list[_Entry]:
    """The messages are in the column with the most words, whatever a console calls it."""
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{name} is CSV that cannot be read: {error}. Export it again.") from error
    width = mode(map(len, rows))
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    words = [sum(cell.count(" ") for cell in column) for column in columns]
    column = words.index(max(words))

    def message_in(row: list[str]) -> str:
        if len(row) != width:
            return delimiter.join(row)
        return row[column] or max(row, key=lambda cell: cell.count(" "))

    _, *below_header = dropwhile(lambda row: len(row) != width, rows)
    return [_Entry(message_in(row).rstrip("\n"), _time_in(row)) for row in below_header]


def _oldest_first(streams: list[list[_Entry]], formats: Sequence[LogFormat]) -> list[_Entry]:
    ordered = [_in_order(stream, formats) for stream in streams]
    timed = [stream for stream in ordered if all(entry.time for entry in stream)]
    # Streams that each hold a start are different servers. Otherwise they are one server's.
    steps = (set(_steps([each.text for each in stream], formats)) for stream in timed)
    uses = Counter(step for each in steps for step in each if step <= StartupStep.ENGINE)
    has_all = sum(map(len, timed)) > sum(map(len, ordered)) / 2  # the rest is about the query
    if has_all and max(uses.values(), default=0) <= 1:
        merged = sorted(chain(*timed), key=lambda entry: entry.time or "")
        return merged if len(timed) > 1 else timed[0]
    return list(chain(*ordered))


def _in_order(stream: list[_Entry], formats: Sequence[LogFormat]) -> list[_Entry]:
    sample = stream[:_LINES_FOR_ORDER]
    times = [entry.time for entry in sample if entry.time]
    is_reversed = _is_newest_first([entry.text for entry in sample], formats, times)
    return stream[::-1] if is_reversed else stream


def _first_lines(block: str) -> list[str]:
    return block.split("\n", _LINES_FOR_ORDER)[:-1]


def _steps(lines: Sequence[str], formats: Sequence[LogFormat]) -> list[StartupStep]:
    steps = {rule.keyword: rule.step for each in formats for rule in each.rules if rule.step}
    keyword = re.compile("|".join(map(re.escape, steps)))
    return [steps[found[0]] for line in lines if (found := keyword.search(line, 0, 2000))]


def _is_newest_first(
    lines: Sequence[str], formats: Sequence[LogFormat], times: Sequence[str] = ()
) -> bool:
    """Times, the steps of a start and tracebacks each show which way a log runs."""
    # A line of JSON that has only a time has the collector's, which may be in another zone.
    messages = (line for line in lines if line.strip().count(" ") > 2)
    clocks = [found[0] for line in messages if (found := _CLOCK.search(line, 0, 2000))]
    steps = _steps(lines, formats)
    if len(set(steps)) > 1 and steps == sorted(steps):
        return False  # only the ranks' lines can be out of order
    sequences: tuple[Sequence[Any], ...] = (times or clocks, steps)
    pairs = [pair for each in sequences for pair in pairwise(each)]
    forward, back = sum(a < b for a, b in pairs), sum(a > b for a, b in pairs)
    is_header = [
        "Traceback (most" in line for line in lines if "Traceback (most" in line or ", in " in line
    ]
    if is_header and is_header[-1] and not is_header[0]:
        back += 2
    return back >= 2 and back > 2 * forward
