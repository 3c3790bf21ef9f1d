"""What installing and running vLLM need from the machine, checked before any download."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from profiler.core.machine import Backend, Check, Machine
from profiler.engines.base.host import HostFit, cuda_13_checks
from profiler.engines.base.install import QUERY_TIMEOUT_S, Environment, Program
from profiler.engines.vllm.releases import CPU_RELEASES, first_release_with, traits_of

_CPU_INFO = Path("/proc/cpuinfo")
_OLDEST_GCC = 12
_COMPILER_NAMES = ("g++", "g++-15", "g++-14", "g++-13", "g++-12")
_FLASHINFER_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
_OWN_VLLM = "install vLLM yourself and put it on PATH or in engine.command"


def install_checks(environment: Environment, storage: list[Check]) -> list[Check]:
    """If the platform or the release is unsupported, nothing else is reported."""
    system = _platform(environment.backend)
    if system.next_step:
        return [system]
    if environment.backend == "cuda":
        return [system, *_glibc_checks(environment), *storage]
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


def _glibc_checks(environment: Environment) -> Iterator[Check]:
    (library, found), needed = platform.libc_ver(), traits_of(environment.version).oldest_glibc
    if (library, platform.machine()) == ("glibc", "x86_64") and Version(found) < Version(needed):
        yield Check(
            "glibc",
            "missing",
            f"its wheel needs glibc {needed}, and this host has {found}",
            "Use engine.image, a newer host, or another release.",
        )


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


def fit_to_host(program: Program, machine: Machine, env: Mapping[str, str]) -> HostFit:
    environment = program.environment
    checks = list(_gpu_name_checks(program, machine))
    if environment is None:  # the user's own may be any build, on any Python or in a container
        return HostFit(tuple(checks))
    checks += _driver_checks(environment, machine, env)
    checks.append(_run_time_compiler_check(environment, env))
    if _FLASHINFER_SAMPLER in env or not _needs_absent_nvcc(environment, env):
        return HostFit(tuple(checks))
    toolkit = Check(
        "CUDA toolkit",
        "warning",
        f"there is no nvcc to compile FlashInfer's sampler, so runs set {_FLASHINFER_SAMPLER}=0",
        "To measure with that sampler, install the toolkit and set CUDA_HOME, or use engine.image.",
    )
    return HostFit((*checks, toolkit), {_FLASHINFER_SAMPLER: "0"})


def _gpu_name_checks(program: Program, machine: Machine) -> Iterator[Check]:
    by_uuid = [device.visible_as for device in machine.devices if not device.visible_as.isdigit()]
    if by_uuid and not traits_of(program.version).takes_gpu_uuids:
        yield Check(
            "device names",
            "missing" if program.environment else "warning",  # the user's own may be patched
            f"vLLM {program.version} takes GPUs only by number, and {by_uuid[0]} has no reliable "
            "one on a host with a MIG or a lost GPU",
            f"Ask for {first_release_with('takes_gpu_uuids')} or later, leave that device out with "
            "--gpus, or run in a container that has only that device.",
        )


def _driver_checks(
    environment: Environment, machine: Machine, env: Mapping[str, str]
) -> Iterator[Check]:
    if not traits_of(environment.version).needs_cuda_13:
        return
    is_usual = not (environment.source or Version(environment.version).local)
    checks = cuda_13_checks(
        environment.title if is_usual else "vLLM's usual wheel",
        machine,
        env,
        f"ask for a release before {first_release_with('needs_cuda_13')}. A build for this "
        "driver can go in engine.install or engine.command",
        env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true"),
    )
    for check in checks:  # engine.install may name a build for another CUDA
        yield check if is_usual else replace(check, status="warning")


def _run_time_compiler_check(environment: Environment, env: Mapping[str, str]) -> Check:
    """Triton and torch.compile build Python modules while a server starts."""
    name = "run-time compiling"
    lacking = []
    compilers = [env["CC"]] if env.get("CC") else ["gcc", "clang"]
    if not any(shutil.which(compiler, path=env.get("PATH")) for compiler in compilers):
        lacking.append(f"the C compiler CC={env['CC']}" if env.get("CC") else "a C compiler")
    # Any other Python is uv's choice, and those that it downloads have their headers.
    if environment.base_python == sys.executable and not _has_python_headers(env):
        lacking.append("Python's headers")
    if not lacking:
        return Check(name, "ok", "a C compiler and Python's headers are there")
    is_certain = environment.backend == "cuda" and traits_of(environment.version).always_runs_triton
    who = "Triton's kernels" if is_certain else "torch.compile, which eager runs do without"
    packages = f"On Debian or Ubuntu: apt install gcc python{environment.python_version}-dev"
    return Check(
        name,
        "missing" if is_certain else "warning",
        f"lacking {' and '.join(lacking)} for {who}",
        f"Check CC, or unset it. {packages}" if env.get("CC") else packages,
    )


def _has_python_headers(env: Mapping[str, str]) -> bool:
    """A cluster's module may give them through the compiler's own variables."""
    given = os.pathsep.join(env.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = [sysconfig.get_path("include"), *filter(None, given.split(os.pathsep))]
    return any(os.access(Path(folder, "Python.h"), os.R_OK) for folder in folders)


def _needs_absent_nvcc(environment: Environment, env: Mapping[str, str]) -> bool:
    """Up to 0.33 vLLM then dies in warm-up, and later releases change their sampler."""
    if environment.backend != "cuda" or traits_of(environment.version).sampler != "flashinfer":
        return False
    if os.access(environment.site_packages / "flashinfer_jit_cache", os.F_OK):  # compiled already
        return False
    # In FlashInfer's order. It looks no further than a variable that is set.
    if home := env.get("CUDA_HOME") or env.get("CUDA_PATH"):
        return not shutil.which(Path(home, "bin", "nvcc"))
    return not (shutil.which("nvcc", path=env.get("PATH")) or shutil.which(_USUAL_NVCC))
