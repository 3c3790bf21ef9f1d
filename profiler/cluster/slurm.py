"""Job arrays through sbatch. Nothing here needs Slurm's accounting."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from profiler.cluster.nodes import Node, gpu_among
from profiler.cluster.order import Order, OrderedRun, make_order, secrets_of
from profiler.cluster.submission import Job, JobState, Submission, call, new_submission
from profiler.core.errors import InputError, MachineError
from profiler.core.files import write_atomically
from profiler.core.redaction import Redactor
from profiler.core.request import CPU
from profiler.core.units import MIB
from profiler.runner.plan import gpus_needed
from profiler.scenario import Scenario
from profiler.scenario.cluster_options import Slurm

_ORDER_FILE = "order.json"
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_RESOURCES = {
    "cpus_per_gpu": (("--cpus-per-task", "--cpus-per-gpu"), "4", "cores, which is often one"),
    "memory_per_gpu": (
        ("--mem", "--mem-per-cpu", "--mem-per-gpu"),
        "24GiB",
        "host memory, which may be too little to load and compile a model",
    ),
}
_CHECK_SLURM = "Check that `squeue` works here."


def done_marker(folder: Path, batch: int, index: int) -> Path:
    """A task leaves it behind, since Slurm forgets a finished job within minutes."""
    return folder / f"{batch}-{index}.done"


@dataclass(frozen=True)
class Draft:
    scenario: Scenario
    results: Path
    order: Order
    submission: Submission
    notes: tuple[str, ...] = ()

    def text(self, batch: int | None = None) -> str:
        """As commands that a shell would run to the same effect."""
        blocks = []
        for index in range(len(self.order.batches)) if batch is None else [batch]:
            script, end = self._script(index), "KVSCOPE_JOB"
            while end in script:
                end += "_"
            command = " \\\n  ".join(map(shlex.quote, self._command(index)))
            blocks.append(f"{command} <<'{end}'\n{script}{end}\n")
        return "\n".join(blocks)

    def submit(self) -> Submission:
        folder = self.submission.reserve(self.results)
        write_atomically(folder / _ORDER_FILE, self.order.text)
        self.submission.save(self.results)  # first, so that `cancel` finds whatever follows
        env, jobs = os.environ | secrets_of(self.scenario), []
        try:
            for index, job in enumerate(self.submission.jobs):
                answer = call(self._command(index), self._advice(index), self._script(index), env)
                job_id = answer.strip().rpartition("\n")[2].partition(";")[0]
                jobs.append(job.model_copy(update={"id": job_id}))
        except MachineError as error:
            if not jobs:
                raise
            raise MachineError(
                f"{error} The jobs before it are queued; `kvscope cancel {self.results}` ends them."
            ) from error
        submission = self.submission.model_copy(update={"jobs": tuple(jobs)})
        submission.save(self.results)
        return submission

    def _advice(self, batch: int) -> str:
        advice = "Check `sinfo` and the scenario's `slurm` keys (`gres: none` asks for no GPU)."
        job = self.order.batches[batch]
        if job.gpus < 2:
            return advice
        return f"The job asks one node for {gpus_needed(job.runs[0].spec)}. {advice}"

    def _command(self, batch: int) -> list[str]:
        job, asked = self.submission.jobs[batch], self.scenario.slurm
        throttle = f"%{asked.max_parallel}" if asked.max_parallel else ""
        share = max(job.gpus, 1)
        options = {
            "job-name": job.name,
            "array": f"0-{job.tasks - 1}{throttle}",
            "nodes": 1,
            "ntasks": 1,
            "gres": f"{asked.gres}:{job.gpus}" if job.gpus else None,
            # By the task and not by the GPU, which only some of Slurm's plugins can count.
            "cpus-per-task": asked.cpus_per_gpu and asked.cpus_per_gpu * share,
            "mem": asked.memory_per_gpu and f"{ceil(asked.memory_per_gpu * share / MIB)}M",
            "partition": asked.partition,
            "account": asked.account,
            "time": asked.time,
            "output": f"{str(self._folder).replace('%', '%%')}/{batch}-%a.log",
            "open-mode": "append",
            "export": "ALL",
        }
        given = (f"--{name}={value}" for name, value in options.items() if value is not None)
        return ["sbatch", "--parsable", *given, *asked.options]

    def _script(self, batch: int) -> str:
        asked = self.scenario.slurm
        python = os.path.expanduser(asked.python or sys.executable)  # noqa: PTH111 (keeps ./)
        task = [python, "-P", "-m", "profiler", "task"]
        task += [str(self._folder / _ORDER_FILE), "--out", str(self.results.absolute())]
        task += ["--batch", str(batch), "--mark-done", "--index"]
        lines = [
            "#!/bin/bash",
            "set -e",
            *(line.rstrip("\n") for line in asked.setup),
            f'exec {shlex.join(task)} "$SLURM_ARRAY_TASK_ID"',
        ]
        return "".join(f"{line}\n" for line in lines)

    @property
    def _folder(self) -> Path:
        return self.submission.folder(self.results.absolute())


def draft(scenario: Scenario, results: Path, calibration: Path | None) -> Draft:
    if "\\" in str(results.absolute()):
        raise InputError("Slurm cannot log to a path with a backslash. Give --out another folder.")
    asked = scenario.slurm
    redactor = Redactor({}, hides_home=False)
    for key, lines in (("setup", asked.setup), ("options", asked.options)):
        if shown := next((safe for line in lines if (safe := redactor.text(line)) != line), None):
            raise InputError(
                f"slurm.{key} holds a secret, or a value that may be one, which Slurm would "
                f"store: {shown}. Export it before you submit."
            )
    order = make_order(
        scenario,
        calibration,
        asked.runs_per_task,
        has_gpus=asked.gres.lower() != "none",
        prepare=lambda spec: (OrderedRun(spec=spec, model_path=spec.model_path), None),
    )
    submission = new_submission("slurm", order, results, asked)
    return Draft(scenario, results, order, submission, tuple(_resource_notes(asked)))


def _resource_notes(asked: Slurm) -> Iterator[str]:
    """There is no default, since some sites forbid asking and others give much more unasked."""
    given = [option.partition("=")[0] for option in asked.options]
    for key, (options, example, usual) in _RESOURCES.items():
        option = next((name for name in given if name in options), None)
        if option and getattr(asked, key):
            raise InputError(f"slurm.{key} and {option} ask for the same thing. Remove one.")
        if not (option or getattr(asked, key)):
            yield (
                f"The jobs get the site's default of {usual}. Set slurm.{key}, such as {example}."
            )


def node(scenario: Scenario) -> Node:
    asked = scenario.slurm
    if asked.gres.lower() == "none":
        return Node(CPU)
    options = (option.partition("=") for option in asked.options)
    features = [
        feature
        for name, _, value in options
        if name == "--constraint"
        for feature in re.split("[&|,]", value)
    ]
    gpu = gpu_among([asked.gres.partition(":")[2]]) or gpu_among(features)
    return Node(gpu, asked.gpus_per_node, "slurm.gpus_per_node")


def largest_node(scenario: Scenario) -> int | None:
    asked = scenario.slurm
    partition = f"--partition={asked.partition}" if asked.partition else "--all"
    try:
        listed = call(["sinfo", "--noheader", partition, "--format=%G"], _CHECK_SLURM)
    except MachineError:
        return None
    # A line is one kind of node, such as `gpu:a100:4(S:0-1),gpu:v100:2,shard:8`.
    entry = re.compile(rf"(?:^|,){re.escape(asked.gres)}(?::[^:,(]+)?:(\d+)(?![\w.:])")
    sizes = (sum(map(int, entry.findall(line.strip()))) for line in listed.splitlines())
    return max(sizes, default=0) or None


def states(submission: Submission, results: Path) -> list[JobState]:
    """By name, since an id may have passed to another job by now."""
    names = ",".join(job.name for job in submission.jobs)
    command = [
        "squeue",
        "--noheader",
        "--array",
        "--all",
        f"--name={names}",
        "--format=%j %K %T %r",
    ]
    # The user's SQUEUE_* variables could filter our jobs out.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    rows = [line.split(maxsplit=3) for line in call(command, _CHECK_SLURM, env=env).splitlines()]
    folder = submission.folder(results)
    return [
        _state(job, batch, [row for row in rows if len(row) == 4 and row[0] == job.name], folder)
        for batch, job in enumerate(submission.jobs)
    ]


def _state(job: Job, batch: int, queued: list[list[str]], folder: Path) -> JobState:
    reasons = Counter(reason for _, _, state, reason in queued if state in _WAITING)
    left = set(range(job.tasks)) - {int(row[1]) for row in queued if row[1].isdecimal()}
    names = {each.name for each in folder.iterdir()}  # a listing also renews NFS's cache
    failed = sorted(n for n in left if done_marker(folder, batch, n).name not in names)
    logs = (folder / f"{batch}-{index}.log" for index in failed)
    hint = next((f"see {log}" for log in logs if log.name in names), None)
    waiting = reasons.total()
    return JobState(
        job,
        waiting=waiting,
        running=len(queued) - waiting,
        done=len(left) - len(failed),
        hint=hint or next((reason for reason in reasons if reason != "None"), None),
    )


def cancel(submission: Submission) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
    for job in submission.jobs:
        call(["scancel", f"--user={os.getuid()}", f"--name={job.name}"], _CHECK_SLURM, env=env)


def fetch(submission: Submission, results: Path) -> int:
    """The tasks write to the results folder themselves."""
    return 0
