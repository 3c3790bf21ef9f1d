"""Reads any of an engine's arguments as a setting, by a table of their names and types.

An argument may be a secret, so no message shows a value that is free text.
"""

import csv
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from profiler.core.errors import did_you_mean, sentence
from profiler.core.settings import ALIASES, SETTING_NAMES, Settings, canonical_name, json_value
from profiler.core.units import parse_bool, parse_count
from profiler.core.value_types import as_list

_NEAR = 0.75
_OTHER_BUILDS = "If another build of the engine has it, pass it in `extra_args`."


class ArgumentType(NamedTuple):
    kind: str = "json"
    """switch, integer, number, text, object, or json for any value."""
    form: str = ""
    """`bare`: a switch that has no opposite. `words`: a list after one flag. `repeated`: a list
    with a flag for each item. `optional`: text or `true`. `open`: plugins add to its choices."""
    default: str = ""
    """As on a command line, where it is a plain value. `null` means that there is none."""
    short: str = ""
    release: str = ""
    """The newest release in which it was seen."""
    choices: tuple[str, ...] = ()

    @property
    def is_list(self) -> bool:
        return self.form in ("words", "repeated")


class WrongArgumentError(ValueError):
    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path
        """The keys that lead to the fault, within the value."""

    def below(self, name: str) -> str:
        """The dotted name of what is wrong."""
        return ".".join([name, *(key.partition("=")[0][:60] for key in self.path)])


class ArgumentTable:
    """A nested key has a dotted name, as in `speculative_config.method`."""

    def __init__(self, path: Path, release: str, own_names: Mapping[str, str]) -> None:
        """`own_names` are the nested keys that are fields of `Settings`, with those names."""
        with path.open(encoding="utf-8", newline="") as file:
            self.types = {
                row.pop("name"): ArgumentType(choices=tuple(row.pop("choices").split()), **row)
                for row in csv.DictReader(file)
            }
        self.release = release
        """The one whose choices the table has."""
        self._own_names = own_names
        self._keys: dict[str, list[str]] = {}
        for name in self.types:
            parent, _, key = name.rpartition(".")
            self._keys.setdefault(parent, []).append(key)

    @property
    def names(self) -> list[str]:
        """Of the settings, without nested keys."""
        return list(dict.fromkeys([*SETTING_NAMES, *self._keys[""]]))

    def name_of(self, key: str) -> str:
        """A key's proper spelling. Where an object takes any key, that stays as written."""
        first, *others = key.strip().split(".")
        name = canonical_name(first)
        for each in others:
            name += "." + (each.replace("-", "_").lower() if name in self._keys else each)
        return self._own_names.get(name, name)

    def type_of(self, name: str) -> ArgumentType | None:
        """None if there is no such argument or key."""
        if name in self.types:
            return self.types[name]
        parent, _, key = name.rpartition(".")
        outer = self.type_of(parent) if key and parent not in self._keys else None
        return ArgumentType() if outer and outer.kind in ("object", "json") else None

    def is_off_when_null(self, name: str) -> bool:
        """Whether it is an object that turns a feature on, and has no default to add keys to."""
        found = self.types.get(name)
        return found is not None and (found.kind, found.default) == ("object", "null")

    def advice_on_unknown(self, name: str) -> str:
        parent, _, key = name.rpartition(".")
        if not self.type_of(parent) and parent:
            return self.advice_on_unknown(parent)
        if parent not in self._keys:
            return f"{parent} has no keys." if key else "A key is missing after the dot."
        known = self._keys[parent] if parent else [*self.names, *ALIASES]
        # Unless one name is very near, a loose guess is better made among the common settings.
        common = known if parent else [*SETTING_NAMES, *ALIASES]
        tries = ((known, 0.85), (common, 0.7), (known, 0.55))
        nearest = next(
            filter(None, (get_close_matches(key, each, 1, near) for each, near in tries)), []
        )
        guess = f"Did you mean '{'.'.join(filter(None, (parent, *nearest)))}'? " if nearest else ""
        return guess + _OTHER_BUILDS

    def read(self, name: str, value: object, checks_choices: bool) -> Any:
        """The value of a known argument, as JSON. Raises WrongArgumentError."""
        wanted = self.type_of(name)
        assert wanted is not None
        if value is None or (value == "None" and wanted.kind != "json"):
            return None
        if wanted.kind == "object":
            return self._object(name, _from_text(value), checks_choices)
        try:
            if not wanted.is_list:
                return _scalar(wanted, value, checks_choices)
            return [_item(wanted, each, checks_choices) for each in as_list(value)] or None
        except ValueError as error:
            raise WrongArgumentError(sentence(str(error))) from None

    def _object(self, name: str, value: object, checks_choices: bool) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise WrongArgumentError("expected a mapping of keys to values, its JSON, or null.")
        if name not in self._keys:
            try:
                return dict(json_value(dict(value)))
            except ValueError as error:
                raise WrongArgumentError(sentence(str(error))) from None
        read: dict[str, Any] = {}
        for written in map(str, value):
            key = written.replace("-", "_").lower()
            if "." in key:
                raise WrongArgumentError("write a dotted key whole, or nest the mappings.", written)
            if key not in self._keys[name]:
                advice = self.advice_on_unknown(f"{name}.{key}")
                raise WrongArgumentError(f"unknown key. {advice}", written)
            if key in read:
                raise WrongArgumentError("given twice, under two spellings.", written)
            try:
                read[key] = self.read(f"{name}.{key}", value[written], checks_choices)
            except WrongArgumentError as error:
                raise WrongArgumentError(str(error), written, *error.path) from None
        return {key: each for key, each in read.items() if each is not None}

    def merge(self, given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Put the values of dotted keys into their objects. A later value wins; None removes one.

        Raises ValueError.
        """
        merged: dict[str, Any] = {}
        for name, value in given:
            _put(merged, name.split("."), value)
        for nested, own in self._own_names.items():
            parent, _, key = nested.partition(".")
            if key in merged.get(parent, ()):
                value = getattr(Settings.parse({own: merged[parent].pop(key)}), own)
                if merged.setdefault(own, value) != value:
                    raise ValueError(f"{own} is given twice, also within {parent}. Keep one.")
        return {name: value for name, value in merged.items() if value != {}}

    def read_settings(self, given: object, version: str | None = None) -> Settings:
        """Read names and values as people type them. Raises ValueError, naming each fault."""
        if not isinstance(given, Mapping):
            return Settings.parse(given)
        if all(key in SETTING_NAMES for key in given):
            with suppress(ValueError):  # a fault is named below, with any others
                return Settings.parse(given)
        read: dict[str, Any] = {}
        faults = []
        for key, value in given.items():
            name = self.name_of(str(key))
            try:
                if name in read:
                    raise ValueError(f"{name} is given twice, under two spellings.")
                read[name] = self._setting(str(key), name, value, version in (None, self.release))
            except WrongArgumentError as error:
                faults.append(f"{error.below(name)}: {error}")
            except ValueError as error:
                faults.append(str(error))
        if faults:
            raise ValueError(" ".join(faults))
        return Settings.parse(self.merge(sorted(read.items(), key=lambda each: each[0].count("."))))

    def _setting(self, key: str, name: str, value: object, checks_choices: bool) -> Any:
        if name in SETTING_NAMES:
            value = _from_text(value) if name == "hf_overrides" else value
            return getattr(Settings.parse({name: value}), name)
        if self.type_of(name) is None:
            raise ValueError(f"Unknown setting '{key}'. {self.advice_on_unknown(name)}")
        return self.read(name, value, checks_choices)


def _put(target: dict[str, Any], path: list[str], value: object) -> None:
    key, *inner = path
    if inner and value is None and not isinstance(target.get(key), dict):
        return
    if inner:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        _put(target[key], inner, value)
    elif value is None:
        target.pop(key, None)
    elif isinstance(value, dict) and isinstance(target.get(key), dict):
        for name, each in value.items():
            _put(target[key], [name], each)
    else:
        target[key] = deepcopy(value) if isinstance(value, dict) else value


def _from_text(value: object) -> object:
    """An object may be given as the JSON that its flag takes."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise WrongArgumentError("it is not valid JSON.") from None
    return value


def _item(wanted: ArgumentType, value: object, checks_choices: bool) -> object:
    if isinstance(value, Mapping) and wanted.kind == "text":  # such as a LoRA module
        return json.dumps(json_value(dict(value)))
    return _scalar(wanted, value, checks_choices)


def _scalar(wanted: ArgumentType, value: object, checks_choices: bool) -> object:
    if wanted.kind == "json":
        return json_value(value)
    if wanted.kind == "switch":
        return parse_bool(value)
    if wanted.kind == "number":
        return _number(value)
    if wanted.form == "optional" and value is True:
        return value
    read = parse_count(value) if wanted.kind == "integer" else _text(value)
    if not wanted.choices or str(read) in wanted.choices:
        return read
    spelled = {choice.replace("-", "_").lower(): choice for choice in wanted.choices}
    word = str(read).replace("-", "_").lower()
    if word in spelled:
        return spelled[word]
    is_wrong = wanted.form != "open" or get_close_matches(word, spelled, n=1, cutoff=_NEAR)
    if checks_choices and is_wrong:
        listed = f"Choose from: {', '.join(wanted.choices)}."
        hint = did_you_mean(word, wanted.choices) if isinstance(read, str) else listed
        raise ValueError(f"{str(value)[:60]!r} is not a valid value. {hint} {_OTHER_BUILDS}")
    return read


def _number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("expected a number")
    return int(number) if number.is_integer() else number


def _text(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("expected one value, as text")
    return str(value)
