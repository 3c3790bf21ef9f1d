"""The dimensions of popular models, so that they need neither the network nor a token."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

_DIMENSIONS = Path(__file__).with_name("dimensions.toml")
_HEADER = re.compile(r'^\["(.+)"\]$', re.MULTILINE)
_ALSO = re.compile(r"^also = \[([^]]*)", re.MULTILINE)


@cache
def _sections() -> dict[str, str]:
    """Each entry's text. Parsing them all would cost a cold command a twentieth of its time."""
    _, *pieces = _HEADER.split(_DIMENSIONS.read_text(encoding="utf-8"))
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@cache
def _entry(owner: str) -> dict[str, Any]:
    return tomllib.loads(_sections()[owner])


@cache
def _owners() -> dict[str, str]:
    """Each shipped Hub id, and the entry that holds its dimensions."""
    owners = {}
    for owner, text in _sections().items():
        also = _ALSO.search(text)
        owners.update(dict.fromkeys([owner, *(also[1].split('"')[1::2] if also else ())], owner))
    return owners


def shipped_models() -> list[str]:
    return sorted(_owners(), key=str.lower)


def shipped_config(model: str) -> dict[str, Any] | None:
    wanted = model.lower()
    owner = next((owner for name, owner in _owners().items() if name.lower() == wanted), None)
    return None if owner is None else _resolved(owner)


def _resolved(owner: str) -> dict[str, Any]:
    entry = _entry(owner)
    config = _resolved(entry["like"]) if "like" in entry else {}
    for key, value in _as_json(entry).items():
        is_update = key.endswith("_config") and key in config
        config[key] = config[key] | value if is_update else value
    return {key: value for key, value in config.items() if key not in ("like", "also")}


def _as_json(value: Any) -> Any:
    """A fresh copy, with the two things that TOML lacks: null, and a short way to repeat."""
    if isinstance(value, dict):
        if "repeat" in value:
            return value["repeat"] * value["times"]
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(value)
    return None if value == "null" else value


def hint_for(model: str) -> str:
    """A sentence, with its leading space, that names a shipped model with a similar name."""
    by_short_name = {name.split("/")[-1].lower(): name for name in _owners()}
    short_name = model[:200].split("/")[-1].lower()
    nearest = get_close_matches(short_name, by_short_name, n=1, cutoff=0.7)
    if not nearest or by_short_name[nearest[0]].lower() == model.lower():
        return ""
    return f" Did you mean '{by_short_name[nearest[0]]}'? Its dimensions are built in."
