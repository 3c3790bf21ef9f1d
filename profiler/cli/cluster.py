"""`kvscope submit`, `status`, `cancel`, `fetch` and `task`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from profiler.cli.options import (
    CalibrationFile,
    Json,
    ScenarioFile,
    SweepFolder,
    argument,
    path_option,
)
from profiler.cli.output import (
    explain_resuming,
    print_json,
    print_record,
    print_report,
    print_sections,
    print_text,
    print_unfiltered,
    say,
    terminal_width,
)
from profiler.core.errors import InputError
from profiler.core.units import counted
from profiler.reporting.layout import to_text

if TYPE_CHECKING:
    from profiler.api.cluster import DraftJobs, Jobs

_Results = Annotated[Path, argument("DIR")]
_Wait = Annotated[
    bool, Option("--wait", help="Show progress until the jobs end, then print the report.")
]


def submit(
    scenario: ScenarioFile,
    to: Annotated[
        Literal["slurm", "kubernetes"], Option(case_sensitive=False, help="The scheduler.")
    ],
    out: SweepFolder = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print what would be submitted, and predict its runs.")
    ] = False,
    gpu: Annotated[
        str | None,
        Option(metavar="NAME", help="With --dry-run: the nodes' GPU, such as h100 or 8xh100."),
    ] = None,
    write: Annotated[
        Path | None,
        path_option(metavar="FILE", help="Write the Kubernetes manifests without applying them."),
    ] = None,
    wait: _Wait = False,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Run a scenario on a cluster. Submit again to run what is missing.

    SCENARIO is a YAML file.
    """
    from profiler.api import cluster

    if dry_run + wait + bool(write) > 1 or (write and to != "kubernetes"):
        raise InputError("Give one of --dry-run, --wait and, for Kubernetes, --write.")
    if gpu is not None and not dry_run:
        raise InputError(
            "--gpu names a GPU to predict for, so it needs --dry-run. To ask the cluster for a "
            "kind of GPU, set slurm.gres or kubernetes.node_selector in the scenario."
        )
    drafted = cluster.draft_jobs(
        scenario, to, out, manifests=write, gpu=gpu, calibration=calibration, on_message=say
    )
    if dry_run:
        _print_dry_run(drafted, as_json)
        return
    jobs = cluster.submit(drafted)
    if write:
        say(f"Wrote {write}. Next: kubectl apply --server-side -f {write}")
    for job in jobs.submission.jobs:
        if as_json:
            print_json({"backend": to, **job.model_dump()})
        else:
            size = f"{counted(job.runs, 'run')} in {counted(job.tasks, 'task')}"
            print_text(f"{job.id or job.name}: {size} of {counted(job.gpus, 'GPU')}")
    if wait:
        _wait_and_report(jobs, as_json)
    else:
        say(f"To follow the jobs: kvscope status {jobs.out} --wait")


def _print_dry_run(drafted: "DraftJobs", as_json: bool) -> None:
    """The predictions go to stderr, so that stdout can be piped to a shell or to kubectl."""
    from profiler.api import cluster
    from profiler.reporting.dry_run import describe_run, dry_run_sections, search_notes

    draft, plans = drafted.draft, cluster.predict_jobs(drafted, say)
    if as_json:
        for batch, job in enumerate(draft.submission.jobs):
            text = draft.text(batch)
            runs = [describe_run(run) for run in plans[batch].runs] if plans else None
            backend = draft.submission.backend
            data = {"backend": backend, **job.model_dump(), "text": text, "predictions": runs}
            print_unfiltered(json.dumps(data) + "\n")
        return
    print_unfiltered(draft.text().encode(errors="surrogateescape"))
    if plans:
        sections = dry_run_sections([run for plan in plans for run in plan.runs])
        say("\n".join(["", to_text(sections, terminal_width()), *search_notes(plans[0])]))


def _wait_and_report(jobs: "Jobs", as_json: bool) -> None:
    from profiler.api import cluster
    from profiler.reporting.progress import progress_line

    try:
        states = cluster.wait(jobs, lambda now: say(progress_line(now)))
    except KeyboardInterrupt:
        say(f"The jobs are still running. To stop them: kvscope cancel {jobs.out}")
        raise
    cluster.fetch(jobs)
    if not as_json and (finished := cluster.finished_records(jobs)):
        records, problems = finished
        say("\n".join([*problems, f"Results are in {jobs.out}"]))
        print_report(records)
        if jobs.submission.jobs[0].gpus and (on_cpu := sum(each.on_cpu for each in records)):
            say(f"warning: {on_cpu} runs measured the CPU: their tasks saw no GPU through NVML.")
    cluster.raise_for_failed_tasks(states)


def status(results: _Results, wait: _Wait = False, as_json: Json = False) -> None:
    """Show the jobs that were last submitted for a results folder."""
    from profiler.api import cluster
    from profiler.reporting.progress import counts_of, jobs_section

    jobs = cluster.last_submitted(results)
    if wait:
        _wait_and_report(jobs, as_json)
    if as_json:
        for each in cluster.status(jobs):
            print_json(each.job.model_dump() | counts_of(each) | {"hint": each.hint})
    elif not wait:
        print_sections([jobs_section(cluster.status(jobs))])


def cancel(results: _Results) -> None:
    """Cancel the jobs of a results folder. Finished runs are kept."""
    from profiler.api import cluster

    cluster.cancel(results)
    say("Cancelled. Submit again to run only what is missing.")


def fetch(results: _Results) -> None:
    """Copy the finished runs of a Kubernetes sweep from its volume."""
    from profiler.api import cluster

    say(f"{results} has {cluster.fetch(cluster.last_submitted(results))} new runs.")


def task(
    order: Annotated[Path, argument("ORDER")],
    out: Annotated[Path, path_option(metavar="DIR", help="The results folder.")],
    batch: Annotated[int, Option(min=0, metavar="N", help="The job's number, from 0.")],
    index: Annotated[int, Option(min=0, metavar="N", help="The task's number, from 0.")],
    mark_done: Annotated[
        bool, Option("--mark-done", help="On success, create a marker file next to ORDER.")
    ] = False,
) -> None:
    """Measure one task's runs. The jobs that `kvscope submit` creates call this."""
    from profiler.api import cluster

    with explain_resuming(out):
        cluster.task(
            order, out, batch, index, mark_done=mark_done, on_record=print_record, on_message=say
        )
