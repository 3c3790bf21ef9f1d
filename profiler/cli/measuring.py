"""What `run` and a cluster's task have in common."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from profiler.cli.output import print_bytes, print_json, say, terminal_width
from profiler.core.errors import MachineError
from profiler.core.figures import Outcome
from profiler.report.export import Format, render
from profiler.report.streams import discard

if TYPE_CHECKING:
    from profiler.core.record import Record
    from profiler.runner.plan import Plan


def measure_plan(
    plan: "Plan", out: Path, as_json: bool, force: bool = False, jobs: int | None = None
) -> "list[Record]":
    from profiler.report.live import live_progress
    from profiler.runner.sweep import run_sweep
    from profiler.store import ResultsFolder

    records = []
    try:
        with (
            live_progress(ends_with_report=not as_json) as progress,
            closing(run_sweep(plan, ResultsFolder(out), progress, force, jobs)) as sweep,
        ):
            for record in sweep:
                records.append(record)
                if as_json:
                    with progress.paused():
                        print_json(record.model_dump(mode="json"))
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if isinstance(error, BrokenPipeError):
            discard(sys.stdout)
        say(f"Interrupted. The finished runs are in {out}; the same command resumes.")
        raise KeyboardInterrupt from error
    return records


def conclude(records: "Sequence[Record]", out: Path, as_json: bool) -> None:
    say(f"Results are in {out}\n")
    if records and not as_json:
        print_bytes(render(records, Format.TABLE, terminal_width()))
    if broken := [record for record in records if record.outcome is Outcome.ERROR]:
        raise MachineError(
            f"{len(broken)} of {len(records)} runs broke, the first with: {broken[0].reason}\n"
            "Each run's engine.log has the rest, and the same command tries them again."
        )
