"""`kvscope run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from profiler.cli.options import (
    CalibrationFile,
    Details,
    GpuList,
    Json,
    Rules,
    ScenarioFile,
    Simulate,
    SweepFolder,
)
from profiler.cli.output import (
    explain_resuming,
    print_json,
    print_record,
    print_report,
    print_sections,
    print_text,
    say,
)
from profiler.core.errors import InputError
from profiler.reporting.text import printable

if TYPE_CHECKING:
    from profiler.api.sweeps import Sweep


def run(
    scenario: ScenarioFile,
    out: SweepFolder = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="List the runs, commands and predictions, and start nothing."),
    ] = False,
    simulate: Simulate = False,
    gpu: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="With --dry-run or --simulate: a host with this GPU, such as h100 or 8xh100.",
        ),
    ] = None,
    gpus: GpuList = None,
    jobs: Annotated[
        int | None, Option(min=1, metavar="N", help="Measure at most N runs at once.")
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Measure every N-th run, starting at run I (counted from 0)."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Measure finished runs again, and replace them.")
    ] = False,
    calibration: CalibrationFile = None,
    details: Details = False,
    rules: Rules = False,
    as_json: Json = False,
) -> None:
    """Measure every run of a scenario. Run it again to resume.

    SCENARIO is a YAML file.
    """
    from profiler.api import sweeps

    if gpu is not None and not (dry_run or simulate):
        raise InputError(
            "--gpu names a GPU to predict for, so it needs --dry-run or --simulate. To measure, "
            "leave it out; --gpus chooses among this machine's GPUs."
        )
    sweep = sweeps.plan_runs(
        scenario, out, gpus=gpus, gpu=gpu, shard=shard, calibration=calibration, simulate=simulate
    )
    if not sweep.plan.runs:
        say(f"Shard {shard} has no runs, because the scenario has fewer runs than shards.")
        return
    if dry_run:
        _print_dry_run(sweep, as_json)
        return
    with explain_resuming(sweep.out):
        on_record = print_record if as_json else None
        records = sweeps.measure(sweep, jobs=jobs, force=force, on_record=on_record)
    say(f"Results are in {sweep.out}")
    if records and not as_json:
        print_report(records, details, rules)
    sweeps.raise_for_errors(records)


def _print_dry_run(sweep: "Sweep", as_json: bool) -> None:
    from profiler.reporting.dry_run import (
        command_lines,
        describe_run,
        dry_run_notes,
        dry_run_sections,
    )

    for note in dry_run_notes(sweep.plan):
        say(note)
    if as_json:
        for each in sweep.plan.runs:
            print_json(describe_run(each))
        return
    print_sections(dry_run_sections(sweep.plan.runs), end="\n")
    if sweep.plan.is_simulated:
        print_text("Commands that would be simulated")
    else:
        print_text("Commands (each also gets a free port on loopback)")
    for number, command in enumerate(command_lines(sweep.plan.runs), start=1):
        print_text(f"{number}  {printable(command)}")
