"""What an install needs from the machine, checked before anything is downloaded."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from profiler.capture.install.environment import Environment
from profiler.core.machine import Backend
from profiler.core.units import GIB

# The releases whose source the patches in cpu_source.py are known to fit.
CPU_RELEASES = ("0.34.0", "0.35.0")

_DISK_NEEDED_BYTES: dict[Backend, int] = {"cpu": 4 * GIB, "cuda": 12 * GIB}
_CPU_INFO = Path("/proc/cpuinfo")
_OLDEST_GCC = 12
_COMPILER_NAMES = ("g++", "g++-15", "g++-14", "g++-13", "g++-12")
_OWN_VLLM = "install vLLM yourself and put it on PATH or in engine.command"


@dataclass(frozen=True)
class Prerequisite:
    name: str
    detail: str
    next_step: str | None = None
    """None when the prerequisite is met."""


def prerequisites(environment: Environment) -> list[Prerequisite]:
    """Stop at an unfit platform or release, where the rest would be beside the point."""
    if environment.engine != "vllm":  # nothing is compiled, and PyTorch has wheels for most hosts
        return _storage(environment)
    system = _platform(environment.backend)
    if system.next_step:
        return [system]
    if environment.backend == "cuda":
        return [system, *_storage(environment)]
    if environment.version not in CPU_RELEASES:
        return [
            Prerequisite(
                "release",
                f"without a GPU, kvscope builds vLLM {' and '.join(CPU_RELEASES)} only",
                f"Ask for one of those, run on an NVIDIA host, or {_OWN_VLLM}.",
            )
        ]
    return [system, _compiler(), *_storage(environment)]


def find_compiler() -> list[str] | None:
    """Return $CXX, or else a g++ on PATH, if it is new enough for vLLM's kernels."""
    chosen = os.environ.get("CXX", "").strip()
    for candidate in [chosen] if chosen else _COMPILER_NAMES:
        try:
            command = shlex.split(candidate)
            answer = subprocess.run(
                [*command, "-dumpversion"], capture_output=True, text=True, timeout=20, check=True
            )
            if int(answer.stdout.split(".")[0]) >= _OLDEST_GCC:
                return command
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
    return None


def _platform(backend: Backend) -> Prerequisite:
    system, machine = platform.system(), platform.machine()
    here = f"{system} on {machine}"
    if backend == "cuda":
        if system == "Linux":
            return Prerequisite("platform", here)
        return Prerequisite("platform", f"vLLM's wheels need Linux; this is {here}", "Use Linux.")
    if (system, machine) != ("Linux", "x86_64"):
        detail = f"kvscope's CPU build needs Linux on x86_64; this is {here}"
        return Prerequisite("platform", detail, f"Use such a machine, or {_OWN_VLLM}.")
    if lacking := _lacking_cpu_flags():
        detail = f"kvscope's CPU build needs a processor with {' and '.join(lacking)}"
        return Prerequisite("platform", detail, "Use a newer processor or an NVIDIA host.")
    return Prerequisite("platform", f"{here} with AVX2")


def _lacking_cpu_flags() -> list[str]:
    try:
        words = set(_CPU_INFO.read_text().split())
    except OSError:
        return []  # Some sandboxes hide the file, and nearly every x86 processor has both.
    return [flag.upper() for flag in ("avx2", "f16c") if flag not in words]


def _compiler() -> Prerequisite:
    if compiler := find_compiler():
        return Prerequisite("compiler", shlex.join(compiler))
    wanted = f"g++ {_OLDEST_GCC} or later"
    if chosen := os.environ.get("CXX", "").strip():
        return Prerequisite("compiler", f"CXX={chosen} is not {wanted}", "Correct or unset CXX.")
    return Prerequisite(
        "compiler",
        f"the CPU build needs {wanted}, and there is none on PATH",
        f"Install it (on Debian or Ubuntu: apt install g++-{_OLDEST_GCC}), or set CXX to one.",
    )


def _storage(environment: Environment) -> list[Prerequisite]:
    elsewhere = "set KVSCOPE_CACHE_DIR to another folder"
    folder = environment.folder
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        detail = f"{nearest} is not a folder that you can write to"
        return [Prerequisite("cache folder", detail, f"Change that, or {elsewhere}.")]
    free, needed = shutil.disk_usage(nearest).free, _DISK_NEEDED_BYTES[environment.backend]
    space = f"{free / GIB:.1f} GiB free in {nearest}; the install needs about {needed // GIB} GiB"
    return [
        Prerequisite("cache folder", str(folder.parent)),
        Prerequisite(
            "disk space", space, None if free >= needed else f"Free some, or {elsewhere}."
        ),
    ]
