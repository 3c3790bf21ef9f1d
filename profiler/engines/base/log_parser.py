"""Follows the log of one start-up, by an engine's table."""

from abc import ABC, abstractmethod
from typing import ClassVar

from profiler.core.figures import Phase
from profiler.core.readings import Account, Testimony
from profiler.engines.base.log_failure import FailureWatch
from profiler.engines.base.log_format import Grammar, Rule, Step, squeezed
from profiler.engines.base.log_lines import Entry, entries_of

_MOST_WARNINGS = 5
_QUOTED_CHARACTERS = 160


class TableReader(ABC):
    grammar: ClassVar[Grammar]

    def __init__(self) -> None:
        self.phase = Phase.STARTUP
        self.facts: dict[str, str] = {}
        self.reached: Step | None = None
        self.is_recognised = False
        """Whether anything shows that this engine wrote the log."""
        self._failure = FailureWatch(self.grammar)
        self._puzzles: dict[str, None] = {}

    @abstractmethod
    def testimony(self) -> Testimony: ...

    @abstractmethod
    def account(self) -> Account: ...

    @property
    def wants_next_line(self) -> bool:
        """Whether it is in the middle of something that spans lines."""
        return False

    @property
    def has_failed(self) -> bool:
        return self._failure.cause is not None

    @property
    def has_heard(self) -> bool:
        """Whether the log showed a start-up, or a part of one."""
        is_under_way = self.reached or self.phase is not Phase.STARTUP or self._puzzles
        return bool(is_under_way or self._failure.verdict(self.phase) or self.testimony().ranks)

    def feed(self, line: str) -> bool:
        """Take in one line, and say whether it told us anything."""
        return sum(map(self.take, entries_of(line))) > 0

    @classmethod
    def step_of(cls, entry: Entry) -> Rule | None:
        flat = squeezed(entry.text)
        return next((rule for rule in cls.grammar.rules if rule.step and rule.match(flat)), None)

    def take(self, entry: Entry) -> bool:
        grammar, flat = self.grammar, squeezed(entry.text)
        if entry.engine not in (None, grammar.engine):
            return False
        candidates = [rule for rule in grammar.rules if rule.key in flat]
        matches = [(rule, match) for rule in candidates if (match := rule.match(flat))]
        for rule, match in matches:
            stated = {name: text for name, text in match.groupdict().items() if text is not None}
            self._apply(rule, stated | dict([rule.states] if rule.states else []), entry)
        is_trouble = self._failure.take(entry, flat, self.phase)
        is_puzzling = not is_trouble and (
            any(rule.must_match and not rule.match(flat) for rule in candidates)
            or (not matches and self._resembles_a_figure(entry))
        )
        if is_puzzling and len(self._puzzles) < _MOST_WARNINGS:
            self._puzzles[entry.message.strip()[:_QUOTED_CHARACTERS]] = None
        if self._failure.cause:
            self.reached = Step.END
        self.is_recognised |= bool(
            entry.engine
            or any(rule.step or rule.must_match for rule in candidates)
            or self._failure.refusal
            or grammar.signature in entry.text
        )
        return bool(matches or is_trouble or is_puzzling)

    def _apply(self, rule: Rule, stated: dict[str, str], entry: Entry) -> None:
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

    def _note(self, rule: Rule, stated: dict[str, str], entry: Entry) -> None:
        for name, text in stated.items():
            if not (rule.yields and name in self.facts):
                self.facts[name] = text.replace(",", "")

    def _resembles_a_figure(self, entry: Entry) -> bool:
        """Whether a line that no rule knows may still state one."""
        return False

    def _number(self, name: str) -> int | None:
        return round(float(self.facts[name])) if name in self.facts else None

    def _warnings(self) -> list[str]:
        warnings = [f"A line about memory was not understood: {line}" for line in self._puzzles]
        if self._failure.cause and not self._failure.knows_the_stage:
            warnings.append("The log does not show in which stage memory ran out; load is a guess.")
        return warnings
