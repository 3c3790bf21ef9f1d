"""Installs a managed engine: whole, or not at all."""

import shutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from profiler.capture.install.choice import EngineChoice
from profiler.core.errors import MachineError
from profiler.core.files import write_atomically
from profiler.engines.registry import get_engine

if TYPE_CHECKING:
    from profiler.capture.install.workshop import Workshop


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
    from profiler.capture.install.workshop import open_workshop

    try:
        with open_workshop(environment, progress) as workshop:
            if not environment.ready:  # Whoever held the lock may have done the work.
                _install(workshop)
    except OSError as error:
        raise MachineError(
            f"Cannot install {environment.title} in {environment.folder}: {error}. "
            "Check the folder's free space and permissions, or set KVSCOPE_CACHE_DIR to another."
        ) from error
    except MachineError as error:
        raise MachineError(f"{error}\nThe full output is in {environment.log}") from error


def _install(workshop: "Workshop") -> None:
    environment = workshop.environment
    began = time.monotonic()
    workshop.announce(
        f"Installing {environment.title} for {environment.backend.upper()}, once, "
        f"in {environment.folder}"
    )
    environment.receipt.unlink(missing_ok=True)
    # A killed install may have left half a package. uv's cache makes starting over cheap.
    if environment.venv.exists():
        shutil.rmtree(environment.venv)
    environment.scratch.mkdir(exist_ok=True)
    get_engine(environment.engine).installer.install(workshop)
    write_atomically(environment.receipt, f"{environment.engine} {environment.version}\n")
    shutil.rmtree(environment.scratch, ignore_errors=True)
    workshop.announce(f"Installed {environment.title} in {time.monotonic() - began:.0f} s")
