"""The dimensions of popular models, so that they need neither the network nor a token."""

import tomllib
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

_DIMENSIONS = Path(__file__).with_name("dimensions.toml")


@cache
def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads(_DIMENSIONS.read_text(encoding="utf-8"))


@cache
def _owners() -> dict[str, str]:
    """Each shipped Hub id, and the entry that holds its dimensions."""
    return {
        model: owner
        for owner, entry in _entries().items()
        for model in (owner, *entry.get("also", ()))
    }


def shipped_models() -> list[str]:
    return sorted(_owners(), key=str.lower)


def shipped_config(model: str) -> dict[str, Any] | None:
    wanted = model.lower()
    owner = next((owner for name, owner in _owners().items() if name.lower() == wanted), None)
    return None if owner is None else _resolved(owner)


def _resolved(owner: str) -> dict[str, Any]:
    entry = _entries()[owner]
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
