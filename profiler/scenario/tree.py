"""A scenario before it is interpreted: nested values that remember their line and spelling."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from profiler.core.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 25_000


@dataclass(frozen=True)
class Scalar:
    written: object
    """From a file, the text as typed, so that `0.20` is not yet 0.2."""
    typed: object
    """What YAML makes of it: None, a bool, a number or text."""
    line: int | None

    @property
    def text(self) -> str:
        return str(self.written)


@dataclass(frozen=True)
class Items:
    items: tuple["Node", ...]
    line: int | None


@dataclass(frozen=True)
class Entry:
    key: str
    value: "Node"
    line: int | None
    inherited: bool = False
    """It came through a `<<` merge key, so another entry may override it."""


@dataclass(frozen=True)
class Entries:
    entries: tuple[Entry, ...]
    line: int | None


Node: TypeAlias = Scalar | Items | Entries


def place(source: str, line: int | None) -> str:
    return source if line is None else f"{source}:{line}"


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.typed is None


def items_of(node: Node) -> tuple[Node, ...]:
    """The items of a list. Anything else stands for a list of one."""
    return node.items if isinstance(node, Items) else (node,)


def kind_of(node: Node) -> str:
    """Describe a value without showing it, since it may be a secret."""
    if isinstance(node, Scalar):
        return "nothing" if is_null(node) else "a single value"
    return "a list" if isinstance(node, Items) else "a mapping"


class Allowance:
    """Stops a walk over a tree that is too large or too deep to be a scenario."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0

    def spend(self, depth: int, line: int | None) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise InputError(
                f"{place(self._source, line)}: nested more than {MAX_DEPTH} levels deep, "
                "or a value contains itself. A scenario needs only a few levels."
            )
        if self._values > MAX_VALUES:
            raise InputError(
                f"{place(self._source, line)}: too large: more than {MAX_VALUES:,} keys and "
                "values, counting each use of an alias. Split it into smaller scenarios."
            )


def tree_from_python(value: object, allowance: Allowance, depth: int = 0) -> Node:
    allowance.spend(depth, None)
    if hasattr(value, "tolist"):  # numpy and pandas values, from a notebook
        value = value.tolist()
    if isinstance(value, Mapping):
        entries = (
            Entry(str(key), tree_from_python(item, allowance, depth + 1), None)
            for key, item in value.items()
        )
        return Entries(tuple(entries), None)
    if isinstance(value, list | tuple | range):
        return Items(tuple(tree_from_python(item, allowance, depth + 1) for item in value), None)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return Scalar("" if value is None else value, value, None)
