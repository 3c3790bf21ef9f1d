"""`kvscope run`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from profiler.cli.output import (
    PATH,
    calibration_option,
    json_option,
    print_bytes,
    print_json,
    say,
    terminal_width,
)
from profiler.core.errors import MachineError
from profiler.report.streams import discard

if TYPE_CHECKING:
    from profiler.runner.plan import Plan


@click.command()
@click.argument("scenario", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="[default: kvscope-results/<scenario>]")
@click.option("--dry-run", is_flag=True, help="List runs, commands and predictions; start nothing.")
@click.option("--gpus", metavar="LIST", help="GPUs that may be used, such as 0,1.")
@click.option("--shard", metavar="I/N", help="Take every N-th run, from run I (0-based).")
@click.option("--force", is_flag=True, help="Measure finished runs again, and replace them.")
@calibration_option
@json_option
def run(
    scenario: Path,
    out: Path | None,
    dry_run: bool,
    gpus: str | None,
    shard: str | None,
    force: bool,
    calibration: Path | None,
    as_json: bool,
) -> None:
    """Measure every run of a scenario. A second call resumes."""
    from profiler.capture.devices import find_machine
    from profiler.estimate import load_calibration
    from profiler.runner.plan import Shard, plan_sweep
    from profiler.runner.sweep import default_results_path
    from profiler.scenario import load_scenario

    part = Shard.parse(shard or "0/1")
    loaded = load_scenario(scenario)
    constants = load_calibration(calibration) if calibration else None
    plan = plan_sweep(loaded, find_machine(gpus), constants).only(part)
    if not plan.runs:
        say(f"Shard {shard} has no runs: the scenario has fewer than {part.index + 1}.")
    elif dry_run:
        _preview(plan, as_json)
    else:
        _measure(plan, out or default_results_path(loaded), force, as_json)


def _preview(plan: "Plan", as_json: bool) -> None:
    from profiler.report.layout import to_text
    from profiler.report.preview import describe_run, preview_sections
    from profiler.report.text import printable

    managed = filter(None, (each.choice.environment for each in plan.runs))
    missing = sorted({each.title for each in managed if not each.ready})
    for note in (*plan.notes, *(f"{each} would be installed first." for each in missing)):
        say(note)
    if as_json:
        for each in plan.runs:
            print_json(describe_run(each))
        return
    sections, commands = preview_sections(plan)
    print(to_text(sections, terminal_width()))
    print("Commands (each also gets a free port on loopback)")
    for number, command in enumerate(commands, start=1):
        print(f"{number}  {printable(command)}")


def _measure(plan: "Plan", out: Path, force: bool, as_json: bool) -> None:
    from profiler.core.figures import Outcome
    from profiler.report.export import Format, render
    from profiler.report.live import live_progress
    from profiler.runner.sweep import run_sweep
    from profiler.store import ResultsFolder

    records = []
    try:
        with live_progress() as progress:
            for record in run_sweep(plan, ResultsFolder(out), progress, force):
                records.append(record)
                if as_json:
                    print_json(record.model_dump(mode="json"))
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if isinstance(error, BrokenPipeError):
            discard(sys.stdout)
        say(
            f"Interrupted. {len(records)} of {len(plan.runs)} runs are in {out}; "
            "the same command resumes."
        )
        raise KeyboardInterrupt from error
    say(f"Results are in {out}\n")
    if records and not as_json:
        print_bytes(render(records, Format.TABLE, terminal_width()))
    if broken := [record for record in records if record.outcome is Outcome.ERROR]:
        raise MachineError(
            f"{len(broken)} of {len(records)} runs broke, the first with: {broken[0].reason}\n"
            "Each run's engine.log has the rest, and the same command tries them again."
        )
