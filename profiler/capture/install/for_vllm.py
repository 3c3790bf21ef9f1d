"""Decides which vLLM a run starts. It installs nothing and uses no network."""

import shutil
import sys
from pathlib import Path

from packaging.version import Version

from profiler.capture.install.choice import EngineChoice, require_program
from profiler.capture.install.environment import Environment
from profiler.capture.install.existing import Build, identify
from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec
from profiler.engines.vllm.releases import NEWEST_RELEASE


def choose(spec: EngineSpec, backend: Backend) -> EngineChoice:
    """Prefer the scenario's command, then a `vllm` at hand, then one that kvscope manages."""
    if spec.command is not None:
        return _from_command(spec.command, spec.version, backend)
    passed_over = []
    for program in _programs_at_hand():
        build = identify([program])
        objection = build and (_other_version(build, spec.version) or _misfit(build, backend))
        if objection:
            passed_over.append(f"Not using {program}: {objection}.")
            continue
        return EngineChoice(
            (program, "serve"),
            build.version if build else spec.version,
            "path",
            ready=True,
            notes=(*passed_over, *_unconfirmed(program, build, spec.version)),
            bin_dir=None if shutil.which("vllm") == program else Path(program).parent,
        )
    return _managed(spec.version or NEWEST_RELEASE, backend, tuple(passed_over))


def _from_command(command: tuple[str, ...], asked: str | None, backend: Backend) -> EngineChoice:
    require_program(command, "leave engine.command out and kvscope installs vLLM itself")
    build = identify(command)
    if build is None:
        notes = _unconfirmed(command[0], build, asked)
        return EngineChoice(command, asked, "command", ready=True, notes=notes)
    if asked and (objection := _other_version(build, asked)):
        return _managed(asked, backend, (f"Not using engine.command: {objection}.",))
    # The user named this command, so a build for other hardware is flagged and not replaced.
    misfit = _misfit(build, backend)
    notes = (f"engine.command may not measure what you expect: {misfit}.",) if misfit else ()
    return EngineChoice(command, build.version, "command", ready=True, notes=notes)


def _managed(version: str, backend: Backend, notes: tuple[str, ...]) -> EngineChoice:
    environment = Environment.for_release(version, backend)
    return EngineChoice(
        (str(environment.vllm), "serve"),
        version,
        "managed",
        ready=environment.ready,
        notes=notes,
        bin_dir=environment.vllm.parent,
        environment=environment,
    )


def _programs_at_hand() -> list[str]:
    """The `vllm` on PATH, then the one of our own environment, which may not be activated."""
    found = (shutil.which("vllm"), shutil.which("vllm", path=Path(sys.executable).parent))
    return list(dict.fromkeys(str(Path(program).absolute()) for program in found if program))


def _other_version(build: Build, asked: str | None) -> str | None:
    if asked is None or Version(Version(asked).public) == Version(build.version):
        return None
    return f"it is vLLM {build.version}, and the scenario asks for {asked}"


def _misfit(build: Build, backend: Backend) -> str | None:
    if build.hardware == backend:
        return None
    hardware = "an NVIDIA GPU" if backend == "cuda" else "no NVIDIA GPU"
    return f"it is a {build.hardware.upper()} build of vLLM, and this run has {hardware}"


def _unconfirmed(program: str, build: Build | None, asked: str | None) -> tuple[str, ...]:
    if build or not asked:
        return ()
    return (f"Cannot tell which vLLM {program} starts; taking it to be {asked}, as asked.",)
