"""Run a scenario on Slurm or Kubernetes, and follow its jobs."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from profiler.api.arguments import OnMessage, check_writable, ignore
from profiler.api.sweeps import Sweep, measure, raise_for_errors
from profiler.capture.devices import find_machine
from profiler.cluster import kubernetes
from profiler.cluster.backends import BACKENDS, Draft, wait_for
from profiler.cluster.nodes import Node, check_starts_fit
from profiler.cluster.order import read_order
from profiler.cluster.slurm import done_marker
from profiler.cluster.submission import JobState, Submission, read_submissions
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, KvscopeError, MachineError
from profiler.core.figures import Outcome
from profiler.core.files import write_atomically
from profiler.core.record import Record
from profiler.core.request import CPU
from profiler.estimate import load_calibration
from profiler.hardware import split_count
from profiler.hardware.machines import described_machine
from profiler.runner.plan import Plan, Shard, plan_for_gpu, plan_sweep
from profiler.runner.sweep import default_results_path
from profiler.scenario import Scenario, load_scenario
from profiler.store import holds_runs, read_records


class Jobs(NamedTuple):
    submission: Submission
    out: Path


class DraftJobs(NamedTuple):
    draft: Draft
    out: Path
    manifests: Path | None
    scenario: Scenario
    gpu: str | None
    """The nodes' GPU, if the scenario or the caller names it."""
    calibration: Calibration | None


def draft_jobs(
    scenario: Path,
    backend: str,
    out: Path | None = None,
    *,
    manifests: Path | None = None,
    gpu: str | None = None,
    calibration: Path | None = None,
    on_message: OnMessage = ignore,
) -> DraftJobs:
    """The dry run of `submit`. With `manifests`, `submit` writes that file and applies nothing."""
    check_writable(manifests, scenario)
    loaded = load_scenario(scenario)
    # A bad file must fail here, not in every task.
    constants = load_calibration(calibration) if calibration else None
    scheduler = BACKENDS[backend]
    requested = scheduler.node(loaded)
    node = _with_gpu_option(requested, gpu)
    if requested.gpu != CPU:
        size_key = f"{backend}.gpus_per_node"
        check_starts_fit(loaded, node, size_key, lambda: scheduler.largest_node(loaded))
    out = out or default_results_path(loaded)
    draft = scheduler.draft(loaded, out, calibration)
    for note in (*loaded.notes, *draft.notes):
        on_message(note)
    return DraftJobs(draft, out, manifests, loaded, node.gpu, constants)


def _with_gpu_option(node: Node, gpu: str | None) -> Node:
    if gpu is None:
        return node
    described_machine(gpu, 1)  # refuses an unknown name
    count, name = split_count(gpu)
    return Node(name, count, f"--gpu {gpu}") if count else node._replace(gpu=name)


def predict_jobs(jobs: DraftJobs, on_message: OnMessage = ignore) -> list[Plan]:
    """The plan that each job's tasks will make, or no plans and a message that says why."""
    if jobs.gpu is None:
        on_message("For predictions, name the nodes' GPU, as in --gpu h100.")
        return []
    batches = (tuple(run.spec for run in batch.runs) for batch in jobs.draft.order.batches)
    try:
        return [
            plan_for_gpu(replace(jobs.scenario, runs=runs, notes=()), jobs.gpu, jobs.calibration)
            for runs in batches
        ]
    except KvscopeError as error:  # the nodes may reach a model that this host cannot
        on_message(f"No predictions: {error}")
        return []


def submit(jobs: DraftJobs) -> Jobs:
    if jobs.manifests and isinstance(jobs.draft, kubernetes.Draft):
        write_atomically(jobs.manifests, jobs.draft.text())
        return Jobs(jobs.draft.note_as_written(), jobs.out)
    return Jobs(jobs.draft.submit(), jobs.out)


def last_submitted(out: Path) -> Jobs:
    return Jobs(read_submissions(out)[-1], out)


def status(jobs: Jobs) -> list[JobState]:
    return BACKENDS[jobs.submission.backend].states(jobs.submission, jobs.out)


def wait(jobs: Jobs, on_change: Callable[[list[JobState]], None] = ignore) -> list[JobState]:
    """Return the states once every task has ended."""
    return wait_for(jobs.submission, jobs.out, on_change)


def fetch(jobs: Jobs) -> int:
    """Copy the finished runs into the results folder, and return how many are new."""
    return BACKENDS[jobs.submission.backend].fetch(jobs.submission, jobs.out)


def finished_records(jobs: Jobs) -> tuple[list[Record], list[str]] | None:
    """Return the records and a message for each damaged one, or None if no run has finished."""
    return read_records([jobs.out]) if holds_runs(jobs.out) else None


def raise_for_failed_tasks(states: Sequence[JobState]) -> None:
    if failed := [each for each in states if each.failed]:
        raise MachineError(
            f"{sum(each.failed for each in failed)} of {sum(each.job.tasks for each in states)} "
            f"tasks did not finish: {failed[0].hint or 'they never started'}. Submit again to run "
            "only what is missing."
        )


def cancel(out: Path) -> None:
    """Cancel every job that was submitted for a results folder."""
    for submission in reversed(read_submissions(out)):
        BACKENDS[submission.backend].cancel(submission)


def task(
    path: Path,
    out: Path,
    batch: int,
    index: int,
    *,
    mark_done: bool,
    on_record: Callable[[Record], None],
    on_message: OnMessage,
) -> None:
    """Measure one task's share of the runs in the order file that `submit` wrote."""
    order, machine = read_order(path), find_machine()
    if batch >= len(order.batches) or index >= order.batches[batch].tasks:
        raise InputError(f"{path} has no task {index} in batch {batch}. Submit the scenario again.")
    wanted = order.batches[batch].gpus
    if 0 < len(machine.devices) < wanted:
        raise MachineError(f"The job asked for {wanted} GPUs, and got fewer. Check its resources.")
    if wanted and not machine.devices:
        on_message("The job asked for GPUs, but NVML shows none, so these runs measure the CPU.")
    with tempfile.TemporaryDirectory(prefix="kvscope-") as scratch:
        constants = Path(scratch, "calibration.json")
        constants.write_text(order.calibration or "", "utf-8")
        calibration = load_calibration(constants) if order.calibration else None
        plan = plan_sweep(order.scenario(batch, Path(scratch)), machine, calibration)
        share = replace(plan.only(Shard(index, order.batches[batch].tasks)), is_shard=True)
        records = measure(Sweep(share, out), on_record=on_record)
    on_message(f"Results are in {out}")
    raise_for_errors(records)
    if late := [each for each in records if each.outcome is Outcome.TIMEOUT]:
        raise MachineError(f"Run {late[0].id} timed out. {late[0].reason}")
    finished = [each for each in records if not each.search or each.search.conclusion]
    if len(finished) < len(share.runs):
        raise MachineError(
            "Another kvscope process is measuring this task's runs. Submit again when it has ended."
        )
    if mark_done:
        done_marker(path.parent, batch, index).touch()
