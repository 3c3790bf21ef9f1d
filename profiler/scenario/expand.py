"""Turns axes and listed points into runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product

from profiler.core.settings import AUTO_FIT, GRAPH_SETTINGS, Settings
from profiler.core.spec import RunSpec
from profiler.scenario.checker import Checker, shorten
from profiler.scenario.keys import RUN_AXES
from profiler.scenario.points import Choice, Point

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Sweep:
    common: RunSpec
    """What no axis can change: the command, env, extra arguments, workload and timeouts."""
    base: Point
    axes: dict[str, list[Choice]]
    include: list[tuple[int | None, Point]]
    exclude: list[tuple[int | None, Point]]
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


def expand(sweep: Sweep, check: Checker) -> tuple[RunSpec, ...]:
    asked = _not_excluded(list(_product(sweep)), sweep, check)
    asked += [sweep.base | point for _, point in sweep.include]
    if not asked:
        check.fault(sweep.exclude[0][0], "exclude removes every point, so nothing is left to run.")
    points = _distinct(_without_idle_settings(asked, check), check)
    _check_workload_fits(points, sweep, check)
    _note_small_token_budgets(points, check)
    firsts = (_first_run(point, sweep.common) for point in points)
    return tuple(
        run.model_copy(update={"repeat": repeat}) if repeat else run
        for run in firsts
        for repeat in range(sweep.repeats)
    )


def _product(sweep: Sweep) -> Iterator[Point]:
    if sweep.has_product:
        for choices in product(*sweep.axes.values()):
            yield sweep.base | dict(zip(sweep.axes, choices, strict=True))


def _not_excluded(points: list[Point], sweep: Sweep, check: Checker) -> list[Point]:
    # An index, since thousands of rules may meet thousands of points.
    holders: dict[tuple[str, Hashable], set[int]] = defaultdict(set)
    for name in {name for _, rule in sweep.exclude for name in rule}:
        for index, point in enumerate(points):
            holders[name, point[name].identity if name in point else None].add(index)
    excluded: set[int] = set()
    for line, rule in sweep.exclude:
        if not rule:
            check.fault(line, "exclude: an empty entry would match every point.")
            continue
        matched = set.intersection(*(holders[name, rule[name].identity] for name in rule))
        if not matched:
            check.note(line, f"exclude: {_describe(rule)} matches no point of the sweep.")
        excluded |= matched
    return [point for index, point in enumerate(points) if index not in excluded]


def _without_idle_settings(points: list[Point], check: Checker) -> list[Point]:
    """Drop what the engine would ignore or refuse, so that no run is labelled with it."""
    dropped: Counter[tuple[str, str]] = Counter()
    kept = []
    for asked in points:
        point = {name: choice for name, choice in asked.items() if choice.value is not None}
        idle, cause = _idle_settings(point)
        dropped.update((name, cause) for name in idle if point.pop(name, None))
        kept.append(point)
    for (name, cause), count in dropped.items():
        check.note(None, f"{name} has no effect {cause}, so it is left out of {_points(count)}.")
    return kept


def _idle_settings(point: Point) -> tuple[tuple[str, ...], str]:
    if "enforce_eager" in point and point["enforce_eager"].value:
        return GRAPH_SETTINGS, "with enforce_eager, which turns graphs off"
    if "cudagraph_mode" in point and point["cudagraph_mode"].value == "NONE":
        return ("cudagraph_capture_sizes", "max_cudagraph_capture_size"), "with cudagraph_mode NONE"
    if "cudagraph_capture_sizes" in point:
        return ("max_cudagraph_capture_size",), "beside cudagraph_capture_sizes"
    return (), ""


def _distinct(points: list[Point], check: Checker) -> list[Point]:
    distinct: dict[Hashable, Point] = {}
    for point in points:
        distinct.setdefault(frozenset((name, point[name].identity) for name in point), point)
    if duplicates := len(points) - len(distinct):
        check.note(
            None,
            f"dropped {_points(duplicates)} that would duplicate another. "
            "To measure a point more than once, use `repeats`.",
        )
    return list(distinct.values())


def _check_workload_fits(points: list[Point], sweep: Sweep, check: Checker) -> None:
    workload = sweep.common.workload
    if workload is None:
        return
    prompt, needed = max(workload.prompt_lengths), workload.longest_request
    too_short: dict[Choice, list[Point]] = defaultdict(list)
    for point in points:
        limit = point.get("max_model_len")
        if limit and limit.value != AUTO_FIT and limit.value < needed:
            too_short[limit].append(point)
    for limit, (first, *others) in too_short.items():
        varied = {name: c for name, c in first.items() if c is not sweep.base.get(name)}
        more = f" and {len(others):,} more" if others else ""
        check.fault(
            limit.line,
            f"the workload needs {needed:,} tokens ({prompt:,} prompt + "
            f"{workload.output_tokens:,} output), which does not fit the point "
            f"{_describe({'max_model_len': limit} | varied)}{more}. "
            "Shorten the workload or raise max_model_len.",
        )


def _note_small_token_budgets(points: list[Point], check: Checker) -> None:
    budget, batch = "max_num_batched_tokens", "max_num_seqs"
    count = sum(p[budget].value < p[batch].value for p in points if budget in p and batch in p)
    if count:
        check.note(
            None,
            f"{budget} is below {batch} in {_points(count)}. vLLM refuses that; "
            "use `exclude` to save the starts.",
        )


def _first_run(point: Point, common: RunSpec) -> RunSpec:
    # Each value was validated once when it was read; copying does not do so again.
    model, model_path = point["model"].value
    version = point["engine_version"].value if "engine_version" in point else None
    settings = {name: choice.value for name, choice in point.items() if name not in RUN_AXES}
    return common.model_copy(
        update={
            "model": model,
            "model_path": model_path,
            "engine": common.engine.model_copy(update={"version": version}),
            "settings": Settings(**settings),
            "compile_cache": point["compile_cache"].value,
        }
    )


def _describe(point: Point) -> str:
    pairs = (f"{name}: {_show(name, choice.value)}" for name, choice in point.items())
    return "{" + ", ".join(pairs) + "}"


def _show(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = value[0] if name == "model" else list(value)
    return "null" if value is None else shorten(str(value))


def _points(count: int) -> str:
    return "1 point" if count == 1 else f"{count:,} points"
