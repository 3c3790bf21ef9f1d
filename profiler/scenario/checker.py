"""Checks keys and values, and gathers a scenario's faults so that they are reported together."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from profiler.core.errors import InputError, sentence
from profiler.core.settings import canonical_name
from profiler.core.units import parse_count
from profiler.scenario.keys import advice_on_unknown
from profiler.scenario.tree import Entries, Entry, Items, Node, Scalar, is_null, kind_of, place

MAX_FAULTS = 20
MAX_NOTES = 20
_LONGEST_SHOWN = 60


def shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"


class Checker:
    """A method that finds a fault records it and returns what it can; None stands for no value."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._faults: dict[str, int] = {}
        self._notes: dict[str, str] = {}

    def fault(self, line: int | None, message: str) -> None:
        if len(self._faults) == MAX_FAULTS:
            raise InputError(f"{self._report()}\nStopped after {MAX_FAULTS} faults.")
        self._faults[f"{place(self._source, line)}: {message}"] = line or 0

    def raise_faults(self) -> None:
        if self._faults:
            raise InputError(self._report())

    def _report(self) -> str:
        return "\n".join(sorted(self._faults, key=self._faults.__getitem__))

    def note(self, line: int | None, message: str) -> None:
        """Say something once, at the first place where it applies."""
        self._notes.setdefault(message, f"{place(self._source, line)}: {message}")

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes.values())
        if len(notes) > MAX_NOTES:
            notes[MAX_NOTES:] = [f"{self._source}: {len(notes) - MAX_NOTES:,} more not shown."]
        return notes

    def entries(
        self, node: Node | None, where: str, name_of: Callable[[str], str] = str
    ) -> dict[str, Entry]:
        """A mapping's entries by name, without duplicates. Null counts as an empty mapping."""
        if node is None or is_null(node):
            return {}
        if not isinstance(node, Entries):
            self.fault(
                node.line,
                f"{where} must be a mapping (`key: value`, with a space after the colon), "
                f"not {kind_of(node)}.",
            )
            return {}
        found: dict[str, Entry] = {}
        for entry in node.entries:
            name = name_of(entry.key)
            first = found.get(name)
            if first is None or (first.inherited and not entry.inherited):
                found[name] = entry
            elif not entry.inherited:
                spelling = "" if first.key == entry.key else f" as {shorten(first.key)!r}"
                line = "" if first.line is None else f" on line {first.line}"
                self.fault(
                    entry.line,
                    f"duplicate key {shorten(entry.key)!r} in {where}: "
                    f"already given{spelling}{line}. Keep one.",
                )
        return found

    def known_entries(
        self, node: Node | None, where: str, valid: Collection[str]
    ) -> dict[str, Entry]:
        """The entries whose keys are `valid` in some spelling, under their proper names."""
        known = {}
        for name, entry in self.entries(node, where, canonical_name).items():
            if name in valid:
                known[name] = entry
            else:
                # `NAME=secret` in braces is one key to YAML.
                key = shorten(entry.key.partition("=")[0])
                advice = advice_on_unknown(key, valid)
                self.fault(entry.line, f"unknown key {key!r} in {where}. {advice}")
        return known

    def text(self, node: Node, label: str) -> str | None:
        """A single value, exactly as typed. The value is never shown."""
        if not isinstance(node, Scalar) or (is_null(node) and not node.text):
            self.fault(node.line, f"{label}: expected text, got {kind_of(node)}.")
        elif "\0" in node.text:
            self.fault(node.line, f"{label}: holds a NUL character.")
        else:
            return node.text
        return None

    def field(self, owner: type[BaseModel], name: str, node: Node, label: str) -> Any:
        """Parse a single value by the rules of the field `owner.name`."""
        if self.text(node, label) is None or not isinstance(node, Scalar):
            return None
        try:
            value = getattr(owner.model_validate({name: node.written}), name)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            self.fault(node.line, sentence(f"{label}: {reason}"))
            return None
        self._note_small_k(node, value)
        return value

    def counts(self, owner: type[BaseModel], name: str, node: Node, label: str) -> Any:
        """Parse a field that holds a list of counts, blaming each bad item on its own line."""
        parsed = [self.field(owner, name, item, label) for item in self.choices(node, label)]
        if not parsed or None in parsed:
            return None
        return getattr(owner.model_validate({name: [count for (count,) in parsed]}), name)

    def choices(self, node: Node, label: str) -> Sequence[Node]:
        """The items of a list that may not be empty. Anything else stands for a list of one."""
        if isinstance(node, Items):
            if not node.items:
                self.fault(node.line, f"{label}: the list is empty. Give it a value or remove it.")
            for item in node.items:
                if isinstance(item, Scalar) and re.fullmatch(r"0\d\d", item.text):
                    self.fault(
                        item.line,
                        f"{label}: {item.text} looks like the end of a number such as 4,096. "
                        "A comma separates items here, so write 4096.",
                    )
            return node.items
        if isinstance(node, Scalar) and re.fullmatch(r"[1-9]\d{0,2}(,[1-9]\d\d)+", node.text):
            self.note(
                node.line,
                f"{label}: {node.text} is read as one number. For several, write [{node.text}].",
            )
        elif isinstance(node, Scalar) and re.fullmatch(r"[\w.%]+(, [\w.%]+)+", node.text):
            self.fault(node.line, f"{label}: a list needs brackets: [{shorten(node.text)}].")
            return []
        return [node]

    def _note_small_k(self, node: Scalar, value: object) -> None:
        is_count = isinstance(value, int | tuple)
        if is_count and re.fullmatch(r"\d+ ?[km]", node.text):
            capital = node.text.upper()
            self.note(
                node.line,
                f"{node.text} is {parse_count(node.text):,}, as in `vllm serve`. "
                f"For {parse_count(capital):,}, write {capital}.",
            )
