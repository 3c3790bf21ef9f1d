"""The order: the runs that a submission's tasks measure.

It is sent as JSON, so no text from a scenario is interpreted by a shell.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from math import ceil
from pathlib import Path

from pydantic import ValidationError

from profiler.architecture import Config
from profiler.core.errors import InputError
from profiler.core.files import read_whole
from profiler.core.machine import Device, Machine
from profiler.core.redaction import REDACTED, Redactor, secrets_in
from profiler.core.requirement import without_credentials
from profiler.core.spec import RunSpec, Search
from profiler.core.value_types import Data
from profiler.core.version import VERSION
from profiler.engines.registry import get_engine
from profiler.scenario import Scenario

MOST_TASKS = 1000
"""Slurm's default for an array."""


class OrderedRun(Data):
    spec: RunSpec
    model_path: Path | None = None
    config: Config | None = None
    """In place of a local model that the task cannot reach."""


class Batch(Data):
    """The runs of one job."""

    gpus: int
    image: str | None = None
    tasks: int
    runs: tuple[OrderedRun, ...]


class Order(Data):
    kvscope_version: str
    name: str
    batches: tuple[Batch, ...]
    thresholds: dict[str, str] = {}  # noqa: RUF012
    search: Search | None = None
    skip_hopeless: bool = False
    calibration: str | None = None
    """The file's text."""

    @property
    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def scenario(self, batch: int, scratch: Path) -> Scenario:
        runs = (_restored(run, scratch / str(n)) for n, run in enumerate(self.batches[batch].runs))
        return Scenario(
            self.name, tuple(runs), (), self.thresholds, self.search, self.skip_hopeless
        )


def make_order(
    scenario: Scenario,
    calibration: Path | None,
    runs_per_task: int,
    has_gpus: bool,
    prepare: Callable[[RunSpec], tuple[OrderedRun, str | None]],
) -> Order:
    """`prepare` gives a run as its task will see it, and the image for that."""
    secrets_of(scenario)  # a dry run must refuse what the submission would
    groups: dict[tuple[int, str | None], list[OrderedRun]] = defaultdict(list)
    for spec in scenario.runs:
        _check_flags(spec, has_gpus)
        run, image = prepare(_without_secrets(spec))
        groups[spec.settings.device_count * has_gpus, image].append(run)
    batches = (
        Batch(
            gpus=gpus,
            image=image,
            tasks=min(ceil(len(runs) / runs_per_task), MOST_TASKS),
            runs=tuple(runs),
        )
        for (gpus, image), runs in groups.items()
    )
    return Order(
        kvscope_version=VERSION,
        name=scenario.name,
        batches=tuple(batches),
        thresholds=dict(scenario.thresholds),
        search=scenario.search,
        skip_hopeless=scenario.skip_hopeless,
        calibration=read_whole(calibration).decode() if calibration else None,
    )


def read_order(path: Path) -> Order:
    try:
        return Order.model_validate_json(read_whole(path))
    except (OSError, ValidationError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or from another kvscope"
        raise InputError(f"Cannot read {path}: {cause}. Submit the scenario again.") from error


def secrets_of(scenario: Scenario) -> dict[str, str]:
    """The variables that an order leaves out, and that a task takes from its environment."""
    secrets: dict[str, str] = {}
    for spec in scenario.runs:
        for name, value in secrets_in(spec.env).items():
            if secrets.setdefault(name, value) != value:
                raise InputError(
                    f"{name} may be a secret and differs between runs, but a job's environment "
                    "holds one value. Submit a scenario for each value."
                )
    return secrets


def _without_secrets(spec: RunSpec) -> RunSpec:
    if (install := spec.engine.install) and without_credentials(install) != install:
        raise InputError(
            "engine.install holds credentials, which a job would store. "
            "Put the login in the nodes' ~/.netrc, or the wheel in a shared folder."
        )
    words = (*(spec.engine.command or ()), *spec.extra_args, json.dumps(spec.settings.given()))
    words += (spec.model, *(word for workload in spec.commands for word in workload.command))
    redactor = Redactor(spec.env, words, hides_home=False)
    if redactor.args(words) != words:
        raise InputError(
            "A setting, extra_args or a command holds a secret, which a job would store. "
            "Remove it, or give it as a variable under `env`."
        )
    return spec.model_copy(update={"env": redactor.env(spec.env)})


def _check_flags(spec: RunSpec, has_gpus: bool) -> None:
    """Refuse a wrong setting now, before the job has waited in the queue."""
    card = Device(uuid="", name="", visible_as="0")
    machine = Machine(devices=(card,) * spec.settings.device_count * has_gpus)
    engine = get_engine(spec.engine.name)
    engine.launcher.launch(
        engine.launcher.without_inert_settings(spec, machine)[0], spec.engine.version, machine
    )


def _restored(run: OrderedRun, scratch: Path) -> RunSpec:
    env, path = dict(run.spec.env), run.model_path
    for name in [name for name, value in env.items() if REDACTED in value]:
        if name not in os.environ:
            raise InputError(f"{name} is a secret of the scenario, and is not set in this job.")
        env[name] = os.environ[name]
    if run.config is not None:
        path = scratch.with_suffix(".json")
        path.write_text(json.dumps(run.config))
    elif path and not path.exists():
        raise InputError(f"The model {path} is not on this node. Use a shared folder or a Hub id.")
    return run.spec.model_copy(update={"env": env, "model_path": path})
