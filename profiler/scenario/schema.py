"""The JSON Schema of a scenario, for editors. The loader has the last word on what is valid."""

from typing import Any, TypeAlias

from pydantic import BaseModel, TypeAdapter

from profiler.core.search import Search, Searchable
from profiler.core.settings import ALIASES, Settings
from profiler.core.spec import CompileCacheChoice, EngineSpec, Timeouts, Workload
from profiler.core.thresholds import FIGURE_SPELLINGS
from profiler.core.value_types import Count, Switch
from profiler.scenario import keys
from profiler.scenario.cluster_options import Kubernetes, Slurm

_Schema: TypeAlias = dict[str, Any]

_NULL = {"type": "null"}
_TEXT = {"type": "string"}
# The loader takes these as the text that was typed.
_WORD = {"type": ["string", "number", "boolean"]}


def scenario_schema() -> _Schema:
    engine = _fields(EngineSpec)
    engine["command"]["anyOf"] = [_TEXT, _list(_WORD)]
    engine["image"]["anyOf"] = [_TEXT, _NULL]
    workload = _fields(Workload)
    workload["prompt_tokens"]["anyOf"] = _one_or_more(_ref("count"))
    values = _axis_values(engine["version"])
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "kvscope scenario",
        **_mapping(
            _top_level(engine, workload),
            "#",
            patterns={r"^(x-|\$schema$)": {}},
        ),
        "anyOf": [{"required": [key]} for key in ("model", "sweep", "include")],
        "definitions": {
            "count": TypeAdapter(Count).json_schema(),
            "point": _mapping({name: _ref(name) for name in keys.AXES}, "#/definitions/point"),
            **values,
        },
    }


def _axis_values(version: _Schema) -> dict[str, _Schema]:
    values = _fields(Settings)
    values["cudagraph_capture_sizes"]["anyOf"] = [*_one_or_more(_ref("count")), _NULL]
    values["hf_overrides"]["anyOf"] = [{"type": "object"}, _TEXT, _NULL]
    values["cudagraph_mode"]["anyOf"].append({"const": False})  # `off`, to a YAML 1.1 reader
    values["revision"]["anyOf"] = [_WORD, _NULL]
    cache = TypeAdapter(CompileCacheChoice).json_schema()
    return values | {
        "model": _described("A Hub id, a model folder or a config file.", _TEXT),
        "engine_version": version,
        "compile_cache": _described(
            "cold: an empty cache. warm: filled first. shared: the engine's own, as it is.",
            *cache["anyOf"],
            _NULL,
        ),
    }


def _top_level(engine: dict[str, _Schema], workload: dict[str, _Schema]) -> dict[str, _Schema]:
    def section(key: str, description: str, properties: dict[str, _Schema]) -> _Schema:
        return _described(description, _mapping(properties, f"#/properties/{key}/anyOf/0"), _NULL)

    points = [_list(_ref("point")), _ref("point"), _NULL]
    axes = {name: {"anyOf": _one_or_more(_ref(name))} for name in keys.AXES}
    engine_section = section("engine", "The engine to start.", engine)
    engine_section["anyOf"] += engine["name"]["anyOf"]
    search = section("find", "Search for a setting's limit at each point.", _keys(Search))
    search["anyOf"] += TypeAdapter(Searchable).json_schema()["anyOf"]
    return {
        "description": _described("What this scenario is for.", _TEXT),
        "model": _ref("model"),
        "engine": engine_section,
        "settings": section(
            "settings", "Shared by every run.", {name: _ref(name) for name in keys.SETTINGS}
        ),
        "sweep": section("sweep", "Axes, whose full product is run.", axes),
        "include": _described("Extra points, each on top of the shared settings.", *points),
        "exclude": _described("Drops the swept points that match all keys of an entry.", *points),
        "workload": section("workload", "Requests that are all in flight at once.", workload),
        "repeats": _described("Runs of each point.", _ref("count")),
        "env": _described(
            "The server's extra environment variables.",
            {"type": "object", "additionalProperties": _WORD},
            _NULL,
        ),
        "extra_args": _described(
            "Flags passed through to the engine.", _TEXT, {"type": "array", "items": _WORD}, _NULL
        ),
        "compile_cache": _ref("compile_cache"),
        "timeouts": section("timeouts", "Limits on each phase of a run.", _fields(Timeouts)),
        "thresholds": section(
            "thresholds",
            "How much worse each figure may get in `kvscope compare`, as in 1% or 256MiB.",
            {name: {"type": ["string", "number"]} for name in FIGURE_SPELLINGS},
        ),
        "find": search,
        "skip_hopeless": _described(
            "Record points that cannot start as skipped.",
            *TypeAdapter(Switch).json_schema()["anyOf"],
        ),
        "slurm": section("slurm", "For `kvscope submit --to slurm`.", _keys(Slurm)),
        "kubernetes": section(
            "kubernetes", "For `kvscope submit --to kubernetes`.", _keys(Kubernetes)
        ),
    }


def _fields(owner: type[BaseModel]) -> dict[str, _Schema]:
    """Each field as a description and a list of forms, without pydantic's titles."""
    fields = {}
    for name, schema in owner.model_json_schema()["properties"].items():
        forms = [form for outer in schema.get("anyOf", []) for form in outer.get("anyOf", [outer])]
        fields[name] = _described(schema.get("description", f"The {name}."), *forms)
        if schema.get("default") is not None:
            fields[name]["default"] = schema["default"]
    return fields


def _keys(owner: type[BaseModel]) -> dict[str, _Schema]:
    """The values are left to the loader."""
    return {name: {"description": each.description} for name, each in owner.model_fields.items()}


def _mapping(
    properties: dict[str, _Schema], pointer: str, patterns: dict[str, _Schema] | None = None
) -> _Schema:
    """A closed mapping. Other spellings are patterns, so that completion offers only one."""
    spellings: dict[str, _Schema] = {}
    for name in properties:
        words = [name, *(alias for alias, setting in ALIASES.items() if setting == name)]
        if "_" in name:
            pattern = "|".join(words).replace("_", "[-_]")
            spellings[f"^({pattern})$"] = {"$ref": f"{pointer}/properties/{name}"}
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": spellings | (patterns or {}),
        "additionalProperties": False,
    }


def _described(description: str, *forms: _Schema) -> _Schema:
    return {"description": description, "anyOf": list(forms)}


def _ref(name: str) -> _Schema:
    return {"$ref": f"#/definitions/{name}"}


def _list(item: _Schema) -> _Schema:
    return {"type": "array", "items": item, "minItems": 1}


def _one_or_more(item: _Schema) -> list[_Schema]:
    return [_list(item), item]
