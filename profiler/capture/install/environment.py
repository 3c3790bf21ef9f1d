"""Where a managed engine lives, and which Python it runs on."""

import os
import platform
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version
from platformdirs import user_cache_path

from profiler.core.machine import Backend
from profiler.core.value_types import ENGINE_TITLES

# Raise a backend's number when environments made by the previous recipe must not be reused.
RECIPE_REVISION: dict[Backend, int] = {"cuda": 1, "cpu": 1}

# From this vLLM release on: the newest Python that it and its dependencies have wheels for.
_NEWEST_PYTHON = (("0.20.0", (3, 14)), ("0.10.2", (3, 13)), ("0", (3, 12)))
_PYTHON_FOR_EVERY_RELEASE = "3.12"


def cache_root() -> Path:
    """Return the folder for everything that kvscope can fetch or build again."""
    if chosen := os.environ.get("KVSCOPE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("kvscope")


@dataclass(frozen=True)
class Environment:
    """One release of an engine for one backend, installed or not."""

    version: str
    backend: Backend
    python_version: str
    folder: Path
    engine: str = "vllm"

    @classmethod
    def for_release(cls, version: str, backend: Backend, engine: str = "vllm") -> "Environment":
        python = _python_for(version if engine == "vllm" else _NEWEST_PYTHON[0][0])
        key = f"{engine}-{version}-{backend}-{platform.machine()}-py{python}"
        folder = cache_root() / "engines" / f"{key}-r{RECIPE_REVISION[backend]}"
        return cls(version, backend, python, folder, engine)

    @property
    def title(self) -> str:
        return f"{ENGINE_TITLES[self.engine]} {self.version}"

    @property
    def venv(self) -> Path:
        return self.folder / "venv"

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    @property
    def vllm(self) -> Path:
        return self.venv / "bin" / "vllm"

    @property
    def site_packages(self) -> Path:
        return self.venv / "lib" / f"python{self.python_version}" / "site-packages"

    @property
    def scratch(self) -> Path:
        """Downloads and object files, kept from one try to the next."""
        return self.folder / "scratch"

    @property
    def log(self) -> Path:
        return self.folder / "install.log"

    @property
    def lock(self) -> Path:
        return self.folder / "lock"

    @property
    def receipt(self) -> Path:
        """Written last: without it, whatever is in the folder is not an installation."""
        return self.folder / "installed"

    @property
    def ready(self) -> bool:
        # `python` is a link, which dangles once the interpreter behind it has been removed.
        # Unlike Path.exists, os.path.exists answers False for a folder that we may not enter.
        program = self.vllm if self.engine == "vllm" else self.python
        return all(map(os.path.exists, (self.receipt, self.python, program)))

    @property
    def base_python(self) -> str:
        """What uv makes the environment from: our own interpreter, or a version for it to find."""
        return sys.executable if self.python_version == _own_python() else self.python_version


def _own_python() -> str:
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"{sys.version_info[0]}.{sys.version_info[1]}{threading}"


def _python_for(version: str) -> str:
    release = Version(Version(version).base_version)
    newest = next(python for first, python in _NEWEST_PYTHON if release >= Version(first))
    if sys.version_info[:2] <= newest and not _own_python().endswith("t"):
        return _own_python()
    return _PYTHON_FOR_EVERY_RELEASE
