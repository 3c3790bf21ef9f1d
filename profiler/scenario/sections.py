"""The keys about a sweep as a whole: `thresholds`, `find`, `slurm` and `kubernetes`."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from profiler.core.errors import sentence
from profiler.core.search import Search
from profiler.core.thresholds import Threshold, parse_thresholds
from profiler.scenario.checker import Checker, shorten
from profiler.scenario.tree import Entries, Items, Node, Scalar, is_null

_Section = TypeVar("_Section", bound=BaseModel)


def read_thresholds(node: Node | None, check: Checker) -> dict[str, str]:
    thresholds: dict[str, Threshold] = {}
    for key, entry in check.entries(node, "thresholds").items():
        if (text := check.text(entry.value, f"thresholds.{shorten(key)}")) is not None:
            try:
                thresholds |= parse_thresholds({key: text})
            except ValueError as error:
                check.fault(entry.line, f"thresholds: {error}")
    return {figure: each.text for figure, each in thresholds.items()}


def read_search(node: Node | None, check: Checker) -> Search | None:
    if isinstance(node, Scalar):
        setting = check.field(Search, "largest", node, "find")
        return Search(largest=setting) if setting else None
    return None if node is None else read_nested(Search, node, "find", check)


def read_nested(kind: type[_Section], node: Node | None, where: str, check: Checker) -> _Section:
    """For a section whose values may be lists and mappings of text."""
    values = {}
    for name, entry in check.known_entries(node, where, kind.model_fields).items():
        if is_null(entry.value):
            continue
        value = _as_typed(entry.value, f"{where}.{name}", check)
        try:
            kind.model_validate({name: value})
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(
                [where, *(shorten(each) for each in fault["loc"] if type(each) is str)]
            )
            check.fault(
                entry.line, sentence(f"{place}: {fault['msg'].removeprefix('Value error, ')}")
            )
        else:
            values[name] = value
    return kind.model_validate(values)


def _as_typed(node: Node, label: str, check: Checker) -> object:
    if isinstance(node, Entries):
        entries = check.entries(node, label).items()
        return {key: _as_typed(entry.value, label, check) for key, entry in entries}
    if isinstance(node, Items):
        return [_as_typed(item, label, check) for item in node.items]
    return check.text(node, label) or ""
