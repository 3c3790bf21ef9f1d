"""Reads the values that may vary between runs: settings, axes, and included or excluded points."""

import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from profiler.core.settings import Settings
from profiler.core.spec import EngineSpec, RunSpec
from profiler.scenario.checker import Checker
from profiler.scenario.keys import AXES
from profiler.scenario.models import locate_model
from profiler.scenario.tree import Entries, Items, Node, Scalar, is_null, items_of

_SIZES = "cudagraph_capture_sizes"


@dataclass(frozen=True)
class Choice:
    """One parsed value of an axis."""

    value: Any
    """None is the default. A model is a pair: as written, and its path if it is local."""
    identity: Hashable
    """Equal for two spellings of one value."""
    line: int | None


Point: TypeAlias = dict[str, Choice]


class _CacheOnly(RunSpec):
    """Lets `compile_cache` be checked without a model."""

    model: str = ""


class PointReader:
    def __init__(self, base: Path, check: Checker) -> None:
        self._base = base
        self._check = check

    def point(self, node: Node | None, where: str, valid: Collection[str] = AXES) -> Point:
        """A mapping with one value for each key."""
        return {
            name: self.choice(name, entry.value, f"{where}.{name}")
            for name, entry in self._check.known_entries(node, where, valid).items()
        }

    def points(self, node: Node | None, where: str) -> list[tuple[int | None, Point]]:
        """The points of `include` or `exclude`, each with its line."""
        listed = () if node is None or is_null(node) else items_of(node)
        return [(item.line, self.point(item, where)) for item in listed if not is_null(item)]

    def axes(self, node: Node | None) -> dict[str, list[Choice]]:
        axes: dict[str, list[Choice]] = {}
        for name, entry in self._check.known_entries(node, "sweep", AXES).items():
            label, values = f"sweep.{name}", entry.value
            if isinstance(values, Scalar) and is_null(values) and not values.text:
                self._check.fault(entry.line, f"{label}: has no values. List some or remove it.")
                axes[name] = []
                continue
            items = self._check.choices(values, label)
            if name == _SIZES and sum(isinstance(i, Scalar) and not is_null(i) for i in items) > 1:
                self._check.note(
                    entry.line,
                    f"{label}: each number is a point that captures that one size. For one point "
                    "with all of them, write [[1, 2, 4]]; for an upper bound, sweep "
                    "max_cudagraph_capture_size.",
                )
            axes[name] = [self.choice(name, item, label) for item in items]
        return axes

    def choice(self, name: str, node: Node, label: str) -> Choice:
        if isinstance(node, Items) and name != _SIZES:
            self._check.fault(
                node.line, f"{label}: expected one value, got a list. `sweep` takes a flat list."
            )
            return Choice(None, None, node.line)
        if name == "model":
            return self._model(node, label)
        value = None if _asks_for_default(name, node) else self._value(name, node, label)
        if name == "compile_cache":
            value = value or RunSpec.model_fields[name].default
        identity = json.dumps(value, sort_keys=True) if isinstance(value, dict) else value
        return Choice(value, identity, node.line)

    def _value(self, name: str, node: Node, label: str) -> Any:
        if name == "engine_version":
            return self._check.field(EngineSpec, "version", node, label)
        if name == "compile_cache":
            return self._check.field(_CacheOnly, name, node, label)
        if name == "hf_overrides":
            return self._overrides(node, label)
        if name == _SIZES:
            return self._check.counts(Settings, name, node, label)
        return self._check.field(Settings, name, node, label)

    def _model(self, node: Node, label: str) -> Choice:
        written = None if is_null(node) else self._check.text(node, label)
        if is_null(node) or written is not None:
            written = (written or "").strip()
            try:
                path = locate_model(written, self._base)
                return Choice((written, path), path or written, node.line)
            except ValueError as error:
                self._check.fault(node.line, f"{label}: {error}")
        return Choice(None, None, node.line)

    def _overrides(self, node: Node, label: str) -> dict[str, Any] | None:
        try:
            # As text it is the JSON that the flag takes.
            given = json.loads(node.text) if isinstance(node, Scalar) else self._typed(node, label)
            return Settings.parse({"hf_overrides": given}).hf_overrides or None
        except (ValueError, TypeError, RecursionError):
            self._check.fault(
                node.line, f"{label}: expected a mapping of JSON values, as in {{vocab_size: 512}}."
            )
            return None

    def _typed(self, node: Node, label: str) -> Any:
        if isinstance(node, Entries):
            entries = self._check.entries(node, label)
            return {key: self._typed(entry.value, label) for key, entry in entries.items()}
        if isinstance(node, Items):
            return [self._typed(item, label) for item in node.items]
        return node.typed


def _asks_for_default(name: str, node: Node) -> bool:
    """Null, or Python's word for it, except where NONE could mean "off"."""
    says_none = isinstance(node, Scalar) and node.text.lower() == "none"
    return is_null(node) or (says_none and name not in ("cudagraph_mode", "compile_cache"))
