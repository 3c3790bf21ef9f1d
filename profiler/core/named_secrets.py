"""The secrets that are known by their name or shape, and are no part of a run's id.

A change to these rules changes the ids of stored runs. Add new rules to `redaction.py`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

REDACTED = "<redacted>"

# "token" and "key" count only at the end: --long-prefill-token-threshold is no secret.
_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:(?:token|(?:api)?keys?|key[_-]id|auth|authorization)$"
    r"|(?:secret|pass(?:word|wd)?|credentials?)(?:$|[_-]))",
    re.I,
)
_SWITCH_VALUES = frozenset({"", "0", "1", "true", "false"})
# Replacing a shorter text wherever it occurs would damage figures in the log.
_SHORTEST_SEARCHED_SECRET = 6
_SECRET_SHAPES = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|(?<=://)[^/\s@]{1,500}(?=@)"
    r"|(?<=api_key['\"]: \[)[^\]]{1,2000}"
    r"|(?<=api_key=\[)[^\]]{1,2000}"
    r"|(?:(?<=api_key: Some\()|(?<=authtoken: Some\())[^)]{1,2000}"
    r"|(?:(?<=['\"]key['\"]:)|(?<=['\"]key['\"]: )|(?<=\bkey=))\d+"
)
_SIGNS_OF_SHAPES = ("hf_", "Bearer ", "://", "key", "authtoken")
"""Each shape has one of these, which are far quicker to look for."""
_QUOTED_FIELD = re.compile(
    r"\b(?P<name>[\w-]{1,80})(?:['\"]: ?|=)(?P<quote>['\"])(?P<value>[^'\"]{1,2000})(?P=quote)"
)
"""A field in JSON, or in what Python prints of a mapping or an object."""


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


_LISTED_FIELD = re.compile(r"(?:^|,)(?P<name>[\w.-]{1,80})=(?P<value>[^,]+)")
"""A field of an argument such as `kind=http,api_key=abc`."""


def _is_secret(name: str, value: str) -> bool:
    return is_secret_name(name) and value.lower() not in _SWITCH_VALUES


def _secret_arguments(args: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the position and text of each secret in `--flag a b`, `--flag=a` or `NAME=a`."""
    flag = ""
    for position, arg in enumerate(args):
        name, equals, value = arg.partition("=")
        if arg.startswith("-"):
            flag = "" if equals else arg
        elif _is_secret(flag, arg):
            yield position, arg
            continue
        if equals and _is_secret(name, value):
            yield position, value


def _without_secret(field: re.Match[str]) -> str:
    if not _is_secret(field["name"], field["value"]):
        return field[0]
    return field[0][: field.start("value") - field.start()] + REDACTED + field["quote"]


def map_named(change: Callable[[str, object], object], named: Mapping[str, Any]) -> dict[str, Any]:
    """Change each single value in JSON data. The items of a list have the list's name."""

    def changed(name: str, value: object) -> object:
        if isinstance(value, Mapping):
            return map_named(change, value)
        if isinstance(value, list):
            return [changed(name, each) for each in value]
        return change(name, value)

    return {name: changed(name, value) for name, value in named.items()}


class NamedSecrets:
    def __init__(
        self, env: Mapping[str, str], args: Sequence[str] = (), *, hides_home: bool = True
    ) -> None:
        fields = (
            field for text in (*env.values(), *args) for field in _QUOTED_FIELD.finditer(text)
        )
        named = (*env.items(), *((field["name"], field["value"]) for field in fields))
        listed = (field for arg in args for field in _LISTED_FIELD.findall(arg))
        secrets = {value for name, value in (*named, *listed) if _is_secret(name, value)}
        secrets |= {value for _, value in _secret_arguments(args)}
        searched = (secret for secret in secrets if len(secret) >= _SHORTEST_SEARCHED_SECRET)
        self._secrets = sorted(searched, key=len, reverse=True)
        self._home = f"{Path.home()}/" if hides_home and Path.home().name else None

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        if self._home:
            text = text.replace(self._home, "~/")
        if "'" in text or '"' in text:
            text = _QUOTED_FIELD.sub(_without_secret, text)
        if any(sign in text for sign in _SIGNS_OF_SHAPES):
            text = _SECRET_SHAPES.sub(REDACTED, text)
        return text

    def env(self, env: Mapping[str, str]) -> dict[str, str]:
        return {
            name: REDACTED if _is_secret(name, value) else self.text(value)
            for name, value in env.items()
        }

    def values(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """For JSON values, at any depth."""
        return map_named(self.value, named)

    def value(self, name: str, value: object) -> Any:
        if isinstance(value, str):
            return REDACTED if _is_secret(name, value) else self.text(value)
        # Most numbers under a name such as experts_per_token or num_keys are no secret.
        return REDACTED if type(value) is int and name.rpartition(".")[2] == "key" else value

    def args(self, args: Sequence[str]) -> tuple[str, ...]:
        shown = list(args)
        for position, secret in _secret_arguments(args):
            shown[position] = args[position].removesuffix(secret) + REDACTED
        return tuple(self.text(arg) for arg in shown)
