"""A point of a sweep: its values with their lines, and how they become a run."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from profiler.core.redaction import Redactor
from profiler.core.requirement import without_credentials
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.core.workload import AnyWorkload, CommandWorkload, Workload
from profiler.engines.base.arguments import ArgumentTable
from profiler.scenario.model import ENV_PREFIX, LOAD_AXES, RUN_AXES, Model
from profiler.scenario.yaml_file import shorten

WORKLOAD = "workload"
"""The key under which a point holds its entry of `workloads`."""
_OTHER_SOURCES = {
    "install": ("engine_version", "image"),
    "engine_version": ("install",),
    "image": ("install",),
}
"""Each of these says which build runs, so a point's own replaces the shared others."""


@dataclass(frozen=True, eq=False)
class Choice:
    """One value of an axis. None is the default."""

    value: Any
    line: int | None = None
    is_shared: bool = False

    @cached_property
    def identity(self) -> Hashable:
        """Equal for two spellings of one value."""
        value: Any = self.value
        if isinstance(value, Model):
            return value.path or value.written
        return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value


Point: TypeAlias = dict[str, Choice]


def value_in(point: Point, name: str) -> Any:
    return point[name].value if name in point else None


def is_setting(name: str) -> bool:
    return name not in (*RUN_AXES, *LOAD_AXES, WORKLOAD) and not name.startswith(ENV_PREFIX)


def on_top_of(shared: Point, own: Point) -> Point:
    replaced = [
        other for name, others in _OTHER_SOURCES.items() if value_in(own, name) for other in others
    ]
    return {name: choice for name, choice in shared.items() if name not in replaced} | own


def choice_of(point: Point, name: str) -> Choice:
    """What `exclude` compares. A key that the point lacks may be in an object or the workload."""
    if name in point:
        return point[name]
    if name in LOAD_AXES:
        return Choice(getattr(value_in(point, WORKLOAD), name, None))
    parent, _, key = name.rpartition(".")
    outer = choice_of(point, parent).value if parent else None
    return Choice(outer.get(key) if isinstance(outer, dict) else None)


def keys_without_an_object(point: Point, table: ArgumentTable) -> list[str]:
    """The dotted keys of a feature that this point turns off, as a drafter is by null."""
    return [
        name
        for name in point
        if "." in name
        and (parent := point.get(root := name.partition(".")[0]))
        and parent.value is None
        and not parent.is_shared
        and table.is_off_when_null(root)
    ]


def with_whole_objects(point: Point, table: ArgumentTable) -> Point:
    """Put each dotted key into its object, and leave out the defaults. Raises ValueError."""
    given = {
        name: choice
        for name, choice in point.items()
        if choice.value is not None or name in LOAD_AXES  # null undoes a workload's own value
    }
    nested = [
        name
        for name, choice in point.items()
        if is_setting(name) and ("." in name or isinstance(choice.value, dict))
    ]
    if not nested:
        return given
    # A point's own values go on top of the shared ones, and a key on top of its object.
    names = sorted(
        {**dict.fromkeys(filter(is_setting, given)), **dict.fromkeys(nested)},
        key=lambda name: (not point[name].is_shared, name.count(".")),
    )
    merged = table.merge((name, point[name].value) for name in names)
    sources = {name.partition(".")[0]: point[name] for name in names}
    whole = {name: choice for name, choice in given.items() if not is_setting(name)}
    for name in merged:
        source = sources.get(name, point[nested[0]])
        is_same = source.value is merged[name]
        whole[name] = source if is_same else Choice(merged[name], source.line, source.is_shared)
    return whole


def workload_of(point: Point) -> AnyWorkload | None:
    """The point's entry of `workloads`, with its axes in place. Raises ValidationError."""
    entry: AnyWorkload | None = value_in(point, WORKLOAD)
    varied = {name: point[name].value for name in LOAD_AXES if name in point}
    if isinstance(entry, CommandWorkload) or not varied:
        return entry
    values = dict(entry or {}) | varied
    return Workload.model_validate({name: v for name, v in values.items() if v is not None})


def start_of(point: Point) -> Hashable:
    """Equal for points that differ only in their load, and so share a start."""
    return frozenset(
        (name, choice.identity)
        for name, choice in point.items()
        if name not in LOAD_AXES and name != WORKLOAD
    )


def run_of(point: Point, workloads: Iterable[AnyWorkload], common: RunSpec) -> RunSpec:
    # Each value was validated once when it was read; copying does not do so again.
    model, model_path = point["model"].value
    image = value_in(point, "image")
    engine = {
        "version": value_in(point, "engine_version"),
        "install": value_in(point, "install"),
        "image": image,
        "runtime": image and common.engine.runtime,
    }
    values = {name: choice.value for name, choice in point.items()}
    return common.model_copy(
        update={
            "model": model,
            "model_path": model_path,
            "engine": common.engine.model_copy(update=engine),
            "settings": Settings.model_construct(
                **{name: value for name, value in values.items() if is_setting(name)}
            ),
            "env": {
                name.removeprefix(ENV_PREFIX): value
                for name, value in values.items()
                if name.startswith(ENV_PREFIX)
            },
            "extra_args": values.get("extra_args", ()),
            "workloads": tuple(workloads),
            "compile_cache": values["compile_cache"],
        }
    )


def describe(point: Point) -> str:
    pairs = (f"{name}: {_show(name, choice.value)}" for name, choice in point.items())
    return "{" + ", ".join(pairs) + "}"


def _show(name: str, value: Any) -> str:
    if value is None:
        return "null"
    if name == "model":
        return shorten(value.written)
    if name == "extra_args":
        return shorten(" ".join(Redactor({}, value).args(value)))
    shown = Redactor({}).values({name: value})[name]
    return shorten(without_credentials(str(list(shown) if isinstance(shown, tuple) else shown)))
