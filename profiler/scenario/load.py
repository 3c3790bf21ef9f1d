"""Loads a scenario, and expands its axes and listed points into runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from profiler.core.errors import did_you_mean, sentence
from profiler.core.settings import AUTO_FIT, GRAPH_SETTINGS
from profiler.core.spec import EngineSpec, RunSpec, Search
from profiler.core.value_types import cause_of
from profiler.core.workload import PLACEHOLDER_NAMES, AnyWorkload, CommandWorkload, Workload
from profiler.engines.base import Engine
from profiler.engines.base.arguments import ArgumentTable
from profiler.engines.registry import get_engine
from profiler.scenario.cluster_options import Kubernetes, Slurm
from profiler.scenario.document import Document
from profiler.scenario.model import ENV_PREFIX, LOAD_AXES, ScenarioFile
from profiler.scenario.points import (
    WORKLOAD,
    Choice,
    Point,
    choice_of,
    describe,
    is_setting,
    keys_without_an_object,
    on_top_of,
    run_of,
    start_of,
    value_in,
    with_whole_objects,
    workload_of,
)
from profiler.scenario.yaml_file import Allowance, read_tree, tree_from_python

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
class _Sweep:
    common: RunSpec
    """What no axis can change: the engine, its command and the timeouts."""
    base: Point
    axes: dict[str, list[Choice]]
    include: list[tuple[int | None, Point]]
    exclude: list[tuple[int | None, Point]]
    workloads: list[Choice]
    repeats: int

    @property
    def has_product(self) -> bool:
        """A scenario with only `include` runs just the points that it lists."""
        return bool(self.axes) or not self.include

    @property
    def most_runs(self) -> int:
        """The count before exclusions, which would take the whole product to apply."""
        swept = math.prod(map(len, self.axes.values())) if self.has_product else 0
        return (swept + len(self.include)) * max(len(self.workloads), 1) * self.repeats

    def under_each_workload(self, points: list[Point]) -> list[Point]:
        if not self.workloads:
            return points
        return [point | {WORKLOAD: each} for each in self.workloads for point in points]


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
    _check_commands(sweep, document)
    document.raise_faults()
    runs = tuple(map(_with_sizes_as_settings, _expand(sweep, document)))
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


def _with_sizes_as_settings(run: RunSpec) -> RunSpec:
    """The devices that a run takes are counted from its settings alone."""
    return get_engine(run.engine.name).launcher.with_sizes_as_settings(run)


def _sweep_of(file: ScenarioFile, document: Document) -> _Sweep:
    def point(values: Mapping[str, Any], *at: str | int) -> Point:
        return {name: Choice(value, document.line(*at, name)) for name, value in values.items()}

    def points(key: str) -> list[tuple[int | None, Point]]:
        listed = ((n, values) for n, values in enumerate(getattr(file, key)) if values is not None)
        return [(document.line(key, n), point(values, key, n)) for n, values in listed]

    if file.workload and file.workloads:
        document.fault(document.line("workload"), "workload: move it into the list `workloads`.")
    run_axes = {
        "engine_version": file.engine.version,
        "install": file.engine.install,
        "image": file.engine.image,
        "extra_args": file.extra_args or None,
        "compile_cache": file.compile_cache,
        "model": file.model,
        **{ENV_PREFIX + name: value for name, value in file.env.items()},
    }
    shared = point(run_axes) | point(file.settings, "settings")
    return _Sweep(
        common=RunSpec(model="", engine=EngineSpec(**dict(file.engine)), timeouts=file.timeouts),
        base={name: replace(choice, is_shared=True) for name, choice in shared.items()},
        workloads=[
            Choice(
                each, document.line("workload" if file.workload else "workloads", n), is_shared=True
            )
            for n, each in enumerate([file.workload] if file.workload else file.workloads)
        ],
        axes={
            name: [Choice(each, document.line("sweep", name, n)) for n, each in enumerate(values)]
            for name, values in file.sweep.items()
        },
        include=points("include"),
        exclude=points("exclude"),
        repeats=file.repeats,
    )


def _check_size(sweep: _Sweep, document: Document) -> None:
    if sweep.most_runs > MAX_RUNS:
        factors = [f"{len(choices):,} {name}" for name, choices in sweep.axes.items()]
        factors += [f"{len(sweep.workloads):,} workloads"] if len(sweep.workloads) > 1 else []
        factors += [f"{sweep.repeats:,} repeats"] if sweep.repeats > 1 else []
        document.fault(
            document.line("sweep" if "sweep" in document.data else "repeats"),
            f"this asks for {sweep.most_runs:,} runs ({' × '.join(factors)}"
            f"{', with `include`' if sweep.include else ''}); the limit is {MAX_RUNS:,}. "
            "Use fewer values or split the scenario.",
        )


def _check_commands(sweep: _Sweep, document: Document) -> None:
    commands = [each for each in sweep.workloads if isinstance(each.value, CommandWorkload)]
    for command in commands:
        used = command.value.placeholders
        for name in (name for name in used if name not in PLACEHOLDER_NAMES):
            advice = did_you_mean(name, PLACEHOLDER_NAMES)
            document.note(command.line, f"command: {{{name}}} is not filled in. {advice}")
        if not {"url", "port"}.intersection(used):
            document.note(
                command.line,
                "command: it has neither {url} nor {port}, so its requests will miss the server, "
                "whose port changes with each start.",
            )
    if commands and len(commands) == len(sweep.workloads):
        axes = [{name: choices[0] for name, choices in sweep.axes.items() if choices}]
        for point in (*axes, *(point for _, point in sweep.include)):
            for name in filter(point.__contains__, LOAD_AXES):
                document.fault(
                    point[name].line,
                    f"{name} has no effect on a `command`. List the command once for each value.",
                )


def _check_search(search: Search, runs: tuple[RunSpec, ...], document: Document) -> None:
    line = document.line("find")
    if any(getattr(run.settings, search.largest) for run in runs):
        document.fault(
            line,
            f"find: {search.largest} is searched for, and cannot be set too. For a ceiling, "
            f"write find: {{largest: {search.largest}, up_to: N}}.",
        )
    needed = max((each.longest_request for run in runs for each in run.bursts), default=0)
    if search.largest == "max_model_len" and (search.up_to or needed) < needed:
        document.fault(line, f"find.up_to is below the workload's {needed:,} tokens.")


def _expand(sweep: _Sweep, document: Document) -> tuple[RunSpec, ...]:
    asked = _not_excluded(sweep.under_each_workload(list(_product(sweep))), sweep, document)
    asked += sweep.under_each_workload([on_top_of(sweep.base, each) for _, each in sweep.include])
    if not asked:
        document.fault(
            sweep.exclude[0][0], "exclude removes every point, so nothing is left to run."
        )
    engine = get_engine(sweep.common.engine.name)
    starts = _starts(_without_idle_settings(asked, engine.arguments, document), engine, document)
    points = [start.point for start in starts]
    _check_extra_args(points, engine, document)
    _note_small_token_budgets(points, document)
    firsts = (run_of(start.point, filter(None, start.workloads), sweep.common) for start in starts)
    return tuple(
        run.model_copy(update={"repeat": repeat}) if repeat else run
        for run in firsts
        for repeat in range(sweep.repeats)
    )


def _product(sweep: _Sweep) -> Iterator[Point]:
    if sweep.has_product:
        for choices in product(*sweep.axes.values()):
            yield on_top_of(sweep.base, dict(zip(sweep.axes, choices, strict=True)))


def _not_excluded(points: list[Point], sweep: _Sweep, document: Document) -> list[Point]:
    # An index, since thousands of rules may meet thousands of points.
    holders: dict[tuple[str, Hashable], set[int]] = defaultdict(set)
    for name in {name for _, rule in sweep.exclude for name in rule}:
        for index, point in enumerate(points):
            holders[name, choice_of(point, name).identity].add(index)
    excluded: set[int] = set()
    for line, rule in sweep.exclude:
        if not rule:
            document.fault(line, "exclude: an empty entry would match every point.")
            continue
        matched = set.intersection(*(holders[name, rule[name].identity] for name in rule))
        if not matched:
            document.note(line, f"exclude: {describe(rule)} matches no point of the sweep.")
        excluded |= matched
    return [point for index, point in enumerate(points) if index not in excluded]


def _without_idle_settings(
    points: list[Point], table: ArgumentTable, document: Document
) -> list[Point]:
    """Drop what the engine would ignore or refuse, so that no run is labelled with it."""
    dropped: Counter[tuple[str, str]] = Counter()
    kept = []
    for asked in points:
        off = keys_without_an_object(asked, table)
        dropped.update((name, f"with {name.partition('.')[0]} null") for name in off)
        try:
            point = with_whole_objects({k: v for k, v in asked.items() if k not in off}, table)
        except ValueError as error:
            document.fault(document.line("settings"), str(error))
            continue
        idle, cause = _idle_settings(point)
        dropped.update((name, cause) for name in idle if point.pop(name, None))
        kept.append(point)
    for (name, cause), count in dropped.items():
        document.note(None, f"{name} has no effect {cause}, so it is left out of {_points(count)}.")
    return kept


def _idle_settings(point: Point) -> tuple[tuple[str, ...], str]:
    if "enforce_eager" in point and point["enforce_eager"].value:
        return GRAPH_SETTINGS, "with enforce_eager, which turns graphs off"
    if "cudagraph_mode" in point and point["cudagraph_mode"].value == "NONE":
        return ("cudagraph_capture_sizes", "max_cudagraph_capture_size"), "with cudagraph_mode NONE"
    if "cudagraph_capture_sizes" in point:
        return ("max_cudagraph_capture_size",), "beside cudagraph_capture_sizes"
    return (), ""


class _Start(NamedTuple):
    point: Point
    workloads: list[AnyWorkload | None]


def _starts(points: list[Point], engine: Engine, document: Document) -> list[_Start]:
    """Points that differ only in their load share a start of a server."""
    starts: dict[Hashable, _Start] = {}
    seen: set[Hashable] = set()
    duplicates = 0
    too_short: dict[tuple[Choice, Workload], list[Point]] = defaultdict(list)
    for point in points:
        try:
            workload = workload_of(point)
        except ValidationError as error:
            varied = {name: point[name] for name in LOAD_AXES if name in point}
            cause = sentence(cause_of(error.errors()[0]))
            document.fault(next(iter(varied.values())).line, f"at {describe(varied)}: {cause}")
            continue
        key = start_of(point) if engine.is_server else (start_of(point), workload)
        identity = key, workload, point.get(WORKLOAD)  # a list may hold the same entry twice
        if identity in seen:
            # A command takes no part in the axes of the load, so it is no mistake to meet it again.
            duplicates += not isinstance(workload, CommandWorkload)
            continue
        seen.add(identity)
        starts.setdefault(key, _Start(point, [])).workloads.append(workload)
        if isinstance(workload, Workload) and not _fits(workload, point):
            too_short[point["max_model_len"], workload].append(point)
    if duplicates:
        document.note(
            None,
            f"dropped {_points(duplicates)} that would duplicate another. "
            "To measure a point more than once, use `repeats`.",
        )
    for (limit, workload), unfit in too_short.items():
        document.fault(limit.line, _why_too_long(workload, unfit))
    return list(starts.values())


def _fits(workload: Workload, point: Point) -> bool:
    limit = value_in(point, "max_model_len")
    return limit in (None, AUTO_FIT) or workload.longest_request <= limit


def _why_too_long(workload: Workload, points: list[Point]) -> str:
    first, *others = points
    prompt, output = max(workload.lengths, key=sum)
    varied = {name: choice for name, choice in first.items() if not choice.is_shared}
    point = describe({"max_model_len": first["max_model_len"]} | varied)
    more = f" and {len(others):,} more" if others else ""
    way_out = ", or leave the point out with `exclude`" if varied else ""
    return (
        f"the workload needs {prompt + output:,} tokens ({prompt:,} prompt + {output:,} output), "
        f"which does not fit the point {point}{more}. "
        f"Shorten the workload or raise max_model_len{way_out}."
    )


def _check_extra_args(points: list[Point], engine: Engine, document: Document) -> None:
    """Of an argument that is given twice, the engine would silently keep one."""
    settings_among = cache(engine.settings_among)
    for point in points:
        if flags := value_in(point, "extra_args"):
            for name in sorted(filter(is_setting, settings_among(flags) & point.keys())):
                document.fault(
                    point[name].line,
                    f"{name} is given as a setting and in extra_args too. Keep one.",
                )


def _note_small_token_budgets(points: list[Point], document: Document) -> None:
    budget, batch = "max_num_batched_tokens", "max_num_seqs"
    count = sum(p[budget].value < p[batch].value for p in points if budget in p and batch in p)
    if count:
        document.note(
            None,
            f"{budget} is below {batch} in {_points(count)}. vLLM refuses that; "
            "use `exclude` to save the starts.",
        )


def _points(count: int) -> str:
    return "1 point" if count == 1 else f"{count:,} points"
