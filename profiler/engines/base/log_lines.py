"""Strips colours, JSON and prefixes from a line of a log."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from profiler.engines.base.log_format import LogFormat

LONGEST_LINE = 100_000
_PREFIX_WITHIN = 400

# Terminals, syslog and web pages each spell the escape character their own way, or drop it.
_COLOUR = re.compile(
    r"\x1b\[[0-9;?]{0,20}[A-Za-z]|(?:#033|\^\[|\\x1b|\\u001b|\ufffd)?\[[0-9;]{1,20}m"
)
_PROCESS = re.compile(
    r"[(\[](?P<name>[^\s()\[\]]{1,100}(?: rank=\d{1,4})?) pid=(?P<pid>\d{1,10})"
    r"(?P<host>, ip=[^)]{1,60})?[)\]] ?"
)
_SOURCE = re.compile(
    r"(?:\d{4}-\S{1,40} )?(?:"
    r"(?P<compose>[A-Za-z][\w.-]{0,100}) +\|"
    r"|\[(?!rank|[A-Z]+\]|std(?:out|err))(?P<bracket>[A-Za-z][^\s\]]{0,200})\] "
    r"|(?P<file>[\w./-]{1,200}\.(?:log|out|txt))[:-])"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?Z")
_MESSAGE_KEYS = ("log", "message", "MESSAGE", "textPayload", "msg", "line", "body")
_INNER_KEYS = ("fields", "jsonPayload", "record")
_JSON_MEMBER = re.compile(rf'\s*"(?:{"|".join(_MESSAGE_KEYS)})": ?"')
_LINE_OF_TRACEBACK = re.compile(r'(?:\[rank\d+\]:)? *(?:File "|[\w.]{0,80}(?:Error|Exception): )')


class LogLine(NamedTuple):
    text: str
    """The whole line, without colours."""
    message: str
    """What follows the known prefixes."""
    engine: str | None = None
    """The engine whose prefix or process tag the line has."""
    level: str | None = None
    source: str | None = None
    """The container, pod or actor, in a log that collects several."""
    process: str | None = None
    pid: str | None = None
    clock: str | None = None
    """The time in the engine's prefix, if that has no year."""
    has_engine_prefix: bool = False

    @property
    def utc_time(self) -> str | None:
        found = _DATE.search(self.text, 0, _PREFIX_WITHIN)
        return found and found[0]

    @property
    def engine_time(self) -> str | None:
        """The time on a line that has the engine's own prefix."""
        return self.clock or (self.utc_time if self.has_engine_prefix else None)


def parse_line(
    line: str, formats: Sequence[LogFormat], redact: Callable[[str], str] = str
) -> list[LogLine]:
    """The result has several lines where a JSON record holds a traceback."""
    return [
        _split_prefixes(redact(_COLOUR.sub("", text).replace("\xa0", " ")), level, formats)
        for text, level in _unpacked(line[:LONGEST_LINE].rstrip("\r\n"), None, formats, depth=3)
    ]


def _unpacked(
    line: str, level: str | None, formats: Sequence[LogFormat], depth: int
) -> Iterator[tuple[str, str | None]]:
    """A JSON record of Docker's may hold a JSON record of the engine's."""
    record = _from_json(line, formats) if '"' in line and depth else None
    if record is None:
        yield line, level
        return
    for each in record[0]:
        yield from _unpacked(each, record[1], formats, depth - 1)


def _split_prefixes(text: str, level: str | None, formats: Sequence[LogFormat]) -> LogLine:
    source = _SOURCE.match(text)
    label = source and source[source.lastgroup or 0]
    engine = process = pid = clock = prefix = None
    start = 0
    for tag in _PROCESS.finditer(text, 0, _PREFIX_WITHIN):
        start = tag.end()
        if owner := _engine_of_process(tag["name"], formats):
            engine, process, pid = owner, tag["name"], tag["pid"] + (tag["host"] or "")
        else:
            label = label or tag[0].strip()
    for each in formats:
        if prefix := each.prefix and each.prefix.search(text, 0, _PREFIX_WITHIN):
            engine, level, start = each.engine, prefix["level"], max(start, prefix.end())
            clock = prefix.groupdict().get("clock")
            break
    return LogLine(text, text[start:], engine, level, label, process, pid, clock, bool(prefix))


def _engine_of_process(name: str, formats: Sequence[LogFormat]) -> str | None:
    owners = (each for each in formats if each.process_names and each.process_names.match(name))
    return next((each.engine for each in owners), None)


def message_of(record: Mapping[str, object]) -> str | None:
    """None if the object is no log record."""
    inner = (each for key in _INNER_KEYS if isinstance(each := record.get(key), dict))
    texts = (each.get(key) for each in (record, *inner) for key in _MESSAGE_KEYS)
    return next((text for text in texts if isinstance(text, str)), None)


def _from_json(line: str, formats: Sequence[LogFormat]) -> tuple[list[str], str | None] | None:
    """Return the lines of a JSON record's message, each with the record's prefix, and its level."""
    if _JSON_MEMBER.match(line):  # of a record that is printed over many lines
        line = f"{{{line.rstrip(', ')}}}"
    at = line.find('{"', 0, _PREFIX_WITHIN)
    try:
        record = json.loads(line[at:].rstrip(", ")) if at >= 0 else {}
    except (ValueError, RecursionError):
        return None
    for key in _INNER_KEYS:
        record |= record[key] if isinstance(record.get(key), dict) else {}
    message = message_of(record)
    if message is None or _split_prefixes(line[:at], None, formats).engine:
        return None  # no log record, or JSON that the engine only quotes
    level = str(record.get("level") or record.get("levelname") or "").upper() or None
    prefix = line[:at] + "".join(each.json_prefix(record, level) for each in formats)
    if isinstance(trace := record.get("exc_info"), str) and trace != "None":
        message += f"\n{trace}"
    lines = [prefix + each for each in re.split(r"[\r\n]+", message) if each]
    # A collector's level only tells stdout from stderr. Only a collector splits a traceback.
    is_split = len(lines) == 1 and _LINE_OF_TRACEBACK.match(_PROCESS.sub("", message, 1))
    return lines, None if is_split or "log" in record or "textPayload" in record else level
