"""The types of the values that people write, for pydantic, and the messages for a wrong value."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Annotated, Any

from packaging.version import InvalidVersion, Version
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from profiler.core import units
from profiler.core.errors import did_you_mean, sentence

DEFAULT_ENGINE = "vllm"
"""Part of the file formats: a scenario or a request that names no engine means this one."""
WORD_SCHEMA: dict[str, Any] = {"type": ["string", "number", "boolean"]}
"""In a scenario, any of these is taken as the text that was typed."""

_LARGEST = 2**62
_VENDOR_BUILD = re.compile(
    r"(?P<release>v?\d+(?:\.\d+)+(?:[-.]?(?:a|b|rc|post|dev)\d+)*)"
    r"(?P<build>(?:[-+_~]|\.(?=[a-z]{2}))[\w.+~-]*)",
    re.I | re.A,
)
_NUMBER = r"^[0-9][0-9,_.]* ?"


class Data(BaseModel):
    """The base of our models. A model's validator is built when it is first used."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class StrictData(Data):
    """For what people write, where an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid")


def cause_of(fault: ErrorDetails) -> str:
    return fault["msg"].removeprefix("Value error, ")


def describe_errors(
    error: ValidationError, given: Iterable[object], describe_unknown: Callable[[str], str]
) -> str:
    """One sentence for each key that is missing or wrong, in the order of the keys `given`."""
    order = {key: position for position, key in enumerate(given)}
    messages: dict[object, str] = {}
    for fault in error.errors():
        key, *inner = fault["loc"] or [None]
        if fault["type"] == "missing" and not inner:
            message = f"'{key}' is missing."
        elif fault["type"] in ("extra_forbidden", "invalid_key") and not inner:
            message = describe_unknown(str(key))
        elif fault["type"] == "described":
            message = fault["msg"]
        else:
            names = [name for name in fault["loc"] if isinstance(name, str)]
            message = sentence(": ".join([*names, cause_of(fault)]))
        messages.setdefault(key, message)
    return " ".join(messages[key] for key in sorted(messages, key=lambda key: order.get(key, -1)))


def parse_as(value_type: Any, value: object) -> Any:
    """Read one value, as in `parse_as(Count, "32K")`. Raises ValueError."""
    try:
        return _adapter(value_type).validate_python(value)
    except ValidationError as error:
        raise ValueError(cause_of(error.errors()[0])) from None


@cache
def _adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


def read_with(parse: Callable[[Any], Any], schema: dict[str, Any]) -> GetPydanticSchema:
    """An annotation: `parse` reads the value, and the JSON Schema tells editors its forms."""
    validator = BeforeValidator(parse)
    return GetPydanticSchema(validator.__get_pydantic_core_schema__, lambda *_: dict(schema))


def typed_or_text(json_type: str, pattern: str, **limits: int) -> dict[str, Any]:
    """The JSON Schema of a value that may be written plainly or with a unit."""
    return {"anyOf": [{"type": json_type, **limits}, {"type": "string", "pattern": pattern}]}


def choose(value: object, names: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    """Read one of `names` or `aliases`, in any case and with dashes for underscores."""
    known = {name.lower(): name for name in names} | dict(aliases or {})
    word = str(value).strip().lower().replace("-", "_")
    if word not in known:
        hint = did_you_mean(word.upper() if all(map(str.isupper, names)) else word, names)
        raise ValueError(f"{str(value)[:60]!r} is not a valid value. {hint}")
    return known[word]


def one_of(*names: str, aliases: Mapping[str, str] | None = None) -> GetPydanticSchema:
    """An annotation for what `choose` reads."""
    known = [*map(str.lower, names), *(aliases or ())]
    # Editors complete from the enum; the pattern lets the other spellings pass.
    forms: list[object] = [{"enum": list(names)}, {"type": "string", "pattern": _any_case(known)}]
    if "false" in known:  # what `off` is to a YAML 1.1 reader
        forms.append({"const": False})
    return read_with(lambda value: choose(value, names, aliases), {"anyOf": forms})


def as_list(value: object) -> list[Any] | tuple[Any, ...]:
    """Take a scalar for a list of one item."""
    return value if isinstance(value, list | tuple) else [value]


def split_words(text: str) -> list[str]:
    """Split a line that may have been pasted from a shell. Raises ValueError."""
    try:
        # YAML may already have folded a pasted backslash and line break into "\ ".
        return shlex.split(re.sub(r"\\\n|(?<=\s)\\ ", " ", text))
    except ValueError as error:
        raise ValueError(f"cannot split it into words: {str(error).lower()}.") from None


def _any_case(words: Collection[str]) -> str:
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


def read_version(text: str) -> Version:
    """Also reads a vendor's build that PEP 440 does not allow. Raises InvalidVersion.

    What follows the release, as in `0.11.0-cu129` or `0.10.1+nv25.09+fix`, becomes its local part.
    """
    try:
        return Version(text)
    except InvalidVersion:
        build = _VENDOR_BUILD.fullmatch(text.strip())
        if build is None:
            raise
    local = ".".join(re.findall("[a-z0-9]+", build["build"].lower()))
    return Version(f"{build['release']}+{local}" if local else build["release"])


def _release(value: object) -> str:
    if not isinstance(value, str):
        # As a float, 0.20 has already become 0.2.
        raise ValueError(f'expected a version as text, such as "0.20.0"; got {value!r}')
    try:
        version = read_version(value)
    except InvalidVersion:
        raise ValueError(f"expected a version such as 0.35.0, got {value[:60]!r}") from None
    is_short = len(version.release) == 2 and str(version) == version.base_version
    return f"{version}.0" if is_short else str(version)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected text, got {repr(value)[:60]}")
    return value.strip()


_COUNT_SCHEMA = typed_or_text("integer", _NUMBER + "[kKmM]?$", minimum=1)
_SIZE_SCHEMA = typed_or_text("integer", _NUMBER + "([kKmMgGtT][iI]?)?[bB]?$", minimum=1)
_SECONDS_SCHEMA = typed_or_text("number", _NUMBER + "(s|sec|m|min|h)?$", exclusiveMinimum=0)
_UTILIZATION_SCHEMA = typed_or_text("number", _NUMBER + "%?$", exclusiveMinimum=0, maximum=1)
_SWITCH_SCHEMA = typed_or_text("boolean", _any_case(["true", "false", "yes", "no", "on", "off"]))

Count = Annotated[int, read_with(_positive(units.parse_count), _COUNT_SCHEMA)]
Size = Annotated[int, read_with(_positive(units.parse_bytes), _SIZE_SCHEMA)]
Seconds = Annotated[float, read_with(_positive(units.parse_seconds), _SECONDS_SCHEMA)]
Utilization = Annotated[float, read_with(_utilization, _UTILIZATION_SCHEMA)]
Switch = Annotated[bool, read_with(units.parse_bool, _SWITCH_SCHEMA)]
Release = Annotated[str, read_with(_release, typed_or_text("number", r"^v?[0-9]"))]
Text = Annotated[str, read_with(_text, WORD_SCHEMA | {"minLength": 1})]
LowercaseText = Annotated[Text, AfterValidator(str.lower)]
