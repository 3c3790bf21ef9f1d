"""`kvscope submit`, `status`, `cancel` and `fetch`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from profiler.cli.output import (
    PATH,
    calibration_option,
    check_writable,
    json_option,
    print_bytes,
    print_json,
    say,
    terminal_width,
)
from profiler.core.errors import InputError, MachineError
from profiler.core.files import write_atomically
from profiler.core.units import counted

if TYPE_CHECKING:
    from profiler.cluster.backends import Draft
    from profiler.cluster.submission import Submission

_wait_option = click.option("--wait", is_flag=True, help="Show progress, and end with the report.")


@click.command()
@click.argument("scenario", type=PATH)
@click.option(
    "--to", required=True, type=click.Choice(["slurm", "kubernetes"], case_sensitive=False)
)
@click.option("--out", type=PATH, metavar="DIR", help="[default: kvscope-results/<scenario>]")
@click.option("--dry-run", is_flag=True, help="Print what would be submitted.")
@click.option("--write", type=PATH, metavar="FILE", help="Write the manifests, and apply nothing.")
@_wait_option
@calibration_option
@json_option
def submit(
    scenario: Path,
    to: str,
    out: Path | None,
    dry_run: bool,
    write: Path | None,
    wait: bool,
    calibration: Path | None,
    as_json: bool,
) -> None:
    """Run a scenario on a cluster. A second call runs what is missing."""
    from profiler.cluster import kubernetes
    from profiler.cluster.backends import BACKENDS
    from profiler.estimate import load_calibration
    from profiler.runner.sweep import default_results_path
    from profiler.scenario import load_scenario

    if dry_run + wait + bool(write) > 1 or (write and to != "kubernetes"):
        raise InputError("Give one of --dry-run, --wait and, for Kubernetes, --write.")
    check_writable(write, scenario)
    loaded = load_scenario(scenario)
    load_calibration(calibration)
    results = out or default_results_path(loaded)
    draft = BACKENDS[to].draft(loaded, results, calibration)
    for note in (*loaded.notes, *draft.notes):
        say(note)
    if dry_run:
        _print_draft(draft, as_json)
        return
    if write and isinstance(draft, kubernetes.Draft):
        write_atomically(write, draft.text())
        submission = draft.note_as_written()
        say(f"Wrote {write}. Next: kubectl apply --server-side -f {write}")
    else:
        submission = draft.submit()
    for job in submission.jobs:
        if as_json:
            print_json({"backend": to, **job.model_dump()})
        else:
            size = f"{counted(job.runs, 'run')} in {counted(job.tasks, 'task')}"
            print(f"{job.id or job.name}: {size} of {counted(job.gpus, 'GPU')}")
    if wait:
        _wait(submission, results, as_json)
    else:
        say(f"To follow the jobs: kvscope status {results} --wait")


def _print_draft(draft: "Draft", as_json: bool) -> None:
    if not as_json:
        print_bytes(draft.text().encode(errors="surrogateescape"))
        return
    for batch, job in enumerate(draft.submission.jobs):
        backend = draft.submission.backend
        print_json({"backend": backend, **job.model_dump(), "text": draft.text(batch)})


def _wait(submission: "Submission", results: Path, as_json: bool) -> None:
    from profiler.cluster.backends import BACKENDS, wait_for
    from profiler.report.export import Format, render
    from profiler.report.jobs import progress_line
    from profiler.store import holds_runs, read_records

    try:
        states = wait_for(submission, results, lambda now: say(progress_line(now)))
    except KeyboardInterrupt:
        say(f"The jobs go on. To end them: kvscope cancel {results}")
        raise
    BACKENDS[submission.backend].fetch(submission, results)
    if holds_runs(results) and not as_json:
        records, problems = read_records([results])
        say("\n".join([*problems, f"Results are in {results}\n"]))
        print_bytes(render(records, Format.TABLE, terminal_width()))
        if submission.jobs[0].gpus and (on_cpu := sum(each.on_cpu for each in records)):
            say(f"warning: {on_cpu} runs measured the CPU: their tasks saw no GPU through NVML.")
    if failed := [each for each in states if each.failed]:
        raise MachineError(
            f"{sum(each.failed for each in failed)} of {sum(each.job.tasks for each in states)} "
            f"tasks did not finish: {failed[0].hint or 'they never began'}. Submitting again runs "
            "only what is missing."
        )


@click.command()
@click.argument("results", type=PATH, metavar="DIR")
@_wait_option
@json_option
def status(results: Path, wait: bool, as_json: bool) -> None:
    """Show the jobs that were last submitted for a results folder."""
    from profiler.cluster.backends import BACKENDS
    from profiler.cluster.submission import read_submissions
    from profiler.report.jobs import counts_of, jobs_section
    from profiler.report.layout import to_text

    submission = read_submissions(results)[-1]
    if wait:
        _wait(submission, results, as_json)
        if not as_json:
            return
    states = BACKENDS[submission.backend].states(submission, results)
    if as_json:
        for each in states:
            print_json(each.job.model_dump() | counts_of(each) | {"hint": each.hint})
    else:
        print(to_text([jobs_section(states)], terminal_width()), end="")


@click.command()
@click.argument("results", type=PATH, metavar="DIR")
def cancel(results: Path) -> None:
    """End every job that was submitted for a results folder. Finished runs stay."""
    from profiler.cluster.backends import BACKENDS
    from profiler.cluster.submission import read_submissions

    for submission in reversed(read_submissions(results)):
        BACKENDS[submission.backend].cancel(submission)
    say("Cancelled. Submitting again runs only what is missing.")


@click.command()
@click.argument("results", type=PATH, metavar="DIR")
def fetch(results: Path) -> None:
    """Copy a Kubernetes sweep's finished runs from its volume."""
    from profiler.cluster.backends import BACKENDS
    from profiler.cluster.submission import read_submissions

    submission = read_submissions(results)[-1]
    say(f"{results} has {BACKENDS[submission.backend].fetch(submission, results)} new runs.")
