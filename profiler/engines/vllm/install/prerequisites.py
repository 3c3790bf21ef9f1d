"""What installing and running vLLM need from the machine, checked before any download."""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from profiler.core.machine import Backend, Check, Machine
from profiler.engines.base.install import QUERY_TIMEOUT_S, Environment
from profiler.engines.vllm.releases import CPU_RELEASES, first_release_with, traits_of

_CPU_INFO = Path("/proc/cpuinfo")
_OLDEST_GCC = 12
_COMPILER_NAMES = ("g++", "g++-15", "g++-14", "g++-13", "g++-12")
_OWN_VLLM = "install vLLM yourself and put it on PATH or in engine.command"


def install_checks(environment: Environment, storage: list[Check]) -> list[Check]:
    """If the platform or the release is unsupported, nothing else is reported."""
    system = _platform(environment.backend)
    if system.next_step:
        return [system]
    if environment.backend == "cuda":
        return [system, *storage]
    if environment.version not in CPU_RELEASES:
        return [
            Check(
                "release",
                "missing",
                f"without a GPU, kvscope builds vLLM {' and '.join(CPU_RELEASES)} only",
                f"Ask for one of those, run on an NVIDIA host, or {_OWN_VLLM}.",
            )
        ]
    return [system, _compiler(), *storage]


def find_compiler() -> list[str] | None:
    """Return $CXX, or else a g++ on PATH, if it is new enough for vLLM's kernels."""
    chosen = os.environ.get("CXX", "").strip()
    for candidate in [chosen] if chosen else _COMPILER_NAMES:
        try:
            command = shlex.split(candidate)
            answer = subprocess.run(
                [*command, "-dumpversion"],
                capture_output=True,
                text=True,
                timeout=QUERY_TIMEOUT_S,
                check=True,
            )
            if int(answer.stdout.split(".")[0]) >= _OLDEST_GCC:
                return command
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
    return None


def _platform(backend: Backend) -> Check:
    system, machine = platform.system(), platform.machine()
    here = f"{system} on {machine}"
    if backend == "cuda":
        if system == "Linux":
            return Check("platform", "ok", here)
        return Check(
            "platform", "missing", f"vLLM's wheels need Linux; this is {here}", "Use Linux."
        )
    if (system, machine) != ("Linux", "x86_64"):
        detail = f"kvscope's CPU build needs Linux on x86_64; this is {here}"
        return Check("platform", "missing", detail, f"Use such a machine, or {_OWN_VLLM}.")
    if lacking := _lacking_cpu_flags():
        detail = f"kvscope's CPU build needs a processor with {' and '.join(lacking)}"
        return Check("platform", "missing", detail, "Use a newer processor or an NVIDIA host.")
    return Check("platform", "ok", f"{here} with AVX2")


def _lacking_cpu_flags() -> list[str]:
    try:
        words = set(_CPU_INFO.read_text().split())
    except OSError:
        return []  # Some sandboxes hide the file, and nearly every x86 processor has both.
    return [flag.upper() for flag in ("avx2", "f16c") if flag not in words]


def _compiler() -> Check:
    if compiler := find_compiler():
        return Check("compiler", "ok", shlex.join(compiler))
    wanted = f"g++ {_OLDEST_GCC} or later"
    if chosen := os.environ.get("CXX", "").strip():
        return Check(
            "compiler", "missing", f"CXX={chosen} is not {wanted}", "Correct or unset CXX."
        )
    return Check(
        "compiler",
        "missing",
        f"the CPU build needs {wanted}, and there is none on PATH",
        f"Install it (on Debian or Ubuntu: apt install g++-{_OLDEST_GCC}), or set CXX to one.",
    )


def driver_checks(version: str, machine: Machine) -> Iterator[Check]:
    if not (machine.devices and machine.cuda_version):
        return
    if traits_of(version).needs_cuda_13 and Version(machine.cuda_version).major < 13:
        yield Check(
            "driver",
            "warning",
            f"vLLM {version} is built for CUDA 13; the driver has {machine.cuda_version}",
            f"Upgrade the driver, ask for a release before {first_release_with('needs_cuda_13')}, "
            "or set engine.command to a build for this driver.",
        )


def run_time_compiler_check(machine: Machine) -> Check:
    """Triton and torch.compile build Python modules while a server starts."""
    name = "run-time compiling"
    lacking = []
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        lacking.append("a C compiler")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        lacking.append("Python's headers")
    if not lacking:
        return Check(name, "ok", "a C compiler and Python's headers are there")
    who = "Triton's kernels" if machine.devices else "torch.compile, which eager runs do without"
    return Check(
        name,
        "missing" if machine.devices else "warning",
        f"lacking {' and '.join(lacking)} for {who}",
        f"On Debian or Ubuntu: apt install gcc python{sysconfig.get_python_version()}-dev",
    )
