"""Reads a scenario's top level and puts its parts together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from profiler.core.search import Search
from profiler.core.spec import RunSpec, Timeouts, Workload
from profiler.core.value_types import Count, Switch
from profiler.scenario import keys
from profiler.scenario.checker import Checker
from profiler.scenario.cluster_options import Kubernetes, Slurm
from profiler.scenario.expand import MAX_RUNS, Sweep, expand
from profiler.scenario.launch import read_engine, read_env, read_extra_args
from profiler.scenario.points import Choice, PointReader
from profiler.scenario.sections import read_nested, read_search, read_thresholds
from profiler.scenario.tree import Allowance, Entries, Node, is_null, tree_from_python
from profiler.scenario.yaml_file import read_tree

_Section = TypeVar("_Section", bound=BaseModel)
_UNNAMED = "scenario"


@dataclass(frozen=True)
class Scenario:
    name: str
    """The file's stem."""
    runs: tuple[RunSpec, ...]
    """In the file's order, the last axis changing fastest. The repeats of a point are adjacent."""
    notes: tuple[str, ...]
    """Things worth telling the user, one line each."""
    thresholds: Mapping[str, str]
    """By figure, for `compare`."""
    search: Search | None = None
    skips_hopeless: bool = False
    slurm: Slurm = field(default_factory=Slurm)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)


class _Scalars(BaseModel, defer_build=True):
    repeats: Count = 1
    skip_hopeless: Switch = False


def load_scenario(path: Path) -> Scenario:
    """Read a YAML or JSON file. An `InputError` lists its faults, one on each line."""
    tree, file_notes = read_tree(path)
    scenario = _read(path.stem, tree, path.parent.resolve(), Checker(str(path)))
    return replace(scenario, notes=(*file_notes, *scenario.notes))


def scenario_from_dict(data: Mapping[str, Any], base: Path) -> Scenario:
    """Read what a file would hold. Relative paths start from the folder `base`."""
    tree = tree_from_python(data, Allowance(_UNNAMED))
    return _read(_UNNAMED, tree, base.resolve(), Checker(_UNNAMED))


def _read(name: str, tree: Node, base: Path, check: Checker) -> Scenario:
    top = _top_level(tree, check)
    without_runs = Scenario(
        name,
        runs=(),
        notes=(),
        thresholds=read_thresholds(top.get("thresholds"), check),
        search=read_search(top.get("find"), check),
        skips_hopeless=bool(_scalar("skip_hopeless", top, check)),
        slurm=read_nested(Slurm, top.get("slurm"), "slurm", check),
        kubernetes=read_nested(Kubernetes, top.get("kubernetes"), "kubernetes", check),
    )
    runs, search = _read_runs(tree, top, base, check), without_runs.search
    if search and any(getattr(run.settings, search.largest) for run in runs):
        check.fault(
            top["find"].line,
            f"find: {search.largest} is searched for, and cannot be set too. For a ceiling, "
            f"write find: {{largest: {search.largest}, up_to: N}}.",
        )
    workload = runs[0].workload
    needed = workload.longest_request if workload else 0
    if search and search.largest == "max_model_len" and (search.up_to or needed) < needed:
        check.fault(top["find"].line, f"find.up_to is below the workload's {needed:,} tokens.")
    check.raise_faults()
    return replace(without_runs, runs=runs, notes=tuple(check.notes))


def _scalar(key: str, top: dict[str, Node], check: Checker) -> Any:
    return check.field(_Scalars, key, top[key], key) if key in top else None


def _read_runs(tree: Node, top: dict[str, Node], base: Path, check: Checker) -> tuple[RunSpec, ...]:
    sweep = _read_sweep(top, base, check)
    _check_every_point_has_a_model(sweep, tree.line, check)
    if sweep.most_runs > MAX_RUNS:
        factors = [f"{len(choices):,} {name}" for name, choices in sweep.axes.items()]
        factors += [f"{sweep.repeats:,} repeats"] if sweep.repeats > 1 else []
        blamed = top.get("sweep") or top.get("repeats") or tree
        check.fault(
            blamed.line,
            f"this asks for {sweep.most_runs:,} runs ({' × '.join(factors)}"
            f"{', with `include`' if sweep.include else ''}); the limit is {MAX_RUNS:,}. "
            "Use fewer values or split the scenario.",
        )
    check.raise_faults()
    runs = expand(sweep, check)
    check.raise_faults()
    return runs


def _top_level(tree: Node, check: Checker) -> dict[str, Node]:
    if isinstance(tree, Entries):
        tree = Entries(tuple(e for e in tree.entries if not keys.is_ignored(e.key)), tree.line)
    entries = check.known_entries(tree, "the scenario", keys.TOP_LEVEL)
    if not isinstance(tree, Entries):
        check.raise_faults()
    return {name: entry.value for name, entry in entries.items() if not is_null(entry.value)}


def _read_sweep(top: dict[str, Node], base: Path, check: Checker) -> Sweep:
    if "description" in top:
        check.text(top["description"], "description")
    common = RunSpec(
        model="",
        engine=read_engine(top.get("engine"), base, check),
        env=read_env(top.get("env"), check),
        extra_args=read_extra_args(top.get("extra_args"), check),
        workload=_section(Workload, top, "workload", check),
        timeouts=_section(Timeouts, top, "timeouts", check) or Timeouts(),
    )
    reader = PointReader(base, check)
    base_point = {
        "engine_version": Choice(common.engine.version, common.engine.version, None),
        "compile_cache": Choice(common.compile_cache, common.compile_cache, None),
        **{key: reader.choice(key, top[key], key) for key in keys.RUN_AXES if key in top},
        **reader.point(top.get("settings"), "settings", keys.SETTINGS),
    }
    repeats = _scalar("repeats", top, check)
    return Sweep(
        common=common,
        base=base_point,
        axes=reader.axes(top.get("sweep")),
        include=reader.points(top.get("include"), "include"),
        exclude=reader.points(top.get("exclude"), "exclude"),
        repeats=repeats or 1,
    )


def _section(
    kind: type[_Section], top: dict[str, Node], where: str, check: Checker
) -> _Section | None:
    if where not in top:
        return None
    values = {}
    for name, entry in check.known_entries(top[where], where, kind.model_fields).items():
        if not is_null(entry.value):
            read = check.counts if name == "prompt_tokens" else check.field
            values[name] = read(kind, name, entry.value, f"{where}.{name}")
    return kind.model_validate({name: value for name, value in values.items() if value is not None})


def _check_every_point_has_a_model(sweep: Sweep, line: int | None, check: Checker) -> None:
    if "model" in sweep.base:
        return
    unnamed = [line for line, point in sweep.include if "model" not in point]
    no_model_at_all = len(unnamed) == len(sweep.include)
    if "model" not in sweep.axes and (sweep.has_product or no_model_at_all):
        check.fault(line, "`model` is missing. Give a Hub id, a model folder or a config file.")
        return
    for point_line in unnamed:
        check.fault(point_line, "include: this point needs a `model`, as the top level has none.")
