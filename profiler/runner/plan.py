"""Turns a scenario into the runs that this machine will start. Nothing is started here."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from profiler.architecture.config import Config, load_config
from profiler.capture.container.runtimes import CONTAINERS, Container
from profiler.capture.container.shared import hub_folders, hub_variables, model_folders
from profiler.capture.devices import visibility_env
from profiler.capture.install import EngineChoice, choose_engine
from profiler.core.constants import Calibration
from profiler.core.errors import InputError, KvscopeError, MachineError
from profiler.core.machine import Machine
from profiler.core.prediction import Prediction
from profiler.core.redaction import Redactor
from profiler.core.spec import RunSpec
from profiler.engines import get_engine
from profiler.engines.base import Engine, Launch
from profiler.estimate.run_request import predict_run, request_of_run
from profiler.scenario import Scenario


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    machine: Machine
    """With only the devices that this run takes."""
    choice: EngineChoice
    launch: Launch
    config: Config | None
    obstacle: str | None
    """Why it cannot be started here."""
    calibration: Calibration | None

    @property
    def engine(self) -> Engine:
        return get_engine(self.spec.engine.name)

    @cached_property
    def shown_spec(self) -> RunSpec:
        """The spec as it may be stored or printed."""
        spec = self.spec
        redactor = Redactor(spec.env, (*(spec.engine.command or ()), *spec.extra_args))
        command = spec.engine.command and redactor.args(spec.engine.command)
        return spec.model_copy(
            update={
                "engine": spec.engine.model_copy(update={"command": command}),
                "env": redactor.env(spec.env),
                "extra_args": redactor.args(spec.extra_args),
            }
        )

    @cached_property
    def id(self) -> str:
        """A hash of all that defines the run. Timeouts and the values of secrets do not."""
        asked = self.shown_spec.model_dump(mode="json", exclude={"timeouts": True, "engine": True})
        definition = {name: value for name, value in asked.items() if value} | {
            "engine": [self.spec.engine.name, self.choice.version, self.shown_spec.engine.command],
            "gpus": [device.name for device in self.machine.devices],
            "local_config": self.config if self.spec.model_path else None,
        }
        if image := self.spec.engine.image:  # a file's name, like a model's, is free of its place
            definition["image"] = Path(image).name if image.startswith("/") else image
        return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()[:12]

    def command(self, model: str) -> tuple[str, ...]:
        return (*self.choice.command, model, *self.launch.args)

    @property
    def shown_command(self) -> tuple[str, ...]:
        command = self.command(self.spec.model_source)
        env = self.environment()
        if container := self.container(self.spec.model_path):
            command = container.command(command, env)
        return Redactor(self.spec.env, command, hides_home=False).args(command)

    def environment(self) -> dict[str, str]:
        """The server's own. A container inherits only what it needs to reach the Hub."""
        if image := self.choice.image:
            inherited = hub_variables(os.environ | self.spec.env)
            inherited |= self.engine.empty_cache_env(image.compile_cache)
            env = self.engine.environment(inherited, self.launch)
            return env | image.visibility_env(self.machine.devices)
        env = self.engine.environment(os.environ, self.launch)
        if self.choice.bin_dir:
            env["PATH"] = os.pathsep.join([str(self.choice.bin_dir), env.get("PATH", os.defpath)])
        if self.machine.devices:
            env |= visibility_env(self.machine.devices)
        return env

    def container(self, model: Path | None, scratch: Path | None = None) -> Container | None:
        """A new one for each start. `model` is where the model is, if it is local."""
        image = self.choice.image
        if image is None:
            return None
        return CONTAINERS[image.runtime](
            image,
            self.machine.devices,
            read_only=(*self.launch.folders, *(model_folders(model) if model else ())),
            writable=(*hub_folders(os.environ | self.spec.env), image.compile_cache),
            scratch=scratch,
        )

    def predict(self) -> tuple[Prediction | None, str | None]:
        env = self.engine.memory_variables(self.environment())
        request = request_of_run(
            self.spec, self.launch.settings, self.choice.version, self.machine, env
        )
        return predict_run(request, self.config, self.calibration)


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        index, _, count = text.partition("/")
        try:
            shard = cls(int(index), int(count))
        except ValueError:
            shard = cls(0, 0)
        if not 0 <= shard.index < shard.count:
            raise InputError(f"--shard takes I/N with I from 0 to N-1, such as 0/4; got '{text}'.")
        return shard


@dataclass(frozen=True)
class Plan:
    runs: tuple[PlannedRun, ...]
    notes: tuple[str, ...]
    thresholds: Mapping[str, str]

    def only(self, shard: Shard) -> "Plan":
        return replace(self, runs=self.runs[shard.index :: shard.count])


def plan_sweep(
    scenario: Scenario, machine: Machine, calibration: Calibration | None = None
) -> Plan:
    """Raises InputError for any run that is wrong, so that no sweep stops half way for a typo."""
    notes = dict.fromkeys(scenario.notes)
    choose = cache(choose_engine)

    @cache
    def find_config(model: str, revision: str | None) -> Config | None:
        try:
            return load_config(model, revision)
        except KvscopeError as error:
            # The engine may still reach a model that we cannot: a mirror, a GGUF file, a wrapper.
            if isinstance(error, MachineError) or not _must_exist(scenario, model):
                notes[f"No prediction for {model}: {error}"] = None
                return None
            raise

    runs: dict[str, PlannedRun] = {}
    for asked in scenario.runs:
        engine = get_engine(asked.engine.name)
        spec, collapse_note = engine.without_inert_settings(asked, machine)
        needed = spec.settings.device_count
        choice = choose(spec.engine, machine.backend)
        run = PlannedRun(
            spec=spec,
            machine=machine.model_copy(update={"devices": machine.devices[:needed]}),
            choice=choice,
            launch=engine.launch(spec, choice.version, machine),
            config=find_config(spec.model_source, spec.settings.revision),
            obstacle=_too_few_devices(needed, machine),
            calibration=calibration,
        )
        runs.setdefault(run.id, run)
        notes |= dict.fromkeys(filter(None, (collapse_note, *choice.notes, *run.launch.notes)))
    return Plan(tuple(runs.values()), tuple(notes), scenario.thresholds)


def _must_exist(scenario: Scenario, model: str) -> bool:
    spec = next(spec for spec in scenario.runs if spec.model_source == model)
    return spec.model_path is None and spec.engine.command is None


def _too_few_devices(needed: int, machine: Machine) -> str | None:
    if machine.backend == "cpu" or needed <= len(machine.devices):
        return None
    return f"It needs {needed} GPUs, and kvscope may use {len(machine.devices)} here."
