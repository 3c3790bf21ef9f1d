"""Reads a YAML or JSON file, or a dict, into a tree of values that keep their line and spelling.

No message here quotes the file, because any line of it may hold a token.
"""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from profiler.core.errors import InputError
from profiler.core.files import decode_text
from profiler.core.units import KIB, advice_on_split_number, split_number_in

MAX_FILE_BYTES = 512 * KIB
MAX_DEPTH = 20
MAX_VALUES = 25_000

_TAG_PREFIX = "tag:yaml.org,2002:"
_TYPED_TAGS = {"null", "bool", "int", "float"}
_KNOWN_TAGS = _TYPED_TAGS | {"str", "timestamp", "value", "merge", "seq", "map"}
# YAML takes a no-break space for a letter, so it would end up inside a key.
_NO_BREAK_SPACE = re.compile(r"^ *(?:-|[\w-]+:)?[\u00a0\u202f\u3000]", re.MULTILINE)
_BLANKS = re.compile(r"[ \t]*")
# Where ruamel repeats a part of the file. A bracket or a <token> gives nothing away.
_QUOTATION = re.compile(r""" (?!'[][{}:,?-]'|'<[a-z ]+>')['"].*""")
_SYNTAX_ADVICE = {
    r"character '\t'": "indented with a tab, which YAML does not allow. Use spaces.",
    "character '`'": "a value cannot start with `. If this is a Markdown fence, remove it.",
    "cannot start any token": "a value that starts with @ or % needs quotes.",
    "undefined alias": "an alias (*name) has no anchor (&name) above it. "
    "If the value starts with *, put it in quotes.",
    "mapping values are not allowed": "unexpected ':'. Check the indentation, and that every key "
    "above has a space after its colon. Put a value that holds ': ' in quotes.",
}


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


def shorten(text: str) -> str:
    return text if len(text) <= 60 else text[:60] + "…"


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


def read_tree(path: Path) -> tuple[Node, list[str]]:
    """The file's one document, and notes on how it was read."""
    source = str(path)
    text, notes = _decode(_read_bytes(path), source)
    text = re.sub(r"\r\n?", "\n", text)
    if odd := _NO_BREAK_SPACE.search(text):
        raise InputError(
            f"{place(source, _line_at(text, odd.start()))}: holds a no-break space, "
            "as after pasting from a web page. Use plain spaces."
        )
    with warnings.catch_warnings(action="ignore"):  # ruamel's warnings quote the file
        documents = [tree for tree in _parse(text, source) if not is_null(tree)]
    if not documents:
        raise InputError(f"{source}:1: the file is empty. A scenario needs at least `model: NAME`.")
    if len(documents) > 1:
        raise InputError(
            f"{place(source, documents[1].line)}: a second YAML document starts here. "
            "Keep one scenario in each file."
        )
    return documents[0], notes


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder. Name a scenario file.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path}: cannot read the file: {reason}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: too large for a scenario: the limit is {MAX_FILE_BYTES // KIB} KiB."
        )
    return content


def _decode(content: bytes, source: str) -> tuple[str, list[str]]:
    text, encoding = decode_text(content)
    if encoding.startswith("utf"):
        return text, []
    name = "Windows-1252" if encoding == "cp1252" else encoding
    return text, [f"{source}: the file is not UTF-8, so it was read as {name}."]


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _TabTolerantScanner(Scanner):
    """YAML forbids tabs only as indentation, but ruamel refuses them between tokens too."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            text, start = self.reader.buffer, self.reader.pointer
            end = blanks.end() if (blanks := _BLANKS.match(text, start)) else start
            opens_line = not text[start - self.reader.column : start].strip()
            if opens_line and text[end] not in "#\n\0":
                return
            self.reader.forward(end - start)
            super().scan_to_next_token()


def _parse(text: str, source: str) -> list[Node]:
    allowance = Allowance(source)

    class BoundedComposer(Composer):
        """Gives up on a huge or deep document before it has all been parsed."""

        level = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            event: events.Event = self.parser.peek_event()
            allowance.spend(self.level, event.start_mark.line + 1)
            self.level += 1
            node = super().compose_node(parent, index)
            self.level -= 1
            return node

    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _TabTolerantScanner
    yaml.Composer = BoundedComposer
    try:
        composed = list(yaml.compose_all(text))
    except ReaderError as error:
        raise InputError(
            f"{place(source, _line_at(text, error.position))}: not a text file, "
            "or this line holds a control character."
        ) from None
    except MarkedYAMLError as error:
        raise InputError(_syntax_message(error, source)) from None
    except (YAMLError, ValueError, OverflowError, AssertionError):
        # The last three are how ruamel rejects a wild escape or `%YAML` version.
        raise InputError(f"{source}: not valid YAML.") from None
    builder = _TreeBuilder(source, yaml)
    return [builder.build(document, depth=0) for document in composed]


def _syntax_message(error: MarkedYAMLError, source: str) -> str:
    problem = str(error.problem)
    line = error.problem_mark.line + 1 if error.problem_mark else None
    for symptom, advice in _SYNTAX_ADVICE.items():
        if symptom in problem:
            return f"{place(source, line)}: {advice}"
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return (
        f"{place(source, line)}: not valid YAML: {_QUOTATION.sub('', problem)}{context}. "
        "Check the indentation, quotes and brackets."
    )


class _TreeBuilder:
    """Expands aliases and merge keys, within an allowance."""

    def __init__(self, source: str, yaml: YAML) -> None:
        self._source = source
        self._constructor = yaml.constructor
        self._allowance = Allowance(source)

    def build(self, node: nodes.Node, depth: int) -> Node:
        line = node.start_mark.line + 1
        self._allowance.spend(depth, line)
        if _tag(node) not in _KNOWN_TAGS:
            raise self._fault(
                line, "YAML tags are not supported. If the value starts with !, put it in quotes."
            )
        if isinstance(node, nodes.CollectionNode) and node.flow_style:
            self._check_commas(node)
        if isinstance(node, nodes.MappingNode):
            return Entries(tuple(self._entries(node, depth + 1)), line)
        if isinstance(node, nodes.SequenceNode):
            return Items(tuple(self.build(item, depth + 1) for item in node.value), line)
        return self._scalar(node, line)

    def _check_commas(self, node: nodes.Node) -> None:
        """In brackets or braces, `16,384` is two items. A JSON file's writer knows that."""
        is_mapping = isinstance(node, nodes.MappingNode)
        items = [each for pair in node.value for each in pair] if is_mapping else node.value
        groups: list[str] = []
        end = None
        for item in items:
            is_plain = isinstance(item, nodes.ScalarNode) and not item.style
            is_number = is_plain and re.fullmatch(r"\d{1,30}", item.value)
            if is_number and item.start_mark.index - 1 == end and not _is_key_of(node, item):
                groups[-1] += f",{item.value}"
            else:
                groups.append(item.value if is_number else "")
            end = item.end_mark.index if is_number else None
        number = split_number_in(list(filter(None, groups)) + [""] * is_mapping)
        if number and not self._source.endswith(".json"):
            raise self._fault(node.start_mark.line + 1, advice_on_split_number(number))

    def _scalar(self, node: nodes.Node, line: int) -> Scalar:
        try:
            # JSON writes an emoji as two escapes, which ruamel leaves apart.
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            typed = self._constructor.construct_object(node) if _tag(node) in _TYPED_TAGS else text
        except UnicodeError:
            raise self._fault(line, "a \\u escape here is not a valid character.") from None
        except (YAMLError, ValueError, LookupError):
            typed = text  # such as `0x_`, which only looks like a number
        return Scalar(text, typed, line)

    def _entries(self, mapping: nodes.Node, depth: int) -> Iterator[Entry]:
        for key_node, value_node in mapping.value:
            key, value = self.build(key_node, depth), self.build(value_node, depth)
            if not isinstance(key, Scalar):
                raise self._fault(
                    key.line, "a key must be a word. Is a {{ template }} not filled in?"
                )
            if _tag(key_node) != "merge":
                yield Entry(key.text, value, key.line)
                continue
            for merged in value.items if isinstance(value, Items) else [value]:
                if not isinstance(merged, Entries):
                    raise self._fault(key.line, "<< takes a mapping, or a list of mappings.")
                # The first inherited entry of a name wins, so nearer ones go first.
                for entry in sorted(merged.entries, key=lambda entry: entry.inherited):
                    yield replace(entry, inherited=True)

    def _fault(self, line: int | None, message: str) -> InputError:
        return InputError(f"{place(self._source, line)}: {message}")


def _is_key_of(parent: nodes.Node, item: nodes.Node) -> bool:
    """Whether it is a key that has a value."""
    pairs = parent.value if isinstance(parent, nodes.MappingNode) else ()
    return any(key is item and value.value != "" for key, value in pairs)


def _tag(node: nodes.Node) -> str:
    return str(node.tag).removeprefix(_TAG_PREFIX)
