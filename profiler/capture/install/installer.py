"""Installs a managed engine: whole, or not at all."""

import os
import shutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from profiler.capture.install.choice import EngineChoice
from profiler.capture.install.prerequisites import prerequisites
from profiler.core.errors import MachineError
from profiler.core.files import write_atomically

if TYPE_CHECKING:
    from profiler.capture.install.workshop import Workshop

_MOST_BYTECODE_WORKERS = 16


def ensure_installable(choice: EngineChoice) -> None:
    """Raise now what `ensure_installed` would refuse later. It uses no network."""
    environment = choice.environment
    if environment is None or environment.ready:
        return
    unmet = [f"{p.detail}. {p.next_step}" for p in prerequisites(environment) if p.next_step]
    if unmet:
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
    from profiler.capture.install.recipes import install_transformers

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
    (_install_vllm if environment.engine == "vllm" else install_transformers)(workshop)
    write_atomically(environment.receipt, f"{environment.engine} {environment.version}\n")
    shutil.rmtree(environment.scratch, ignore_errors=True)
    workshop.announce(f"Installed {environment.title} in {time.monotonic() - began:.0f} s")


def _install_vllm(workshop: "Workshop") -> None:
    from profiler.capture.install.recipes import install_cpu_build, install_official_wheel

    environment = workshop.environment
    if environment.backend == "cuda":
        install_official_wheel(workshop)
    else:
        install_cpu_build(workshop)
    if not environment.vllm.exists():
        raise MachineError(
            f"vLLM {environment.version} has no `vllm` command. Ask for a newer release."
        )
    _compile_bytecode(workshop)


def _compile_bytecode(workshop: "Workshop") -> None:
    """Where Python may not write .pyc files itself, every start would compile them again."""
    workshop.announce("Compiling Python bytecode")
    environment = workshop.environment
    workers = min(len(os.sched_getaffinity(0)), _MOST_BYTECODE_WORKERS)
    options = ["-qq", f"-j{workers}", "-x", "/site-packages/.*/tests/"]
    # The status says nothing: some packages ship templates and files for other Python versions.
    workshop.succeeds([environment.python, "-m", "compileall", *options, environment.site_packages])
