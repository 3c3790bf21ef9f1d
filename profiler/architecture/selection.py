"""Which modules a quantization config's list of names, globs and expressions selects."""

import re
from collections import defaultdict
from collections.abc import Iterable

from profiler.core.errors import InputError

_LAYER_PATHS = ("model", "model.language_model", "language_model.model", "backbone")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,9})(?:\.|$)")
_OUTSIDE_DECODER = re.compile(r"vis(?:ion|ual)|audio|^mtp")
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MOST_EXPRESSIONS = 2000


class Selection:
    def __init__(self, entries: Iterable[str], key: str) -> None:
        self._parts: defaultdict[int | None, list[str]] = defaultdict(list)
        self._expressions: list[re.Pattern[str]] = []
        for entry in entries:
            self._add(entry, key)
        numbered = any(re.search(r"\d", pattern.pattern) for pattern in self._expressions)
        self.varies_by_layer = numbered or any(layer is not None for layer in self._parts)

    def _add(self, entry: str, key: str) -> None:
        if entry.startswith("re:"):
            self._add_expression(entry.removeprefix("re:"), key)
        elif _OUTSIDE_DECODER.search(entry):
            return
        elif "*" in entry:
            self._add_expression(re.escape(entry).replace(r"\*", ".*") + r"(?:\.|$)", key)
        elif in_layer := _IN_LAYER.search(entry):
            self._parts[int(in_layer[1])].append(f".{entry[in_layer.end() :]}.".replace("..", "."))
        else:
            self._parts[None].append(f".{entry}.")

    def _add_expression(self, expression: str, key: str) -> None:
        try:
            if len(self._expressions) >= _MOST_EXPRESSIONS or _may_never_finish(expression):
                raise re.error("too complex")
            self._expressions.append(re.compile(expression))
        except (re.error, OverflowError) as error:
            raise InputError(
                f"In the model's config, '{key}' has the pattern {expression[:60]!r}, which "
                f"cannot be used ({error}). Replace it with a simpler one."
            ) from error

    def selects(self, layer: int, modules: tuple[str, ...]) -> bool:
        parts = self._parts.get(None, []) + self._parts.get(layer, [])
        if any(part in f".{module}." for part in parts for module in modules):
            return True
        return any(
            pattern.match(f"{path}.layers.{layer}.{module}")
            for pattern in self._expressions
            for path in _LAYER_PATHS
            for module in modules
        )


def _may_never_finish(expression: str) -> bool:
    """Backtracking is exponential in repeated groups, and steep in the number of wildcards."""
    repeats = sum(map(expression.count, "*+{"))
    choices = sum(map(expression.count, "(?"))
    return repeats > 4 or choices > 10 or bool(_REPEATED_GROUP.search(expression))
