"""Decides which vLLM a run starts, without running or importing any of them."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import (
    Environment,
    Program,
    Source,
    choose_python,
    installed_version,
    is_python,
    require_program,
)
from profiler.engines.vllm.releases import NEWEST_RELEASE, traits_of

_ENTRY_POINT = re.compile(r"^from vllm\.(entrypoints\.cli\.main|scripts) import main$", re.M)
# What pip and uv write in place of a shebang that is too long or must survive a move.
_SHELL_TRAMPOLINE = "'''exec' "
_OTHER_HARDWARE = re.compile(r"cpu|rocm|xpu|tpu|neuron|gaudi|hpu|empty")


@dataclass(frozen=True)
class Build:
    version: str
    """Without its local part, such as `+cpu`."""
    hardware: str
    """`cuda`, `cpu`, `rocm` and so on."""
    python: str = field(default="", compare=False)


def managed_environment(version: str, backend: Backend) -> Environment:
    python = choose_python(traits_of(version).newest_python)
    return Environment("vllm", "vLLM", version, backend, python, program_name="vllm")


def locate(spec: EngineSpec, backend: Backend) -> Program:
    """Prefer the scenario's command, then the user's own `vllm`, then one that kvscope installs."""
    if spec.command is not None:
        return _from_command(spec.command, spec.version, backend)
    skipped = []
    for program in _installed_programs():
        build = identify([program])
        reason = build and (_other_version(build, spec.version) or _other_hardware(build, backend))
        if reason:
            skipped.append(f"Not using {program}: {reason}.")
            continue
        return Program(
            (program, "serve"),
            build.version if build else spec.version,
            notes=(*skipped, *_unconfirmed(program, build, spec.version)),
            bin_dir=None if shutil.which("vllm") == program else Path(program).parent,
            package=(build.python, "vllm") if build else None,
        )
    return managed_program(spec.version or NEWEST_RELEASE, backend, tuple(skipped))


def locate_source(source: Source, backend: Backend) -> Program:
    stated = source.install.version
    environment = replace(
        managed_environment(_tagged(stated) or NEWEST_RELEASE, backend), source=source
    )
    if stated is None and environment.ready:
        installed = installed_version(str(environment.python), "vllm")
        stated = str(installed) if installed else None
    notes = []
    if backend == "cpu" and "cpu" not in source.install.shown:
        notes.append(
            f"{source.install.shown} is installed as it is. This run has no NVIDIA GPU, "
            "so it must be a CPU build of vLLM."
        )
    return _installed_in(environment, _tagged(stated), tuple(notes))


def _tagged(version: str | None) -> str | None:
    """A build from a checkout without tags calls itself 0.1.devN, and is no old release."""
    return Version(version).public if version and Version(version).release[:2] > (0, 1) else None


def _from_command(command: tuple[str, ...], asked: str | None, backend: Backend) -> Program:
    require_program(command, "leave engine.command out and kvscope installs vLLM itself")
    build = identify(command)
    if build is None:
        notes = _unconfirmed(command[0], build, asked)
        return Program(command, asked, notes=notes)
    if asked and (reason := _other_version(build, asked)):
        return managed_program(asked, backend, (f"Not using engine.command: {reason}.",))
    # The user named this command, so a build for other hardware is flagged and not replaced.
    reason = _other_hardware(build, backend)
    notes = (f"engine.command may not measure what you expect: {reason}.",) if reason else ()
    return Program(command, build.version, notes=notes, package=(build.python, "vllm"))


def managed_program(version: str, backend: Backend, notes: tuple[str, ...] = ()) -> Program:
    return _installed_in(managed_environment(version, backend), version, notes)


def _installed_in(environment: Environment, version: str | None, notes: tuple[str, ...]) -> Program:
    return Program(
        (str(environment.program), "serve"),
        version,
        notes=notes,
        bin_dir=environment.program.parent,
        environment=environment,
    )


def _installed_programs() -> list[str]:
    """The `vllm` on PATH, then the one of our own environment, which may not be activated."""
    found = (shutil.which("vllm"), shutil.which("vllm", path=Path(sys.executable).parent))
    return list(dict.fromkeys(str(Path(program).absolute()) for program in found if program))


def _other_version(build: Build, asked: str | None) -> str | None:
    if asked is None or Version(Version(asked).public) == Version(build.version):
        return None
    return f"it is vLLM {build.version}, and the scenario asks for {asked}"


def _other_hardware(build: Build, backend: Backend) -> str | None:
    if build.hardware == backend:
        return None
    hardware = "an NVIDIA GPU" if backend == "cuda" else "no NVIDIA GPU"
    return f"it is a {build.hardware.upper()} build of vLLM, and this run has {hardware}"


def _unconfirmed(program: str, build: Build | None, asked: str | None) -> tuple[str, ...]:
    if build or not asked:
        return ()
    return (f"Cannot tell which vLLM {program} starts; assuming {asked}, as asked.",)


def identify(command: Sequence[str]) -> Build | None:
    """Return None unless the command is vLLM's own entry point or `python -m vllm...`."""
    program = shutil.which(command[0])
    if program is None:
        return None
    if is_python(program):
        python = program if _runs_vllm_module(command[1:]) else None
    else:
        python = _interpreter_of_entry_point(Path(program))
    return _installed_build(python) if python else None


def _runs_vllm_module(arguments: Sequence[str]) -> bool:
    rest = list(arguments)
    while rest and re.fullmatch(r"-[uBO]+", rest[0]):  # These do not change what is imported.
        del rest[0]
    return len(rest) > 1 and rest[0] == "-m" and rest[1].split(".")[0] == "vllm"


def _interpreter_of_entry_point(script: Path) -> str | None:
    try:
        with script.open("rb") as file:
            text = file.read(4096).decode(errors="replace")
        if not text.startswith("#!") or not _ENTRY_POINT.search(text):
            return None
        shebang, second_line = text.splitlines()[:2]
        if not second_line.startswith(_SHELL_TRAMPOLINE):
            words = shebang[2:].split()
        elif "$(dirname" in second_line:
            words = [str(script.resolve().with_name("python"))]
        else:
            words = shlex.split(second_line)[1:]
    except (OSError, ValueError):
        return None
    python = next((word for word in words if is_python(word)), None)
    return shutil.which(python) if python else None


def _installed_build(python: str) -> Build | None:
    if (version := installed_version(python, "vllm")) is None:
        return None
    if named := _OTHER_HARDWARE.search(version.local or ""):
        return Build(version.public, named[0], python)
    return Build(version.public, "cpu" if sys.platform == "darwin" else "cuda", python)
