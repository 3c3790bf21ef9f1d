"""Which keys go where in a scenario, and what to say about one that does not."""

from collections.abc import Collection
from difflib import get_close_matches

from profiler.core.errors import did_you_mean
from profiler.core.settings import ALIASES, SETTING_NAMES, canonical_name
from profiler.core.spec import EngineSpec, Timeouts, Workload

TOP_LEVEL = (
    "description",
    "model",
    "engine",
    "settings",
    "sweep",
    "include",
    "exclude",
    "workload",
    "repeats",
    "env",
    "extra_args",
    "compile_cache",
    "timeouts",
    "thresholds",
    "find",
    "skip_hopeless",
    "slurm",
    "kubernetes",
)
SETTINGS = SETTING_NAMES
RUN_AXES = ("model", "engine_version", "compile_cache")
AXES = RUN_AXES + SETTINGS

_HOMES = {
    **dict.fromkeys(Timeouts.model_fields, "under `timeouts`"),
    **dict.fromkeys(Workload.model_fields, "under `workload`"),
    **dict.fromkeys(EngineSpec.model_fields, "under `engine`"),
    **dict.fromkeys(SETTINGS, "under `settings` or `sweep`"),
    **dict.fromkeys(TOP_LEVEL, "at the top level"),
    "engine_version": "under `sweep`, or under `engine` as `version`",
}


def is_ignored(key: str) -> bool:
    """Top-level keys that hold YAML anchors or speak to an editor."""
    return key.startswith("x-") or key == "$schema"


def advice_on_unknown(key: str, valid: Collection[str]) -> str:
    name = canonical_name(key)
    takes_settings = SETTINGS[0] in valid
    if takes_settings and name == "version":
        return "The engine's version is `engine_version` in a sweep, or `version` under `engine`."
    if takes_settings and name == "settings":
        return "Write the settings directly here, without that key."
    if name in _HOMES:
        return f"It belongs {_HOMES[name]}."
    spellings = [*valid, *(alias for alias, setting in ALIASES.items() if setting in valid)]
    nearest = get_close_matches(name, [*spellings, *_HOMES], n=1, cutoff=0.75)
    if nearest and nearest[0] not in spellings:
        return f"Did you mean '{nearest[0]}'? It belongs {_HOMES[nearest[0]]}."
    if key.isupper() and not nearest:
        return "Environment variables belong under `env`, at the top level."
    advice = did_you_mean(name, spellings)
    return f"{advice} Other vLLM flags go in `extra_args`." if takes_settings else advice
