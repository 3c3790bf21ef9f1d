"""Submitted jobs: the record of them in a results folder, and calls to the scheduler's programs."""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from pydantic import ValidationError

from profiler.cluster.order import Order
from profiler.core.errors import InputError, MachineError
from profiler.core.files import read_whole, write_atomically
from profiler.core.value_types import Data

_FOLDER = ".jobs"
_FILE = "submission.json"
_LONGEST_NAME = 24
"""Kubernetes allows 63 characters, with our prefix and suffixes and a task's index."""

_TIMEOUT_S = 300


class Job(Data):
    name: str
    gpus: int
    tasks: int
    runs: int
    id: str | None = None
    """Slurm's, once it has the job."""


class Submission(Data):
    schema_version: int = 1
    backend: Literal["slurm", "kubernetes"]
    name: str
    number: int
    """It counts from 1 in each results folder."""
    jobs: tuple[Job, ...]
    address: dict[str, str] = {}  # noqa: RUF012
    """What the back end needs to find the jobs and their results again."""

    def folder(self, results: Path) -> Path:
        return results / _FOLDER / str(self.number)

    def save(self, results: Path) -> None:
        write_atomically(self.folder(results) / _FILE, self.model_dump_json(indent=2) + "\n")

    def reserve(self, results: Path) -> Path:
        """Make its folder, which no other submission may have."""
        try:
            self.folder(results).mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"Cannot make {self.folder(results)}: {error.strerror}. Try again, or give --out "
                "another folder."
            ) from error
        return self.folder(results)


@dataclass(frozen=True)
class JobState:
    job: Job
    waiting: int = 0
    running: int = 0
    done: int = 0
    hint: str | None = None
    """Why tasks wait, or where to read why they failed."""

    @property
    def failed(self) -> int:
        """Cancelled and lost tasks too."""
        return self.job.tasks - self.waiting - self.running - self.done

    @property
    def is_over(self) -> bool:
        return not (self.waiting or self.running)


def slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:_LONGEST_NAME].strip("-") or "sweep"


def token_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def new_submission(
    backend: Literal["slurm", "kubernetes"], order: Order, results: Path, placement: Data
) -> Submission:
    """Its names are the same in a dry run as in the submission that follows."""
    number = max(_numbers(results), default=0) + 1
    whole = f"{results.absolute()} {number} {order.text} {placement.model_dump_json()}"
    name = f"kvscope-{slug(order.name)}-{token_of(whole)}"
    jobs = (
        Job(name=f"{name}-{index}", gpus=batch.gpus, tasks=batch.tasks, runs=len(batch.runs))
        for index, batch in enumerate(order.batches)
    )
    return Submission(backend=backend, name=name, number=number, jobs=tuple(jobs))


def read_submissions(results: Path) -> list[Submission]:
    """Oldest first."""
    paths = (results / _FOLDER / str(number) / _FILE for number in sorted(_numbers(results)))
    submissions = []
    for path in filter(Path.exists, paths):
        try:
            submissions.append(Submission.model_validate_json(read_whole(path)))
        except ValidationError as error:
            raise InputError(f"{path} is damaged. Remove it, and submit again.") from error
    if not submissions:
        raise InputError(f"Nothing was submitted for {results}. Give `submit`'s --out folder.")
    return submissions


def _numbers(results: Path) -> list[int]:
    return [int(each.name) for each in (results / _FOLDER).glob("*") if each.name.isdecimal()]


def call(
    command: Sequence[str],
    next_step: str,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    into: IO[bytes] | None = None,
) -> str:
    """Return its output, unless that goes `into` a file, which may take any time."""
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(stdin),
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            timeout=None if into else _TIMEOUT_S,
        )
    except FileNotFoundError as error:
        raise MachineError(
            f"{command[0]} is not on PATH. Install it or use a host that has it; "
            "`submit --dry-run` needs none."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise MachineError(f"{command[0]} gave no answer in {_TIMEOUT_S} s. Try again.") from error
    if done.returncode:
        output = " ".join(done.stderr.decode(errors="replace").split())[-600:].rstrip(".")
        raise MachineError(f"{command[0]} failed: {output}. {next_step}")
    return (done.stdout or b"").decode(errors="replace")
