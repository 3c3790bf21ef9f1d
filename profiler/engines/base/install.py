"""How an engine's program is found, installed into kvscope's cache, or run in a container image.

An engine says what to install. The lock, the log, uv and the package index are in
`capture.install_context`, which implements the `InstallContext` that the engine is given.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol

from packaging.version import InvalidVersion, Version
from platformdirs import user_cache_path

from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Backend, Check, Machine
from profiler.core.requirement import Install
from profiler.core.spec import EngineSpec
from profiler.core.units import GIB
from profiler.engines.base.host import HostFit

Command = Sequence[str | Path]

# Raise a backend's number when environments made by the previous recipe must not be reused.
RECIPE_REVISION: dict[Backend, int] = {"cuda": 1, "cpu": 1}
TORCH = "torch==2.13.0"
"""Installed wherever the engine's own requirements do not choose a version."""
QUERY_TIMEOUT_S = 20
"""For asking a program its version."""

_FALLBACK_PYTHON = "3.12"
_DISK_NEEDED_BYTES: dict[Backend, int] = {"cpu": 4 * GIB, "cuda": 12 * GIB}
_PYTHON_NAME = re.compile(r"python[\d.]*t?")
# The working directory is taken off the path, because a checkout there is not what would run.
_PRINT_VERSION = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from importlib.metadata import version; print(version(sys.argv[1]))"
)


def cache_root() -> Path:
    """Return the folder for everything that kvscope can fetch or build again."""
    if chosen := os.environ.get("KVSCOPE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("kvscope")


def choose_python(newest_supported: tuple[int, int]) -> str:
    """Return kvscope's own Python version if the engine has wheels for it."""
    if sys.version_info[:2] <= newest_supported and not _own_python().endswith("t"):
        return _own_python()
    return _FALLBACK_PYTHON


def _own_python() -> str:
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"{sys.version_info[0]}.{sys.version_info[1]}{threading}"


@dataclass(frozen=True)
class Source:
    """A build that engine.install names."""

    install: Install
    digest: str | None = None
    """Of the build itself. None until a branch, an index or a file has been looked at."""

    @property
    def description(self) -> str:
        """A file or a folder can be replaced, so its name alone does not say which build it is."""
        is_file = self.install.location and not self.install.location.startswith("git+")
        return self.install.shown + (f" ({self.digest})" if is_file and self.digest else "")


@dataclass(frozen=True)
class Environment:
    """The virtual environment of one build of an engine in kvscope's cache, installed or not."""

    engine: str
    engine_title: str
    version: str
    backend: Backend
    python_version: str
    program_name: str = "python"
    source: Source | None = None
    """None for a release. If it does not state its version, `version` is the one assumed."""

    @property
    def title(self) -> str:
        if self.source:
            return f"{self.engine_title} from {self.source.install.shown}"
        return f"{self.engine_title} {self.version}"

    @property
    def folder(self) -> Path:
        build = f"{self.backend}-{platform.machine()}-py{self.python_version}"
        which = self.version
        if self.source:
            which = f"{self.source.install.version or 'source'}-{self.source.digest or 'BUILD'}"
        name = f"{self.engine}-{which}-{build}-r{RECIPE_REVISION[self.backend]}"
        return cache_root() / "engines" / name

    @property
    def venv(self) -> Path:
        return self.folder / "venv"

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    @property
    def program(self) -> Path:
        return self.venv / "bin" / self.program_name

    @property
    def site_packages(self) -> Path:
        return self.venv / "lib" / f"python{self.python_version}" / "site-packages"

    @property
    def scratch(self) -> Path:
        """Downloads and object files, kept from one attempt to the next."""
        return self.folder / "scratch"

    @property
    def log(self) -> Path:
        return self.folder / "install.log"

    @property
    def receipt(self) -> Path:
        """Written last, so an install without it is incomplete."""
        return self.folder / "installed"

    @property
    def ready(self) -> bool:
        # `python` is a link, which dangles once the interpreter behind it has been removed.
        # Unlike Path.exists, os.path.exists answers False for a folder that we may not enter.
        return all(map(os.path.exists, (self.receipt, self.python, self.program)))

    @property
    def base_python(self) -> str:
        """What uv makes the environment from: our own interpreter, or a version for it to find."""
        return sys.executable if self.python_version == _own_python() else self.python_version


@dataclass(frozen=True)
class Program:
    """What a run starts."""

    command: tuple[str, ...]
    """Such as `vllm serve`. The model and the flags are appended."""
    version: str | None = None
    """A public release such as `0.35.0`; None if it cannot be known before starting."""
    notes: tuple[str, ...] = ()
    """What the user would not expect, such as a program on PATH that was not used."""
    bin_dir: Path | None = None
    """Goes first on the server's PATH, for an engine that runs tools such as ninja."""
    environment: Environment | None = None
    """Set if kvscope installs the program itself."""
    package: tuple[str, str] | None = None
    """The Python that the user's own program runs on and the engine's package, if known."""

    @property
    def ready(self) -> bool:
        return self.environment is None or self.environment.ready

    @property
    def trailing_notes(self) -> str:
        """The notes as sentences to append to a line of `kvscope doctor`."""
        return "".join(f". {note.rstrip('.')}" for note in self.notes)


@dataclass(frozen=True)
class ImageLayout:
    """What kvscope must know of an engine's container images."""

    command: tuple[str, ...]
    """Starts the server, unless the scenario gives engine.command."""
    entry_point_folder: str | None = None
    """Set if `command` is the image's own entry point: the folder that it has to run in."""
    python: str | None = "python3"
    """Runs kvscope itself in a Kubernetes Pod; None if the image's is too old for that."""
    needs_root: bool = False
    default_name: str | None = None
    """The image of a Pod whose scenario names none. It may contain `{version}`."""
    default_version: str | None = None
    """Replaces `{version}` in a Pod's image if the scenario gives no version."""


class InstallContext(Protocol):
    """Held by one install, which alone may change the environment. Its children end with it."""

    @property
    def environment(self) -> Environment: ...

    @property
    def uses_default_index(self) -> bool:
        """False if the user has replaced PyPI or turned it off."""

    def announce(self, message: str) -> None:
        """Show a step to the user, and log it."""

    def record(self, message: str) -> None:
        """Write to the log only."""

    def start(
        self, command: Command, variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]": ...

    def succeeds(self, command: Command) -> bool: ...

    def failure(self, cause: str, next_step: str, commands: int = 1) -> MachineError:
        """Return an error that quotes the output of the last `commands`, which ran together."""

    def create_environment(self) -> None: ...

    def try_install(self, *arguments: str | Path) -> bool:
        """Run `uv pip install`."""

    def install(self, *arguments: str | Path) -> None:
        """Run `uv pip install`, and raise MachineError if it fails."""

    def install_as_of(self, released: datetime | None, *arguments: str | Path) -> None:
        """Install the versions of that day, since an old engine breaks on new dependencies."""

    def install_source(self, source: Source, package: str, *others: str) -> None:
        """Install a build of the package afresh, with today's versions of its dependencies."""

    def release_date(self, package: str) -> datetime | None:
        """Raises InputError if the index lacks the environment's version of the package."""

    def download_source(self, package: str, target: Path) -> None: ...


class Installer(ABC):
    """Only `locate` is required. An engine that kvscope installs also overrides `install`."""

    image_layout: ImageLayout | None = None
    """None for an engine that cannot run from engine.image."""
    package: str | None = None
    """Its name on a package index, if kvscope installs it from one."""

    @abstractmethod
    def locate(self, spec: EngineSpec, backend: Backend) -> Program:
        """Decide what a run without an image starts. Install nothing, and use no network."""

    def locate_source(self, source: Source, backend: Backend) -> Program:
        """Like `locate`, for engine.install. The version may be unknown until it is installed."""
        raise InputError(
            f"engine.install: kvscope cannot install {source.install.shown} for this engine. "
            "Give engine.version, or install it yourself and give engine.command."
        )

    def prerequisites(self, environment: Environment) -> list[Check]:
        """What an install needs from this machine. An unmet one has the status `missing`."""
        elsewhere = "set KVSCOPE_CACHE_DIR to another folder"
        folder = environment.folder
        nearest = next(filter(os.path.exists, (folder, *folder.parents)))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            detail = f"{nearest} is not a folder that you can write to"
            return [Check("cache folder", "missing", detail, f"Change that, or {elsewhere}.")]
        free, needed = shutil.disk_usage(nearest).free, _DISK_NEEDED_BYTES[environment.backend]
        space = f"{free / GIB:.1f} GiB free in {nearest}; "
        space += f"the install needs about {needed // GIB} GiB"
        return [
            Check("cache folder", "ok", str(folder.parent)),
            Check("disk space", "ok", space)
            if free >= needed
            else Check("disk space", "missing", space, f"Free some, or {elsewhere}."),
        ]

    def fit_to_host(self, program: Program, machine: Machine, env: Mapping[str, str]) -> HostFit:
        """What a start outside an image needs from this machine. `env` is the server's."""
        return HostFit()

    def image_layout_of(self, version: str | None) -> ImageLayout | None:
        """For an engine whose images differ between releases."""
        return self.image_layout

    def install(self, context: InstallContext) -> None:
        """Create and fill the environment that `locate` returned."""
        raise MachineError(f"kvscope cannot install {context.environment.title}.")

    def checks(self, machine: Machine, can_run_images: bool) -> Iterable[Check]:
        """The engine's lines in `kvscope doctor`."""
        return ()


def require_program(command: tuple[str, ...], alternative: str) -> None:
    """Raise InputError unless the scenario's engine.command can be run."""
    if not command:
        raise InputError("engine.command is empty. Name a program, or leave the key out.")
    program = command[0]
    if shutil.which(program):
        return
    if "/" in program and Path(program).is_file():
        raise InputError(f"engine.command: {program} is not executable. Run chmod +x on it.")
    place = "does not exist" if "/" in program else "is not on PATH"
    raise InputError(f"engine.command: '{program}' {place}. Correct it, or {alternative}.")


def is_python(program: str) -> bool:
    return bool(_PYTHON_NAME.fullmatch(Path(program).name))


def installed_version(python: str, package: str) -> Version | None:
    """Read the package's metadata, without importing the package."""
    try:
        answer = subprocess.run(
            [python, "-c", _PRINT_VERSION, package],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=QUERY_TIMEOUT_S,
            check=True,
        )
        return Version(answer.stdout.strip().rpartition("\n")[2])
    except (OSError, subprocess.SubprocessError, InvalidVersion):
        return None


def prefer_cpu_torch(context: InstallContext) -> None:
    """Install the CPU build of PyTorch if one can be found, since it is far smaller."""
    if context.try_install("--no-deps", f"{TORCH}+cpu"):
        return
    # Someone who replaced the default index does not expect downloads from PyTorch's own.
    from_pytorch = ("--no-deps", "--torch-backend", "cpu", TORCH)
    if not (context.uses_default_index and context.try_install(*from_pytorch)):
        context.announce("Found no CPU build of PyTorch; taking the default one, about 3 GB")
