"""Tells apart the start-ups in one log, whether they follow each other or are interleaved."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime

from profiler.core.figures import Phase
from profiler.core.record import SIMULATED_LOG_MARK
from profiler.core.redaction import Redactor
from profiler.core.units import MIB
from profiler.engines.base.log_format import LineRule, StartupStep
from profiler.engines.base.log_lines import LogLine, parse_line
from profiler.engines.base.log_parser import LogParser, RuleBasedReader, rule_based_readers

_MOST_OPEN = 64
_MOST_TRACKED = 1024
_MOST_KEPT_CHARACTERS = MIB
_LAST_LINES = 200
_SAME_MOMENT_S = 10
_MARK = re.compile(r"\s*".join(map(re.escape, SIMULATED_LOG_MARK.split())))
"""A line that was wrapped and joined again may have lost a space."""


class Startup:
    """The lines of one start of one server."""

    def __init__(
        self, source: str | None, readers: Sequence[RuleBasedReader], engine: str | None
    ) -> None:
        self.source = source
        self._formats = {each.log_format.engine: each.log_format for each in readers}
        self.parsers = [
            each.new_log_reader() for each in readers if engine in (None, each.log_format.engine)
        ]
        self._engine_is_given = engine is not None
        self.pids: dict[str, str] = {}
        """Keyed by the process name, or by the pid where several processes share a name."""
        self.started_at: str | None = None
        self.is_interleaved = False
        self.is_simulated = False
        self._has_marked_steps = False
        self._steps: dict[tuple[str, str | None], str | None] = {}
        """The time of each step, keyed by its rule's keyword and its process."""
        self._step_lines: set[tuple[str | None, ...]] = set()
        self._last_step_line: tuple[str | None, ...] = ()
        self._has_first_steps = False
        self._has_times = False
        self._lines: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._characters = 0
        self._fingerprint = hashlib.sha256()

    @property
    def parser(self) -> LogParser | None:
        """The parser of the engine that wrote the log, once a line has shown which it is."""
        if self._engine_is_given:
            return self.parsers[0]
        return next((parser for parser in self.parsers if parser.is_recognised), None)

    @property
    def id(self) -> str:
        """A hash of the lines up to the end of the start, so a longer copy has the same id."""
        return self._fingerprint.hexdigest()[:12]

    @property
    def text(self) -> str:
        """The relevant lines."""
        return "".join(f"{line}\n" for line in (*self._lines, *self._last_lines))

    def is_copy_of(self, other: "Startup") -> bool:
        """Without a time on any line, a server that restarts may well print the same again."""
        return self._has_times and self.id == other.id and self.text == other.text

    def take(self, entry: LogLine, rule: LineRule | None) -> None:
        parser = self.parser
        was_over = parser is not None and parser.reached is StartupStep.END
        were_relevant = [each.take(entry) for each in ([parser] if parser else self.parsers)]
        if _MARK.search(entry.text):
            were_relevant.append(not self.is_simulated)  # so that the stored lines have the mark
            self.is_simulated = True
            self._has_marked_steps |= rule is not None
        if entry.engine and entry.process and entry.pid and len(self.pids) < _MOST_TRACKED:
            is_unique = self._formats[entry.engine].is_unique_process(entry.process)
            self.pids[(self._writer(entry) if is_unique else None) or entry.pid] = entry.pid
        if rule and rule.step and len(self._steps) < _MOST_TRACKED:
            self._steps[rule.keyword, self._writer(entry)] = entry.clock
            self._last_step_line = _content(entry)
            self._step_lines.add(self._last_step_line)
            self._has_first_steps |= rule.step <= StartupStep.ENGINE
        if not any(were_relevant):
            return
        self.started_at = self.started_at or entry.utc_time
        self._has_times |= entry.engine_time is not None
        # Stored ids were made without these lines, and a second import must add nothing.
        is_context = any(each.is_only_context(entry.text) for each in self._formats.values())
        if not (was_over or is_context):
            content = (entry.pid, entry.engine_time, entry.message.split())
            self._fingerprint.update(ascii(content).encode())
        self._characters += len(entry.text)
        is_full = self._characters > _MOST_KEPT_CHARACTERS
        (self._last_lines if is_full else self._lines).append(entry.text)

    def _writer(self, entry: LogLine) -> str | None:
        """The line's process: by its name, or by its pid where the server repeats that name."""
        parser = self.parser
        is_repeated = parser and entry.process and parser.may_repeat(entry.process)
        return entry.pid if is_repeated else entry.process

    def _is_of_the_other_kind(self, entry: LogLine) -> bool:
        """One file may hold both a real start and a simulated one."""
        if _MARK.search(entry.text):
            return not self.is_simulated and any(each.shows_a_start for each in self.parsers)
        return self._has_marked_steps and entry.has_engine_prefix

    def excludes(self, entry: LogLine, engine: str | None, rule: LineRule | None) -> bool:
        """Whether the line must belong to another start-up."""
        parser = self.parser
        if self.pids.get(entry.process or "", entry.pid) != entry.pid:
            return True
        if self._is_of_the_other_kind(entry):
            return True
        if parser is None or rule is None or rule.step is None or "[repeated " in entry.text:
            return False
        if parser.log_format.engine != engine:
            return True
        return not self._is_doubled(entry, rule.step, parser) and self._is_out_of_turn(
            entry, rule.keyword, rule.step, parser
        )

    def _is_doubled(self, entry: LogLine, step: StartupStep, parser: LogParser) -> bool:
        """Notebooks and loggers with two handlers print a line twice, not always in a row."""
        content = _content(entry)
        if parser.has_failed or content not in self._step_lines:
            return False
        is_under_way = parser.reached is not StartupStep.END
        is_telling = entry.engine_time is not None or step > StartupStep.ENGINE
        return content == self._last_step_line or (is_under_way and is_telling)

    def _is_out_of_turn(
        self, entry: LogLine, keyword: str, step: StartupStep, parser: LogParser
    ) -> bool:
        reached, key = parser.reached or step, (keyword, self._writer(entry))
        if step <= StartupStep.ENGINE:
            # An engine that dies may print its config again.
            is_quoted = entry.level == "ERROR" or parser.log_format.shows_serving(entry.text)
            return not is_quoted and (key in self._steps or reached > StartupStep.ENGINE)
        if step is StartupStep.END:
            return parser.has_failed and parser.phase is not Phase.IDLE and key in self._steps
        if key not in self._steps:
            return reached is StartupStep.END and not entry.pid and parser.phase is Phase.IDLE
        # Several ranks print the same line, and only a filtered log lacks the first steps.
        is_later = not self._has_first_steps and _are_apart(self._steps[key], entry.clock)
        return is_later or reached > step


def _content(entry: LogLine) -> tuple[str | None, ...]:
    return entry.pid, entry.engine_time, *entry.message.split()


def _are_apart(first: str | None, second: str | None) -> bool:
    try:
        one, other = (datetime.fromisoformat(f"2000-{clock}") for clock in (first, second))
    except ValueError:
        return False
    return abs((other - one).total_seconds()) > _SAME_MOMENT_S


class Splitter:
    def __init__(self, engine: str | None = None) -> None:
        self._engine = engine
        self._readers = rule_based_readers()
        self.formats = tuple(each.log_format for each in self._readers)
        self._redactor = Redactor({})
        self._open: deque[Startup] = deque()
        """The start-ups that may still get lines, in the order in which they began."""
        self._latest: Startup | None = None

    @property
    def wants_next_line(self) -> bool:
        return any(each.parser and each.parser.wants_next_line for each in self._open)

    @property
    def are_all_serving(self) -> bool:
        """Whether the latest start-up of every container or pod is serving."""
        latest = {each.source: each.parser for each in self._open}.values()
        return bool(latest) and all(each and each.phase is Phase.IDLE for each in latest)

    @property
    def has_several_servers(self) -> bool:
        sources = {each.source for each in self._open}
        return len(sources) > 1 or any(each.is_interleaved for each in self._open)

    def take(self, line: str) -> Iterator[Startup]:
        """Assign a line to its start-up. Yield the oldest start-ups if too many are open."""
        for entry in parse_line(line, self.formats, self._redactor.text):
            engine, rule = self._step_in(entry)
            self._latest = self._startup_of(entry, engine, rule)
            self._latest.take(entry, rule)
        while len(self._open) > _MOST_OPEN:
            yield self._open.popleft()

    def finish(self) -> Iterator[Startup]:
        while self._open:
            yield self._open.popleft()

    def _startup_of(self, entry: LogLine, engine: str | None, rule: LineRule | None) -> Startup:
        same_source = [each for each in reversed(self._open) if each.source == entry.source]
        owner = next((each for each in same_source if entry.pid in each.pids.values()), None)
        startup = owner or (same_source[0] if same_source else None)
        if (
            startup is None
            and self._latest
            and (entry.source is None or not (rule or entry.engine))
        ):
            startup = self._latest  # a worker's own line, or a prefix that names no server
        if startup is None or startup.excludes(entry, engine, rule):
            if (
                startup
                and startup.source == entry.source
                and (startup is owner or entry.pid is None)
            ):
                startup.pids.clear()  # a restarted container has the same pids again
            startup = Startup(entry.source, self._readers, self._engine)
            self._open.append(startup)
        elif same_source and startup is not same_source[0] and rule is not None:
            startup.is_interleaved = same_source[0].is_interleaved = True
        return startup

    def _step_in(self, entry: LogLine) -> tuple[str | None, LineRule | None]:
        """A line that several engines print is taken for the engine that wrote the one before."""
        parser = self._latest and self._latest.parser
        current = parser and parser.log_format
        for each in sorted(self.formats, key=lambda each: each is not current):
            if entry.engine in (None, each.engine) and (rule := each.step_rule(entry.text)):
                return each.engine, rule
        return None, None
