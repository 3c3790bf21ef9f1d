"""One run as this machine would start it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from profiler.architecture.config import Config
from profiler.capture.container import (
    CONTAINERS,
    Container,
    hub_folders,
    hub_variables,
    model_folders,
)
from profiler.capture.devices import visibility_env
from profiler.capture.install import EngineChoice
from profiler.core.build import EngineBuild
from profiler.core.calibration import Calibration
from profiler.core.machine import Device, Machine
from profiler.core.named_secrets import NamedSecrets
from profiler.core.prediction import Prediction
from profiler.core.redaction import Redactor
from profiler.core.request import Request
from profiler.core.requirement import Install
from profiler.core.spec import RunSpec
from profiler.core.workload import CommandWorkload
from profiler.engines.base import Engine
from profiler.engines.base.host import HostFit
from profiler.engines.base.install import cache_root
from profiler.engines.base.launch import Launch
from profiler.engines.registry import get_engine
from profiler.estimate.prediction import predict_run, request_of_run


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    machine: Machine
    """With only the devices that this run takes."""
    choice: EngineChoice
    launch: Launch
    config: Config | None
    skip_reason: str | None
    """Why it cannot be started here."""
    calibration: Calibration | None
    needs_own_cache: bool = False
    """Other runs may compile at the same time, so its GPUs get their own compile cache."""
    host_fit: HostFit = field(default_factory=HostFit)
    build: EngineBuild | None = None
    """None until the sweep has looked at what is installed."""
    is_simulated: bool = False

    @property
    def engine(self) -> Engine:
        return get_engine(self.spec.engine.name)

    @cached_property
    def shown_spec(self) -> RunSpec:
        """The spec as it may be stored or printed."""
        model = Redactor({}, hides_home=False).text(self.spec.model)
        spec = self._spec_through(Redactor)
        return spec.model_copy(update={"model": model, "settings": self.spec.settings.redacted()})

    def _spec_through(self, kind: type[Redactor | NamedSecrets]) -> RunSpec:
        spec = self.spec
        redactor = kind(spec.env, (*(spec.engine.command or ()), *spec.extra_args))
        command = spec.engine.command and redactor.args(spec.engine.command)
        install = spec.engine.install and redactor.text(Install.parse(spec.engine.install).shown)
        workloads = (
            CommandWorkload(
                command=kind(spec.env, (*self.launch.args, *each.command)).args(each.command)
            )
            if isinstance(each, CommandWorkload)
            else each
            for each in spec.workloads
        )
        return spec.model_copy(
            update={
                "engine": spec.engine.model_copy(update={"command": command, "install": install}),
                "settings": spec.settings.model_copy(update=kind({}).values(spec.settings.others)),
                "env": redactor.env(spec.env),
                "extra_args": redactor.args(spec.extra_args),
                "workloads": tuple(workloads),
            }
        )

    @cached_property
    def id(self) -> str:
        """A hash of all that defines the run. Timeouts and the values of named secrets do not."""
        counted = self._spec_through(NamedSecrets)
        asked = counted.model_dump(mode="json", exclude={"timeouts": True, "engine": True})
        definition = {name: value for name, value in asked.items() if value} | {
            "engine": [self.spec.engine.name, self.choice.version, counted.engine.command],
            "gpus": [device.name for device in self.machine.devices],
            "local_config": self.config if self.spec.model_path else None,
        }
        if self.is_simulated:
            definition["simulated"] = True
        if image := self.spec.engine.image:  # moving a .sif file must not change the id
            definition["image"] = Path(image).name if image.startswith("/") else image
        install = self.spec.engine.install
        if install and not Install.parse(install).release_of(self.engine.installer.package):
            # Its version is known only later, and changes with a branch or an index.
            definition["engine"] = [self.spec.engine.name, counted.engine.install]
        return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()[:12]

    def with_setting(self, name: str, value: int | None) -> "PlannedRun":
        spec = self.spec.model_copy(
            update={"settings": self.spec.settings.replace(**{name: value})}
        )
        launch = self.engine.launcher.launch(spec, self.choice.version, self.machine)
        return replace(self, spec=spec, launch=self.host_fit.applied_to(launch))

    def with_choice(self, choice: EngineChoice) -> "PlannedRun":
        """The flags are written again for its version."""
        if choice == self.choice:
            return self
        launch = self.engine.launcher.launch(self.spec, choice.version, self.machine)
        return replace(self, choice=choice, launch=self.host_fit.applied_to(launch))

    def with_build(self, build: EngineBuild) -> "PlannedRun":
        return replace(self, build=build)

    def on(self, devices: Sequence[Device], needs_own_cache: bool) -> "PlannedRun":
        machine = self.machine.model_copy(update={"devices": tuple(devices)})
        return replace(self, machine=machine, needs_own_cache=needs_own_cache)

    def command(self, model: str) -> tuple[str, ...]:
        return (*self.choice.command, *self.engine.launcher.model_args(model), *self.launch.args)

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
            inherited |= self.engine.launcher.empty_cache_env(image.compile_cache)
            env = self.engine.launcher.environment(inherited, self.launch)
            env |= image.visibility_env(self.machine.devices)
            return env | self._own_caches(image.compile_cache, {})
        env = self.engine.launcher.environment(os.environ, self.launch)
        if self.choice.bin_dir:
            env["PATH"] = os.pathsep.join([str(self.choice.bin_dir), env.get("PATH", os.defpath)])
        if self.machine.devices:
            env |= visibility_env(self.machine.devices)
        return env | self._own_caches(cache_root() / "compiled", env)

    def _own_caches(self, root: Path, env: Mapping[str, str]) -> dict[str, str]:
        """If the user has set a cache folder, the GPUs' own cache is a folder inside it."""
        if not (self.needs_own_cache and self.machine.devices):
            return {}
        card = self.machine.devices[0].uuid
        caches = self.engine.launcher.empty_cache_env(root / card).items()
        return {name: str(Path(env[name], card)) if env.get(name) else own for name, own in caches}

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

    def request(self) -> Request:
        version = self.choice.version
        if self.is_simulated:  # nothing of this host counts, not even its variables
            settings = self.shown_spec.settings
            return request_of_run(self.spec, settings, version, self.machine, self.spec.env)
        settings = self.launch.settings
        env = self.engine.launcher.memory_variables(self.environment())
        return request_of_run(self.spec, settings, version, self.machine, env)

    def predict(self) -> tuple[Prediction | None, str | None]:
        return predict_run(self.request(), self.config, self.calibration)
