"""Finds a Python that has Transformers, or installs one."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

from packaging.version import Version

from profiler.core.errors import InputError
from profiler.core.machine import Backend, Check, Machine
from profiler.core.spec import EngineSpec
from profiler.engines.base.host import HostFit, cuda_13_checks
from profiler.engines.base.install import (
    TORCH,
    Environment,
    InstallContext,
    Installer,
    Program,
    choose_python,
    installed_version,
    is_python,
    prefer_cpu_torch,
    require_program,
)
from profiler.engines.transformers.job import PINNED_RELEASE
from profiler.engines.transformers.launch import CHILD

_OLDEST_RELEASE = "4.51.0"
_NEWEST_PYTHON = (3, 14)
_OTHER_PACKAGES = (TORCH, "accelerate==1.16.0", "bitsandbytes==0.50.2")


class TransformersInstaller(Installer):
    package = "transformers"

    def locate(self, spec: EngineSpec, backend: Backend) -> Program:
        """Prefer the scenario's Python, then our own, then one that kvscope installs."""
        if spec.version and Version(spec.version) < Version(_OLDEST_RELEASE):
            raise InputError(
                f"engine.version: Transformers {spec.version} is too old. "
                f"Ask for {_OLDEST_RELEASE} or later, or leave the version out."
            )
        if spec.command is not None:
            return _from_command(spec.command, spec.version)
        own, notes = sys.executable, []
        if (found := installed_version(own, "transformers")) and (
            torch := installed_version(own, "torch")
        ):
            reason = _why_unusable(found, spec.version)
            if backend == "cuda" and torch.local == "cpu":
                reason = "its PyTorch is a CPU build, and this run has an NVIDIA GPU"
            if reason is None:
                return Program((own, str(CHILD)), found.public, package=(own, "transformers"))
            notes.append(f"Not using {own}: {reason}.")
        version, python = spec.version or PINNED_RELEASE, choose_python(_NEWEST_PYTHON)
        environment = Environment("transformers", "Transformers", version, backend, python)
        command = (str(environment.python), str(CHILD))
        return Program(command, version, tuple(notes), environment=environment)

    def fit_to_host(self, program: Program, machine: Machine, env: Mapping[str, str]) -> HostFit:
        if program.environment is None:
            return HostFit()
        alternative = "set engine.command to a Python with a PyTorch for this driver"
        return HostFit(tuple(cuda_13_checks("kvscope's PyTorch", machine, env, alternative)))

    def install(self, context: InstallContext) -> None:
        environment = context.environment
        context.create_environment()
        wanted = [f"transformers=={environment.version}", *_OTHER_PACKAGES]
        if environment.backend == "cuda":
            context.announce("Downloading PyTorch, Transformers and bitsandbytes, about 3 GB")
            wanted.append(TORCH.replace("==", "!=") + "+cpu")  # an index may offer that one
        else:
            context.announce("Installing PyTorch, Transformers and bitsandbytes")
            prefer_cpu_torch(context)
        context.install(*wanted)

    def checks(self, machine: Machine, can_run_images: bool) -> Iterator[Check]:
        """The status is never `missing`, because the default run does not need Transformers."""
        name, program = (
            "Transformers",
            self.locate(EngineSpec(name="transformers"), machine.backend),
        )
        environment, notes = program.environment, program.trailing_notes
        if limits := self.fit_to_host(program, machine, os.environ).checks:
            yield replace(limits[0], name=name, status="warning")
        elif environment is None or environment.ready:
            yield Check(
                name, "ok", f"{program.version} at {shlex.quote(program.command[0])}{notes}"
            )
        elif unmet := [need for need in self.prerequisites(environment) if need.next_step]:
            detail = f"{program.version} cannot be installed: {unmet[0].detail}"
            yield Check(name, "warning", detail, unmet[0].next_step)
        else:
            yield Check(name, "ok", f"its first run installs {program.version}{notes}")


def _from_command(command: tuple[str, ...], asked: str | None) -> Program:
    otherwise = "leave engine.command out and kvscope installs Transformers itself"
    require_program(command, otherwise)
    if len(command) == 1 and is_python(command[0]):  # a wrapper is never run to ask
        found = installed_version(command[0], "transformers")
        if found is None or (reason := _why_unusable(found, asked)):
            cause = reason if found else "it has no transformers"
            raise InputError(
                f"engine.command: cannot use {command[0]}: {cause}. Correct that, or {otherwise}."
            )
        return Program((*command, str(CHILD)), found.public, package=(command[0], "transformers"))
    return Program((*command, str(CHILD)), asked)


def _why_unusable(found: Version, asked: str | None) -> str | None:
    if asked and Version(found.public) != Version(Version(asked).public):
        return f"it has Transformers {found.public}, and the scenario asks for {asked}"
    if found < Version(_OLDEST_RELEASE):
        return f"it has Transformers {found.public}, and kvscope needs {_OLDEST_RELEASE} or later"
    return None
