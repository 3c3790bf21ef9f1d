"""Loads a scenario, and expands its axes and listed points into runs."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from profiler.core.settings import AUTO_FIT, GRAPH_SETTINGS, Settings
from profiler.core.spec import EngineSpec, RunSpec, Search
from profiler.scenario.cluster_options import Kubernetes, Slurm
from profiler.scenario.document import Document
from profiler.scenario.model import RUN_AXES, Model, ScenarioFile
from profiler.scenario.yaml_file import Allowance, read_tree, shorten, tree_from_python

MAX_RUNS = 10_000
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
    skip_hopeless: bool = False
    slurm: Slurm = field(default_factory=Slurm)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)


@dataclass(frozen=True)
class _Choice:
    """One value of an axis. None is the default."""

    value: Any
    line: int | None = None

    @property
    def identity(self) -> Hashable:
        """Equal for two spellings of one value."""
        if isinstance(self.value, Model):
            return self.value.path or self.value.written
        return (
            json.dumps(self.value, sort_keys=True) if isinstance(self.value, dict) else self.value
        )


_Point: TypeAlias = dict[str, _Choice]


@dataclass(frozen=True)
class _Sweep:
    common: RunSpec
    """What no axis can change: the command, env, extra arguments, workload and timeouts."""
    base: _Point
    axes: dict[str, list[_Choice]]
    include: list[tuple[int | None, _Point]]
    exclude: list[tuple[int | None, _Point]]
    repeats: int

    @property
    def has_product(self) -> bool:
        """A scenario with only `include` runs just the points that it lists."""
        return bool(self.axes) or not self.include

    @property
    def most_runs(self) -> int:
        """The count before exclusions, which would take the whole product to apply."""
        swept = math.prod(map(len, self.axes.values())) if self.has_product else 0
        return (swept + len(self.include)) * self.repeats


def examples() -> dict[str, str]:
    """The text of each shipped scenario, by its name without `.yaml`."""
    package = Path(__file__).parent
    in_wheel, in_checkout = package / "examples", package.parents[1] / "scenarios"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.yaml"))}


def load_scenario(path: Path) -> Scenario:
    """Read a YAML or JSON file. An `InputError` lists its faults, one on each line."""
    tree, file_notes = read_tree(path)
    scenario = _read(path.stem, Document(tree, str(path)), path.parent.resolve())
    return replace(scenario, notes=(*file_notes, *scenario.notes))


def scenario_from_dict(data: Mapping[str, Any], base: Path) -> Scenario:
    """Read what a file would hold. Relative paths start from the folder `base`."""
    tree = tree_from_python(data, Allowance(_UNNAMED))
    return _read(_UNNAMED, Document(tree, _UNNAMED), base.resolve())


def _read(name: str, document: Document, folder: Path) -> Scenario:
    file = document.validate(folder)
    sweep = _sweep_of(file, document)
    _check_size(sweep, document)
    document.raise_faults()
    runs = _expand(sweep, document)
    document.raise_faults()
    if file.find:
        _check_search(file.find, runs, document)
        document.raise_faults()
    return Scenario(
        name,
        runs,
        notes=tuple(document.notes),
        thresholds=file.thresholds,
        search=file.find,
        skip_hopeless=file.skip_hopeless,
        slurm=file.slurm,
        kubernetes=file.kubernetes,
    )


def _sweep_of(file: ScenarioFile, document: Document) -> _Sweep:
    def point(values: Mapping[str, Any], *at: str | int) -> _Point:
        return {name: _Choice(value, document.line(*at, name)) for name, value in values.items()}

    def points(key: str) -> list[tuple[int | None, _Point]]:
        listed = ((n, values) for n, values in enumerate(getattr(file, key)) if values is not None)
        return [(document.line(key, n), point(values, key, n)) for n, values in listed]

    run_axes = {
        "engine_version": file.engine.version,
        "compile_cache": file.compile_cache,
        "model": file.model,
    }
    return _Sweep(
        common=RunSpec(
            model="",
            engine=EngineSpec(**dict(file.engine)),
            env=file.env,
            extra_args=file.extra_args,
            workload=file.workload,
            timeouts=file.timeouts,
        ),
        base=point(run_axes) | point(file.settings, "settings"),
        axes={
            name: [_Choice(each, document.line("sweep", name, n)) for n, each in enumerate(values)]
            for name, values in file.sweep.items()
        },
        include=points("include"),
        exclude=points("exclude"),
        repeats=file.repeats,
    )


def _check_size(sweep: _Sweep, document: Document) -> None:
    if sweep.most_runs > MAX_RUNS:
        factors = [f"{len(choices):,} {name}" for name, choices in sweep.axes.items()]
        factors += [f"{sweep.repeats:,} repeats"] if sweep.repeats > 1 else []
        document.fault(
            document.line("sweep" if "sweep" in document.data else "repeats"),
            f"this asks for {sweep.most_runs:,} runs ({' × '.join(factors)}"
            f"{', with `include`' if sweep.include else ''}); the limit is {MAX_RUNS:,}. "
            "Use fewer values or split the scenario.",
        )


def _check_search(search: Search, runs: tuple[RunSpec, ...], document: Document) -> None:
    line = document.line("find")
    if any(getattr(run.settings, search.largest) for run in runs):
        document.fault(
            line,
            f"find: {search.largest} is searched for, and cannot be set too. For a ceiling, "
            f"write find: {{largest: {search.largest}, up_to: N}}.",
        )
    needed = runs[0].workload.longest_request if runs[0].workload else 0
    if search.largest == "max_model_len" and (search.up_to or needed) < needed:
        document.fault(line, f"find.up_to is below the workload's {needed:,} tokens.")


def _expand(sweep: _Sweep, document: Document) -> tuple[RunSpec, ...]:
    asked = _not_excluded(list(_product(sweep)), sweep, document)
    asked += [sweep.base | point for _, point in sweep.include]
    if not asked:
        document.fault(
            sweep.exclude[0][0], "exclude removes every point, so nothing is left to run."
        )
    points = _distinct(_without_idle_settings(asked, document), document)
    _check_workload_fits(points, sweep, document)
    _note_small_token_budgets(points, document)
    firsts = (_first_run(point, sweep.common) for point in points)
    return tuple(
        run.model_copy(update={"repeat": repeat}) if repeat else run
        for run in firsts
        for repeat in range(sweep.repeats)
    )


def _product(sweep: _Sweep) -> Iterator[_Point]:
    if sweep.has_product:
        for choices in product(*sweep.axes.values()):
            yield sweep.base | dict(zip(sweep.axes, choices, strict=True))


def _not_excluded(points: list[_Point], sweep: _Sweep, document: Document) -> list[_Point]:
    # An index, since thousands of rules may meet thousands of points.
    holders: dict[tuple[str, Hashable], set[int]] = defaultdict(set)
    for name in {name for _, rule in sweep.exclude for name in rule}:
        for index, point in enumerate(points):
            holders[name, point[name].identity if name in point else None].add(index)
    excluded: set[int] = set()
    for line, rule in sweep.exclude:
        if not rule:
            document.fault(line, "exclude: an empty entry would match every point.")
            continue
        matched = set.intersection(*(holders[name, rule[name].identity] for name in rule))
        if not matched:
            document.note(line, f"exclude: {_describe(rule)} matches no point of the sweep.")
        excluded |= matched
    return [point for index, point in enumerate(points) if index not in excluded]


def _without_idle_settings(points: list[_Point], document: Document) -> list[_Point]:
    """Drop what the engine would ignore or refuse, so that no run is labelled with it."""
    dropped: Counter[tuple[str, str]] = Counter()
    kept = []
    for asked in points:
        point = {name: choice for name, choice in asked.items() if choice.value is not None}
        idle, cause = _idle_settings(point)
        dropped.update((name, cause) for name in idle if point.pop(name, None))
        kept.append(point)
    for (name, cause), count in dropped.items():
        document.note(None, f"{name} has no effect {cause}, so it is left out of {_points(count)}.")
    return kept


def _idle_settings(point: _Point) -> tuple[tuple[str, ...], str]:
    if "enforce_eager" in point and point["enforce_eager"].value:
        return GRAPH_SETTINGS, "with enforce_eager, which turns graphs off"
    if "cudagraph_mode" in point and point["cudagraph_mode"].value == "NONE":
        return ("cudagraph_capture_sizes", "max_cudagraph_capture_size"), "with cudagraph_mode NONE"
    if "cudagraph_capture_sizes" in point:
        return ("max_cudagraph_capture_size",), "beside cudagraph_capture_sizes"
    return (), ""


def _distinct(points: list[_Point], document: Document) -> list[_Point]:
    distinct: dict[Hashable, _Point] = {}
    for point in points:
        distinct.setdefault(frozenset((name, point[name].identity) for name in point), point)
    if duplicates := len(points) - len(distinct):
        document.note(
            None,
            f"dropped {_points(duplicates)} that would duplicate another. "
            "To measure a point more than once, use `repeats`.",
        )
    return list(distinct.values())


def _check_workload_fits(points: list[_Point], sweep: _Sweep, document: Document) -> None:
    workload = sweep.common.workload
    if workload is None:
        return
    prompt, needed = max(workload.prompt_lengths), workload.longest_request
    too_short: dict[_Choice, list[_Point]] = defaultdict(list)
    for point in points:
        limit = point.get("max_model_len")
        if limit and limit.value != AUTO_FIT and limit.value < needed:
            too_short[limit].append(point)
    for limit, (first, *others) in too_short.items():
        varied = {name: c for name, c in first.items() if c is not sweep.base.get(name)}
        more = f" and {len(others):,} more" if others else ""
        document.fault(
            limit.line,
            f"the workload needs {needed:,} tokens ({prompt:,} prompt + "
            f"{workload.output_tokens:,} output), which does not fit the point "
            f"{_describe({'max_model_len': limit} | varied)}{more}. "
            "Shorten the workload or raise max_model_len.",
        )


def _note_small_token_budgets(points: list[_Point], document: Document) -> None:
    budget, batch = "max_num_batched_tokens", "max_num_seqs"
    count = sum(p[budget].value < p[batch].value for p in points if budget in p and batch in p)
    if count:
        document.note(
            None,
            f"{budget} is below {batch} in {_points(count)}. vLLM refuses that; "
            "use `exclude` to save the starts.",
        )


def _first_run(point: _Point, common: RunSpec) -> RunSpec:
    # Each value was validated once when it was read; copying does not do so again.
    model, model_path = point["model"].value
    version = point["engine_version"].value if "engine_version" in point else None
    settings = {name: choice.value for name, choice in point.items() if name not in RUN_AXES}
    return common.model_copy(
        update={
            "model": model,
            "model_path": model_path,
            "engine": common.engine.model_copy(update={"version": version}),
            "settings": Settings.model_construct(**settings),
            "compile_cache": point["compile_cache"].value,
        }
    )


def _describe(point: _Point) -> str:
    pairs = (f"{name}: {_show(name, choice.value)}" for name, choice in point.items())
    return "{" + ", ".join(pairs) + "}"


def _show(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = value[0] if name == "model" else list(value)
    return "null" if value is None else shorten(str(value))


def _points(count: int) -> str:
    return "1 point" if count == 1 else f"{count:,} points"
