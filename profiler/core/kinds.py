"""The kinds of value that people type: how each is read, and how it is described to an editor.

There is no pydantic here, or in the settings and requests built on this. Importing it would take
longer than all the rest of `kvscope estimate`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from profiler.core import units
from profiler.core.errors import did_you_mean

_LARGEST = 2**62
_NUMBER = r"^[0-9][0-9,_.]* ?"


class Kind(NamedTuple):
    parse: Callable[[object], Any]
    """Raises ValueError."""
    schema: Callable[[], dict[str, Any]]


def typed_or_text(kind: str, pattern: str, **limits: int) -> Callable[[], dict[str, Any]]:
    """A value that may be written plainly or with a unit."""
    return lambda: {"anyOf": [{"type": kind, **limits}, {"type": "string", "pattern": pattern}]}


def one_of(*names: str, aliases: Mapping[str, str] | None = None) -> Kind:
    """One of `names` or `aliases`, in any case and with dashes for underscores."""
    known = {name.lower(): name for name in names} | dict(aliases or {})

    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if word not in known:
            hint = did_you_mean(word.upper() if names[0].isupper() else word, names)
            raise ValueError(f"{str(value)[:60]!r} is not a valid value. {hint}")
        return known[word]

    def schema() -> dict[str, Any]:
        # Editors complete from the enum; the pattern lets the other spellings pass.
        return {"anyOf": [{"enum": list(names)}, {"type": "string", "pattern": _any_case(known)}]}

    return Kind(parse, schema)


def as_list(value: object) -> list[Any] | tuple[Any, ...]:
    """Take a scalar for a list of one item."""
    return value if isinstance(value, list | tuple) else [value]


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flag for ignoring case."""
    pattern = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(words))
    return f"^({pattern.replace('_', '[-_]')})$"


def _positive(parse: Callable[[object], float]) -> Callable[[object], float]:
    def check(value: object) -> float:
        number = parse(value)
        if number <= 0:
            raise ValueError(f"must be more than 0, got {value}")
        if number > _LARGEST:
            raise ValueError(f"{value} is too large")
        return number

    return check


def _utilization(value: object) -> float:
    fraction = units.parse_fraction(value)
    if not 0 < fraction <= 1:
        raise ValueError(f"must be above 0 and at most 1, as in 0.9 or 90%; got {value}")
    return fraction


def _release(value: object) -> str:
    if not isinstance(value, str):
        # As a float, 0.20 has already become 0.2.
        raise ValueError(f'expected a version as text, such as "0.20.0"; got {value!r}')
    try:
        version = Version(value)
    except InvalidVersion:
        raise ValueError(f"expected a version such as 0.35.0, got {value[:60]!r}") from None
    is_short = len(version.release) == 2 and str(version) == version.base_version
    return f"{version}.0" if is_short else str(version)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected text, got {repr(value)[:60]}")
    return value.strip()


COUNT = Kind(
    _positive(units.parse_count), typed_or_text("integer", _NUMBER + "[kKmM]?$", minimum=1)
)
SIZE = Kind(
    _positive(units.parse_bytes),
    typed_or_text("integer", _NUMBER + "([kKmMgGtT][iI]?)?[bB]?$", minimum=1),
)
SECONDS = Kind(
    _positive(units.parse_seconds),
    typed_or_text("number", _NUMBER + "(s|sec|m|min|h)?$", exclusiveMinimum=0),
)
UTILIZATION = Kind(
    _utilization, typed_or_text("number", _NUMBER + "%?$", exclusiveMinimum=0, maximum=1)
)
SWITCH = Kind(
    units.parse_bool,
    lambda: typed_or_text("boolean", _any_case(["true", "false", "yes", "no", "on", "off"]))(),
)
RELEASE = Kind(_release, typed_or_text("number", r"^v?[0-9]"))
TEXT = Kind(_text, lambda: {"minLength": 1, "type": "string"})
WORD = Kind(lambda value: _text(value).lower(), TEXT.schema)
ENGINE_TITLES = {"vllm": "vLLM", "tgi": "TGI", "transformers": "Transformers"}
ENGINE = one_of(*ENGINE_TITLES)
