"""Matches the names of modules against the lists in a `quantization_config`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from profiler.core.errors import InputError

_DECODER_PATHS = ("model", "model.language_model", "language_model.model", "backbone")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,9})(?:\.|$)")
_IN_TOWER = re.compile(r"vis(?:ion|ual)|audio")
_IN_DRAFTER = re.compile(r"(?:^|\.)mtp\b")
_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MOST_EXPRESSIONS = 2000


def decoder_layer_paths(index: int) -> tuple[str, ...]:
    """The names that checkpoints give to a layer of the decoder."""
    return tuple(f"{path}.layers.{index}" for path in _DECODER_PATHS)


def _place(name: str) -> tuple[bool, int | None]:
    """Whether a name is inside the MTP head, and the number of its layer."""
    in_layer = _IN_LAYER.search(name)
    return bool(_IN_DRAFTER.search(name)), int(in_layer[1]) if in_layer else None


class ModuleMatcher:
    """The modules that a list of names, globs and regular expressions selects."""

    def __init__(self, entries: Iterable[str], key: str) -> None:
        self._key = key
        self._parts: defaultdict[tuple[bool, int | None], list[str]] = defaultdict(list)
        self._globs: list[str] = []
        self._expressions: list[re.Pattern[str]] = []
        # The experts of a layer are quantized alike, and a config may list each of thousands.
        for entry in dict.fromkeys(_ONE_EXPERT.sub("0", entry) for entry in entries):
            self._add(entry)
        patterns = self._globs + [expression.pattern for expression in self._expressions]
        numbered = any(re.search(r"\d", pattern) for pattern in patterns)
        self.varies_by_layer = numbered or any(layer is not None for _, layer in self._parts)

    def _add(self, entry: str) -> None:
        if entry.startswith("re:"):
            self._expressions.append(self._compiled(entry.removeprefix("re:")))
        elif _IN_TOWER.search(entry):
            return
        elif "*" in entry:
            self._globs.append(self._checked(re.escape(entry).replace(r"\*", ".*")))
        elif in_layer := _IN_LAYER.search(entry):
            self._parts[_place(entry)].append(f".{entry[in_layer.end() :]}.".replace("..", "."))
        else:
            self._parts[False, None].append(f".{entry.removeprefix('language_model.')}.")

    def _checked(self, expression: str) -> str:
        """Repeated groups, or many wildcards, can make matching backtrack almost without end."""
        repeats, choices = sum(map(expression.count, "*+{")), sum(map(expression.count, "(?"))
        is_one_too_many = len(self._expressions) + len(self._globs) >= _MOST_EXPRESSIONS
        if is_one_too_many or repeats > 4 or choices > 10 or _REPEATED_GROUP.search(expression):
            raise self._unusable(expression, "too complex")
        return expression

    def _compiled(self, expression: str) -> re.Pattern[str]:
        try:
            return re.compile(self._checked(expression))
        except (re.error, OverflowError) as error:
            raise self._unusable(expression, str(error)) from error

    def _unusable(self, expression: str, why: str) -> InputError:
        return InputError(
            f"In the model's config, '{self._key}' has the pattern {expression[:60]!r}, which "
            f"cannot be used ({why}). Replace it with a simpler one."
        )

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        """ModelOpt lists hundreds of globs, which are much quicker to match as one pattern."""
        globs = [re.compile(rf"(?:{'|'.join(self._globs)})(?:\.|$)")] if self._globs else []
        return globs + self._expressions

    def selects(self, paths: tuple[str, ...], modules: tuple[str, ...]) -> bool:
        """`paths` are the names of one layer, and `modules` those of one module inside it."""
        place = _place(paths[0])
        parts = self._parts.get((False, None), []) + self._parts.get(place, [])
        if (place[0] and ".mtp." in parts) or any(
            part in name for name in [f".{module}." for module in modules] for part in parts
        ):
            return True
        return any(
            pattern.match(f"{path}.{module}".lstrip("."))
            for pattern in self._patterns
            for path in paths
            for module in modules
        )
