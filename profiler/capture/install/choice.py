"""Decides what a run starts. It installs nothing and uses no network."""

import shutil
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Literal

from profiler.capture.container.image import Image, find_image
from profiler.capture.install.environment import Environment, cache_root
from profiler.core.errors import InputError
from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec


@dataclass(frozen=True)
class EngineChoice:
    command: tuple[str, ...]
    """Replaces `vllm serve`; the model and flags are appended."""
    version: str | None
    """A public release such as `0.35.0`; None if it cannot be known before starting."""
    origin: Literal["command", "path", "managed", "image"]
    ready: bool
    """False for a managed engine that was not installed when it was chosen."""
    notes: tuple[str, ...] = ()
    """What the user would not expect, such as a vLLM at hand that was passed over."""
    bin_dir: Path | None = None
    """Belongs first on the server's PATH: vLLM runs tools of its environment, such as ninja."""
    environment: Environment | None = None
    """Set for a managed engine only."""
    image: Image | None = None
    """The container that `command` runs in."""


def choose_engine(spec: EngineSpec, backend: Backend) -> EngineChoice:
    if spec.image is not None:
        return _from_image(spec.image, spec)
    choice: EngineChoice = import_module(f"{__package__}.for_{spec.name}").choose(spec, backend)
    return choice


def _from_image(name: str, spec: EngineSpec) -> EngineChoice:
    image, version = find_image(name, spec.runtime, spec.version, cache_root())
    if spec.name == "vllm":  # the entry point of its images differs between releases
        command = spec.command or ("vllm", "serve")
    else:  # TGI's prepares the loader and the Python environment, and then starts the launcher
        command = (*(spec.command or ()), "--model-id")
        image = replace(image, entry_point_folder=None if spec.command else "/usr/src")
    unknown = (
        f"{name} does not name a release, so its flags are the newest one's. "
        "For an older release, give engine.version."
    )
    notes = () if version else (unknown,)
    return EngineChoice(command, version, "image", ready=True, notes=notes, image=image)


def require_program(command: tuple[str, ...], alternative: str) -> None:
    if not command:
        raise InputError("engine.command is empty. Write it as [my-vllm, serve], or leave it out.")
    program = command[0]
    if shutil.which(program):
        return
    if "/" in program and Path(program).is_file():
        raise InputError(f"engine.command: {program} is not executable. Run chmod +x on it.")
    place = "does not exist" if "/" in program else "is not on PATH"
    raise InputError(f"engine.command: '{program}' {place}. Correct it, or {alternative}.")
