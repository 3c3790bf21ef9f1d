"""Find the first release that fails the gate."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from profiler.analysis.compare import GateRules
from profiler.api.arguments import gpu_list, optional_path
from profiler.api.reports import read_thresholds
from profiler.api.sweeps import check_gpu_options, read_scenario
from profiler.capture.devices import find_machine
from profiler.core.errors import InputError
from profiler.reporting.bisection import bisection_as_json
from profiler.reporting.progress import live_progress
from profiler.runner.bisect import Bisection, Build, bisect_builds, builds_between
from profiler.runner.plan import plan_for_gpu, plan_sweep
from profiler.runner.sweep import default_results_path
from profiler.scenario import Scenario
from profiler.store import ResultsFolder


class BisectionPlan(NamedTuple):
    scenario: Scenario
    builds: list[Build]
    rules: GateRules
    out: Path


def bisect(
    scenario: str | Path | Mapping[str, Any],
    good: str,
    bad: str,
    out: str | Path | None = None,
    *,
    builds: str | Iterable[str] = (),
    max_loss: str | None = None,
    thresholds: Mapping[str, str] | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool = False,
    simulate: bool = False,
    gpu: str | None = None,
) -> dict[str, Any]:
    """Return what the last line of `kvscope bisect --json` holds, such as `first_bad`."""
    plan = plan_bisection(
        scenario if isinstance(scenario, Mapping) else Path(scenario).expanduser(),
        good,
        bad,
        optional_path(out),
        builds=[builds] if isinstance(builds, str) else builds,
        max_loss=max_loss,
        thresholds=thresholds,
    )
    found = search(plan, gpus=gpu_list(gpus), quiet=quiet, simulate=simulate, gpu=gpu)
    return bisection_as_json(found)


def plan_bisection(
    scenario: Path | Mapping[str, Any],
    good: str,
    bad: str,
    out: Path | None = None,
    *,
    builds: Iterable[str] = (),
    max_loss: str | None = None,
    thresholds: Mapping[str, str] | None = None,
) -> BisectionPlan:
    loaded, rules = read_scenario(scenario), GateRules(read_thresholds(max_loss, thresholds))
    between = builds_between(loaded, str(good), str(bad), list(map(str, builds)))
    return BisectionPlan(loaded, between, rules, out or default_results_path(loaded))


def search(
    plan: BisectionPlan,
    *,
    gpus: str | None = None,
    quiet: bool = False,
    simulate: bool = False,
    gpu: str | None = None,
) -> Bisection:
    """Measure what the search needs and the results folder lacks, with progress on stderr."""
    check_gpu_options(gpus, gpu, simulate)
    if gpu is None:
        planner = partial(plan_sweep, machine=find_machine(gpus))
    elif simulate:
        planner = partial(plan_for_gpu, gpu=gpu, simulate=True)
    else:
        raise InputError(
            "--gpu names a GPU to simulate, so it needs --simulate. To measure, leave it out; "
            "--gpus chooses among this machine's GPUs."
        )
    results = ResultsFolder(plan.out)
    with live_progress(quiet, ends_with_report=False) as progress:
        return bisect_builds(plan.scenario, plan.builds, plan.rules, planner, results, progress)
