"""Decides which TGI launcher a run starts. kvscope cannot install one."""

import re
import shutil
import subprocess
from pathlib import Path

from profiler.capture.install.choice import EngineChoice, require_program
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec
from profiler.engines.tgi.launch_traits import release_behind

LAUNCHER = "text-generation-launcher"
USE_AN_IMAGE = "set engine.image to ghcr.io/huggingface/text-generation-inference:3.3.5"

_QUERY_TIMEOUT_S = 20


def choose(spec: EngineSpec, backend: Backend) -> EngineChoice:
    if spec.command is not None:
        require_program(spec.command, USE_AN_IMAGE)
    elif not shutil.which(LAUNCHER):
        raise MachineError(
            f"{LAUNCHER} is not on PATH, and kvscope cannot install TGI. "
            f"Name your own build in engine.command, or {USE_AN_IMAGE}"
        )
    command = spec.command or (LAUNCHER,)
    reported = reported_version(command[0]) if Path(command[0]).name == LAUNCHER else None
    version = release_behind(reported, spec.version)
    if spec.version not in (None, version):
        raise InputError(
            f"{command[0]} is TGI {version}, and the scenario asks for {spec.version}. "
            "Leave the version out, or set engine.image to that release's image."
        )
    taken = f"{version}, as asked" if version else "the newest release; else give engine.version"
    return EngineChoice(
        (*command, "--model-id"),
        version,
        "command" if spec.command else "path",
        ready=True,
        notes=() if reported else (f"Cannot tell which TGI {command[0]} is; assuming {taken}.",),
    )


def reported_version(launcher: str) -> str | None:
    try:
        answer = subprocess.check_output(
            [launcher, "--version"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_QUERY_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"\d+\.\d+\.\d+(-dev\d+)?", answer)
    return found[0].decode() if found else None
