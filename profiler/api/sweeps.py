"""Plan the runs of a scenario, and measure them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from profiler.api.arguments import gpu_list, optional_path
from profiler.capture.devices import find_machine
from profiler.core.errors import InputError, MachineError
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.estimate import load_calibration
from profiler.runner.plan import Plan, Shard, plan_for_gpu, plan_sweep
from profiler.runner.sweep import default_results_path, run_sweep
from profiler.scenario import Scenario, load_scenario, scenario_from_dict
from profiler.store import ResultsFolder

if TYPE_CHECKING:
    import pandas as pd


class Sweep(NamedTuple):
    plan: Plan
    out: Path


def run(
    scenario: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    gpus: int | str | Iterable[int | str] | None = None,
    jobs: int | None = None,
    force: bool = False,
    calibration: str | Path | None = None,
    quiet: bool = False,
    simulate: bool = False,
    gpu: str | None = None,
) -> "pd.DataFrame":
    """Measure a scenario, given as a file or a mapping, as `kvscope run` does.

    With `simulate`, each start is simulated on the GPU that `gpu` names.
    """
    from profiler.reporting.frame import run_frame  # a cluster's task has no pandas

    if gpu is not None and not simulate:
        raise InputError("gpu names a GPU to simulate, so it needs simulate=True.")
    sweep = plan_runs(
        scenario if isinstance(scenario, Mapping) else Path(scenario).expanduser(),
        optional_path(out),
        gpus=gpu_list(gpus),
        gpu=gpu,
        calibration=optional_path(calibration),
        simulate=simulate,
    )
    return run_frame(measure(sweep, jobs=jobs, force=force, quiet=quiet))


def plan_runs(
    scenario: Path | Mapping[str, Any],
    out: Path | None = None,
    *,
    gpus: str | None = None,
    gpu: str | None = None,
    shard: str | None = None,
    calibration: Path | None = None,
    simulate: bool = False,
) -> Sweep:
    """The dry run: check a scenario and list its runs, without starting or writing anything.

    `gpu` describes another machine, such as `h100` or `8xh100`, to plan for in place of this one.
    """
    check_gpu_options(gpus, gpu, simulate)
    part = Shard.parse(shard or "0/1")
    loaded = read_scenario(scenario)
    constants = load_calibration(calibration) if calibration else None
    if gpu is None:
        plan = plan_sweep(loaded, find_machine(gpus), constants)
    else:
        plan = plan_for_gpu(loaded, gpu, constants, simulate)
    return Sweep(plan.only(part), out or default_results_path(loaded))


def check_gpu_options(gpus: str | None, gpu: str | None, simulate: bool) -> None:
    if simulate and gpu is None:
        raise InputError("--simulate needs the GPU to simulate, as in --gpu h100.")
    if gpu is not None and gpus is not None:
        raise InputError(
            "--gpu describes another machine, and --gpus chooses among this one's GPUs. "
            "Give one of them; --gpu takes a count, as in 2xh100."
        )


def read_scenario(scenario: Path | Mapping[str, Any]) -> Scenario:
    if isinstance(scenario, Mapping):
        return scenario_from_dict(scenario, Path.cwd())
    return load_scenario(scenario)


def measure(
    sweep: Sweep,
    *,
    jobs: int | None = None,
    force: bool = False,
    quiet: bool = False,
    on_record: Callable[[Record], None] | None = None,
) -> list[Record]:
    """Measure the unfinished runs, with progress on stderr, and return every run's record."""
    from profiler.reporting.progress import live_progress  # a dry run does not need rich

    records = []
    with (
        live_progress(quiet, ends_with_report=on_record is None) as progress,
        closing(run_sweep(sweep.plan, ResultsFolder(sweep.out), progress, force, jobs)) as results,
    ):
        for record in results:
            records.append(record)
            if on_record:
                with progress.paused():
                    on_record(record)
    return records


def raise_for_errors(records: Sequence[Record]) -> None:
    """Running out of memory is a result. Only a run that ended in an error raises."""
    if failed := [record for record in records if record.outcome is Outcome.ERROR]:
        raise MachineError(
            f"{len(failed)} of {len(records)} runs ended in an error. The first: "
            f"{failed[0].reason}\n"
            "See engine.log in each run's folder. Run the same command to try them again."
        )
