"""What to tell the writer of a scenario about a key that is unknown or is not allowed."""

from collections.abc import Collection
from difflib import get_close_matches

from profiler.core.errors import did_you_mean
from profiler.core.settings import ALIASES, SETTING_NAMES
from profiler.engines.base.arguments import ArgumentTable
from profiler.engines.registry import get_engine
from profiler.scenario.model import (
    AXES,
    ENV_PREFIX,
    LOAD_AXES,
    SECTION_KEYS,
    TOP_LEVEL,
    VARIABLE_NAME,
)

_SETTINGS_HOME = "under `settings` or `sweep`"
_HOMES = {
    **{
        key: f"under `{name}`"
        for name in ("timeouts", "workload", "engine")
        for key in SECTION_KEYS[name]
    },
    **dict.fromkeys(TOP_LEVEL, "at the top level"),
    "engine_version": "under `sweep`, or under `engine` as `version`",
}
_AMONG_SETTINGS = {
    "version": "The engine's version is `engine_version` in a sweep, or `version` under `engine`.",
    "settings": "Write the settings directly here, without that key.",
}
_AMONG_AXES = _AMONG_SETTINGS | {
    "env": "Each variable is an axis of its own, as in `env.NAME`.",
    "command": "List each load generator's command under `workloads`.",
    **dict.fromkeys(("workload", "workloads"), f"The load's axes are {', '.join(LOAD_AXES)}."),
}


def why_not_a_key(name: str, engine: str) -> str | None:
    """For a variable, or for an argument that the engine has."""
    if name.startswith(ENV_PREFIX):
        is_valid = VARIABLE_NAME.fullmatch(name.removeprefix(ENV_PREFIX))
        return None if is_valid else "not a variable's name. Write it as `env.NAME: value`."
    root = name.partition(".")[0]
    flag = f"--{root.replace('_', '-')}"
    return None if root in AXES else get_engine(engine).why_not_an_extra_arg(flag)


def advice_on_unknown(key: str, valid: Collection[str], table: ArgumentTable) -> str:
    """`valid` are the keys of the section that holds it."""
    name = table.name_of(key)
    takes_settings = SETTING_NAMES[0] in valid
    special = _AMONG_AXES if valid is AXES else _AMONG_SETTINGS
    if takes_settings and (advice := special.get(name.partition(".")[0])):
        return advice
    if name in valid:
        return "A workload is either a `command` or requests that kvscope sends, not both."
    if name.startswith(ENV_PREFIX):
        return "It belongs under `sweep`. A variable that all runs share belongs under `env`."
    if "." in name and takes_settings:
        return table.advice_on_unknown(name)
    homes = dict.fromkeys(table.names, _SETTINGS_HOME) | _HOMES
    if home := homes.get(name.partition(".")[0]):
        return f"It belongs {home}."
    own = [*valid, *(table.names if takes_settings else ())]
    spellings = [*own, *(alias for alias, setting in ALIASES.items() if setting in valid)]
    nearest = next(iter(get_close_matches(name, [*spellings, *homes], n=1, cutoff=0.75)), None)
    if nearest and nearest not in spellings:
        return f"Did you mean '{nearest}'? It belongs {homes[nearest]}."
    if key.isupper() and not nearest:
        return "Environment variables belong under `env`, at the top level. An axis is `env.NAME`."
    if takes_settings and (nearest is None or nearest in table.names):
        return table.advice_on_unknown(name)
    return did_you_mean(name, spellings)
