"""Chooses the program that a run starts, and installs it into kvscope's cache if necessary."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from profiler.capture.image import Image, find_image
from profiler.core.errors import InputError, MachineError
from profiler.core.files import write_atomically
from profiler.core.machine import Backend
from profiler.core.requirement import Install
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import Program, Source, cache_root
from profiler.engines.registry import get_engine

if TYPE_CHECKING:
    from profiler.capture.install_context import UvInstallContext


@dataclass(frozen=True)
class EngineChoice(Program):
    image: Image | None = None
    """The container image that `command` runs in."""


def choose_engine(spec: EngineSpec, backend: Backend, is_here: bool = True) -> EngineChoice:
    """Unless the run `is_here`, its command and its container runtime need not be installed."""
    engine = get_engine(spec.name)
    if spec.install is not None:
        _refuse_other_sources(spec)
        return _choose_source(spec.name, Source(Install.parse(spec.install)), backend)
    if not (is_here or spec.image) and spec.command and not shutil.which(spec.command[0]):
        note = f"engine.command: {spec.command[0]} is not here, so its version cannot be checked."
        return EngineChoice(spec.command, spec.version, (note,))
    if spec.image is None:
        return EngineChoice(**vars(engine.installer.locate(spec, backend)))
    layout = engine.installer.image_layout
    if layout is None:
        raise InputError(f"engine.image: {engine.title} does not run in a container. Remove it.")
    image, version = find_image(spec.image, spec.runtime, spec.version, cache_root(), is_here)
    command = spec.command or layout.command
    if layout.entry_point_folder and not spec.command:  # the runtime starts the entry point
        command, image = (), replace(image, entry_point_folder=layout.entry_point_folder)
    unknown = (
        f"{spec.image} does not name a release, so its flags are the newest one's. "
        "For an older release, give engine.version."
    )
    return EngineChoice(command, version, () if version else (unknown,), image=image)


def _refuse_other_sources(spec: EngineSpec) -> None:
    for key in ("version", "command", "image"):
        if getattr(spec, key) is not None:
            raise InputError(
                f"engine.install and engine.{key} both say which engine to run. Give one of them."
            )


def _choose_source(name: str, source: Source, backend: Backend) -> EngineChoice:
    installer = get_engine(name).installer
    if release := source.install.release_of(installer.package):
        return choose_engine(EngineSpec(name=name, version=release), backend)
    return EngineChoice(**vars(installer.locate_source(source, backend)))


def pin_engine(choice: EngineChoice) -> EngineChoice:
    """Settle which build a branch, an index or a file stands for now. It may use the network."""
    environment = choice.environment
    if environment is None or environment.source is None:
        return choice
    from profiler.capture.install_source import pin

    source = environment.source
    if source.digest is None:
        source = pin(source.install, environment.python_version)
    return _choose_source(environment.engine, source, environment.backend)


def ensure_installable(choice: EngineChoice) -> None:
    """Raise now what `ensure_installed` would refuse later. It uses no network."""
    environment = choice.environment
    if environment is None or environment.ready:
        return
    needs = get_engine(environment.engine).installer.prerequisites(environment)
    if unmet := [f"{need.detail}. {need.next_step}" for need in needs if need.next_step]:
        raise MachineError(f"Cannot install {environment.title}: " + "\nAlso, ".join(unmet))


def ensure_installed(choice: EngineChoice, progress: Callable[[str], None]) -> None:
    """Make `choice.command` runnable. It returns at once if there is nothing to install."""
    environment = choice.environment
    if environment is None or environment.ready:
        return
    ensure_installable(choice)
    from profiler.capture.install_context import open_install_context

    try:
        with open_install_context(environment, progress) as context:
            if not environment.ready:  # Whoever held the lock may have done the work.
                _install(context)
    except OSError as error:
        raise MachineError(
            f"Cannot install {environment.title} in {environment.folder}: {error}. "
            "Check the folder's free space and permissions, or set KVSCOPE_CACHE_DIR to another."
        ) from error
    except MachineError as error:
        raise MachineError(f"{error}\nThe full output is in {environment.log}") from error


def _install(context: "UvInstallContext") -> None:
    environment = context.environment
    began = time.monotonic()
    context.announce(
        f"Installing {environment.title} for {environment.backend.upper()}, once, "
        f"in {environment.folder}"
    )
    environment.receipt.unlink(missing_ok=True)
    # A killed install may have left half a package. uv's cache makes starting over cheap.
    if environment.venv.exists():
        shutil.rmtree(environment.venv)
    environment.scratch.mkdir(exist_ok=True)
    get_engine(environment.engine).installer.install(context)
    write_atomically(environment.receipt, f"{environment.title}\n")
    shutil.rmtree(environment.scratch, ignore_errors=True)
    context.announce(f"Installed {environment.title} in {time.monotonic() - began:.0f} s")
