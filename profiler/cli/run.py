"""`kvscope run`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from profiler.cli.measuring import conclude, measure_plan
from profiler.cli.output import (
    PATH,
    calibration_option,
    json_option,
    print_json,
    say,
    terminal_width,
)

if TYPE_CHECKING:
    from profiler.runner.plan import Plan


@click.command()
@click.argument("scenario", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="[default: kvscope-results/<scenario>]")
@click.option("--dry-run", is_flag=True, help="List runs, commands and predictions; start nothing.")
@click.option("--gpus", metavar="LIST", help="GPUs to pack runs onto. [default: all visible]")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="The most runs at once.")
@click.option("--shard", metavar="I/N", help="Take every N-th run, from run I (0-based).")
@click.option("--force", is_flag=True, help="Measure finished runs again, and replace them.")
@calibration_option
@json_option
def run(
    scenario: Path,
    out: Path | None,
    dry_run: bool,
    gpus: str | None,
    jobs: int | None,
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
        results = out or default_results_path(loaded)
        conclude(measure_plan(plan, results, as_json, force, jobs), results, as_json)


def _preview(plan: "Plan", as_json: bool) -> None:
    from profiler.report.layout import to_text
    from profiler.report.preview import describe_run, preview_sections
    from profiler.report.text import printable

    managed = filter(None, (each.choice.environment for each in plan.runs))
    missing = sorted({each.title for each in managed if not each.ready})
    for note in (*plan.notes, *(f"{each} would be installed first." for each in missing)):
        say(note)
    if plan.search:
        say(
            f"Each run is the first try of a search for the largest {plan.search.largest}, "
            f"which stops after {plan.search.max_starts} starts at most."
        )
    if as_json:
        for each in plan.runs:
            print_json(describe_run(each))
        return
    sections, commands = preview_sections(plan)
    print(to_text(sections, terminal_width()))
    print("Commands (each also gets a free port on loopback)")
    for number, command in enumerate(commands, start=1):
        print(f"{number}  {printable(command)}")
