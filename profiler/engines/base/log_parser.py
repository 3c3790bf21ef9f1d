"""Follows the log of one start-up, by an engine's table."""

from abc import ABC, abstractmethod
from typing import ClassVar

from profiler.core.figures import Phase
from profiler.core.readings import Deployment, Readings
from profiler.engines.base.log_failure import FailureTracker
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep, without_spaces
from profiler.engines.base.log_lines import LogLine, parse_line

_MOST_WARNINGS = 5
_QUOTED_CHARACTERS = 160


class LogParser(ABC):
    log_format: ClassVar[LogFormat]

    def __init__(self) -> None:
        self.phase = Phase.STARTUP
        self.facts: dict[str, str] = {}
        self.reached: StartupStep | None = None
        self.is_recognised = False
        """Whether anything shows that this engine wrote the log."""
        self._failure = FailureTracker(self.log_format)
        self._unparsed: dict[str, None] = {}

    @abstractmethod
    def readings(self) -> Readings: ...

    @abstractmethod
    def deployment(self) -> Deployment: ...

    @property
    def wants_next_line(self) -> bool:
        """Whether it is in the middle of something that spans lines."""
        return False

    @property
    def has_failed(self) -> bool:
        return self._failure.cause is not None

    @property
    def shows_a_start(self) -> bool:
        """Whether the log showed a start-up, or a part of one."""
        is_under_way = self.reached or self.phase is not Phase.STARTUP or self._unparsed
        return bool(is_under_way or self._failure.failure_in(self.phase) or self.readings().ranks)

    def feed(self, line: str) -> bool:
        """Take in one line, and say whether it told us anything."""
        return sum(map(self.take, parse_line(line))) > 0

    @classmethod
    def step_of(cls, entry: LogLine) -> LineRule | None:
        flat = without_spaces(entry.text)
        return next((rule for rule in cls.log_format.rules if rule.step and rule.match(flat)), None)

    def take(self, entry: LogLine) -> bool:
        log_format, flat = self.log_format, without_spaces(entry.text)
        if entry.engine not in (None, log_format.engine):
            return False
        candidates = [rule for rule in log_format.rules if rule.key in flat]
        matches = [(rule, match) for rule in candidates if (match := rule.match(flat))]
        for rule, match in matches:
            stated = {name: text for name, text in match.groupdict().items() if text is not None}
            self._apply(rule, stated | dict([rule.states] if rule.states else []), entry)
        is_trouble = self._failure.take(entry, flat, self.phase)
        is_unparsed = not is_trouble and (
            any(rule.must_match and not rule.match(flat) for rule in candidates)
            or (not matches and self._resembles_a_figure(entry))
        )
        if is_unparsed and len(self._unparsed) < _MOST_WARNINGS:
            self._unparsed[entry.message.strip()[:_QUOTED_CHARACTERS]] = None
        if self._failure.cause:
            self.reached = StartupStep.END
        self.is_recognised |= bool(
            entry.engine
            or any(rule.step or rule.must_match for rule in candidates)
            or self._failure.known_outcome
            or log_format.signature in entry.text
        )
        return bool(matches or is_trouble or is_unparsed)

    def _apply(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        self._note(rule, stated, entry)
        if rule.step:
            self.reached = max(rule.step, self.reached or rule.step)
        begins = rule.begins if not rule.only_in or self.phase in rule.only_in else None
        # Nothing that a dying server still prints undoes its failure.
        is_recovery = begins is Phase.IDLE and self.phase is not Phase.IDLE
        if begins or rule.step:
            self._failure.note_progress(is_recovery)
        if begins and self.phase is not Phase.IDLE:
            self.phase = begins

    def _note(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        for name, text in stated.items():
            if not (rule.is_fallback and name in self.facts):
                self.facts[name] = text.replace(",", "")

    def _resembles_a_figure(self, entry: LogLine) -> bool:
        """Whether a line that no rule knows may still state one."""
        return False

    def _number(self, name: str) -> int | None:
        return round(float(self.facts[name])) if name in self.facts else None

    def _warnings(self) -> list[str]:
        warnings = [f"A line about memory was not understood: {line}" for line in self._unparsed]
        if self._failure.cause and not self._failure.knows_the_stage:
            warnings.append("The log does not show in which stage memory ran out; load is a guess.")
        return warnings
