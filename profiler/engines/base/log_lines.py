"""Takes a line of a log out of what was wrapped around it: colours, JSON and prefixes."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

LONGEST_LINE = 100_000
_PREFIX_WITHIN = 400

# Terminals, syslog and web pages each spell the escape character their own way, or drop it.
_COLOUR = re.compile(
    r"\x1b\[[0-9;?]{0,20}[A-Za-z]|(?:#033|\^\[|\\x1b|\\u001b|\ufffd)?\[[0-9;]{1,20}m"
)
_LEVEL = r"(?P<level>TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL)"
_MARKS = {
    "vllm": re.compile(
        rf"{_LEVEL} (?:\d{{4}}-)?(?P<clock>\d\d-\d\d \d\d:\d\d:\d\d)[.,\d]* \[?[^\s\]]{{1,200}}\] ?"
    ),
    "tgi": re.compile(
        rf"{_LEVEL} (?:\S.{{0,300}}? )?text_generation_\w+(?:::\w+)*: (?:\S+\.rs:\d+: )?"
    ),
}
_PROCESS = re.compile(
    r"[(\[](?P<name>[^\s()\[\]]{1,100}(?: rank=\d{1,4})?) pid=(?P<pid>\d{1,10})"
    r"(?P<host>, ip=[^)]{1,60})?[)\]] ?"
)
_OWN_PROCESS = re.compile(r"A(?:PI|pi)Server|EngineCore|(?:Vllm|Ray)?Worker|DPCoordinator|raylet")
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


class LogLine(NamedTuple):
    text: str
    """The whole line, without colours."""
    message: str
    """What follows the prefixes that we know."""
    engine: str | None = None
    """The one whose own prefix the line has."""
    level: str | None = None
    source: str | None = None
    """The container, pod or actor that a collector of several names."""
    process: str | None = None
    pid: str | None = None
    clock: str | None = None
    """As vLLM prints it, without the year."""

    @property
    def utc_time(self) -> str | None:
        found = _DATE.search(self.text, 0, _PREFIX_WITHIN)
        return found and found[0]


def parse_line(line: str, redact: Callable[[str], str] = str) -> list[LogLine]:
    """There are several where a JSON line holds a traceback."""
    return [
        _entry(redact(_COLOUR.sub("", text).replace("\xa0", " ")), level)
        for text, level in _unpacked(line[:LONGEST_LINE].rstrip("\r\n"), None, depth=3)
    ]


def _unpacked(line: str, level: str | None, depth: int) -> Iterator[tuple[str, str | None]]:
    """Docker's JSON may hold the engine's."""
    record = _from_json(line) if '"' in line and depth else None
    if record is None:
        yield line, level
        return
    for each in record[0]:
        yield from _unpacked(each, record[1], depth - 1)


def _entry(text: str, level: str | None) -> LogLine:
    source = _SOURCE.match(text)
    label = source and source[source.lastgroup or 0]
    engine = process = pid = clock = None
    start = 0
    for tag in _PROCESS.finditer(text, 0, _PREFIX_WITHIN):
        start = tag.end()
        if _OWN_PROCESS.match(tag["name"]):
            engine, process, pid = "vllm", tag["name"], tag["pid"] + (tag["host"] or "")
        else:
            label = label or tag[0].strip()
    for name, pattern in _MARKS.items():
        if mark := pattern.search(text, 0, _PREFIX_WITHIN):
            engine, level, start = name, mark["level"], max(start, mark.end())
            clock = mark.groupdict().get("clock")
            break
    return LogLine(text, text[start:], engine, level, label, process, pid, clock)


def _from_json(line: str) -> tuple[list[str], str | None] | None:
    """The lines of a JSON record's message, each after the record's prefix, and its level."""
    if _JSON_MEMBER.match(line):  # of a record that is printed over many lines
        line = f"{{{line.rstrip(', ')}}}"
    at = line.find('{"', 0, _PREFIX_WITHIN)
    try:
        record = json.loads(line[at:].rstrip(", ")) if at >= 0 else {}
    except (ValueError, RecursionError):
        return None
    for key in _INNER_KEYS:
        record |= record[key] if isinstance(record.get(key), dict) else {}
    message = next((record[key] for key in _MESSAGE_KEYS if isinstance(record.get(key), str)), None)
    if message is None or _entry(line[:at], None).engine:  # JSON that the engine merely quotes
        return None
    level = str(record.get("level") or record.get("levelname") or "").upper() or None
    prefix = line[:at] + _tgi_prefix(record, level)
    if isinstance(trace := record.get("exc_info"), str) and trace != "None":
        message += f"\n{trace}"
    lines = [prefix + each for each in re.split(r"[\r\n]+", message) if each]
    # A collector's level only tells stdout from stderr.
    return lines, None if "log" in record or "textPayload" in record else level


def _tgi_prefix(record: dict[str, object], level: str | None) -> str:
    """As TGI would have printed it in plain text."""
    target, spans = str(record.get("target")), record.get("spans")
    if not target.startswith("text_generation"):
        return ""
    context = "".join(
        f"{span.get('name')}{{{' '.join(f'{key}={value}' for key, value in span.items())}}}: "
        for span in (spans[:1] if isinstance(spans, list) else ())
        if isinstance(span, dict)
    )
    return f"{record.get('timestamp')} {level} {context[:250]}{target}: "
