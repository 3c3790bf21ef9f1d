"""What this machine can measure and what is missing. No check uses the network."""

import os
import platform
import shlex
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from profiler.capture.container.checks import tgi_and_container_checks
from profiler.capture.devices import find_machine, memory_in_use, nvml_problem
from profiler.capture.install import EngineChoice, choose_engine
from profiler.capture.install.prerequisites import prerequisites
from profiler.capture.sampler.gauge import MOST_IDLE_BYTES
from profiler.core.check import Check
from profiler.core.errors import KvscopeError
from profiler.core.machine import Device, Machine
from profiler.core.spec import EngineSpec
from profiler.core.units import format_bytes

_OWN_MEMORY_FILE = Path("/proc/self/statm")
_FIRST_RELEASE_ON_CUDA_13 = Version("0.20.0")


def run_checks() -> list[Check]:
    try:
        machine = find_machine()
    except KvscopeError as error:
        machine = Machine()
        gpus = [Check("GPU", "missing", str(error), "Until that is put right, no run starts.")]
    else:
        gpus = list(_gpus(machine))
    engine = choose_engine(EngineSpec(), machine.backend)
    return [
        _system(),
        *gpus,
        _cuda_graphs(machine),
        _host_sampling(machine),
        _engine(engine, machine),
        *_install_needs(engine),
        *_driver_fit(engine, machine),
        *_run_time_compiling(engine, machine),
        _transformers(machine),
        *tgi_and_container_checks(),
        _hub_token(),
    ]


def _system() -> Check:
    detail = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    if platform.system() == "Linux":
        return Check("system", "ok", detail)
    return Check("system", "missing", detail, "Measure on Linux. Reports work here too.")


def _gpus(machine: Machine) -> Iterator[Check]:
    if not machine.devices:
        next_step = nvml_problem() or "CUDA_VISIBLE_DEVICES hides every GPU. Unset it to use them."
        yield Check("GPU", "warning", "none, so runs measure the engine on the CPU", next_step)
        return
    driver, cuda = machine.driver_version or "unknown", machine.cuda_version or "unknown"
    yield Check("NVML", "ok", f"driver {driver}, CUDA {cuda}")
    in_use = memory_in_use(machine.devices)
    for device in machine.devices:
        yield _gpu(device, in_use[device.uuid])


def _gpu(device: Device, used_bytes: int | None) -> Check:
    name = f"GPU {device.visible_as}"
    if used_bytes is None or device.total_bytes is None:
        detail = f"{device.name}; NVML does not give its memory"
        return Check(name, "warning", detail, "Runs will have only the engine's own figures.")
    detail = f"{device.name}, {format_bytes(device.total_bytes)}"
    idle = MOST_IDLE_BYTES[1 if device.reserved_bytes is None else 2]
    if used_bytes <= idle:
        return Check(name, "ok", f"{detail}, idle")
    return Check(
        name,
        "warning",
        f"{detail}, busy: {format_bytes(used_bytes)} in use",
        "Wait until it is free, or pick another with --gpus. `nvidia-smi` lists who uses it.",
    )


def _cuda_graphs(machine: Machine) -> Check:
    if machine.devices:
        return Check("CUDA graphs", "ok", "their memory can be measured")
    detail = "a CPU has none, so a sweep's graph axis is collapsed"
    return Check("CUDA graphs", "warning", detail, "Run the same scenario on an NVIDIA GPU.")


def _host_sampling(machine: Machine) -> Check:
    if not os.access(_OWN_MEMORY_FILE, os.R_OK):
        detail = f"cannot read {_OWN_MEMORY_FILE}, so a run on the CPU has no memory samples"
        return Check("host sampling", "warning", detail, "Run on Linux with /proc mounted.")
    detail = "resident memory of the server's processes"
    if machine.host_memory_bytes:
        detail += f", out of {format_bytes(machine.host_memory_bytes)}"
    return Check("host sampling", "ok", detail)


def _engine(engine: EngineChoice, machine: Machine) -> Check:
    passed_over = "".join(f". {note.rstrip('.')}" for note in engine.notes)
    if engine.environment is None or engine.ready:
        version = engine.version or "unknown version"
        return Check("vLLM", "ok", f"{version} at {shlex.quote(engine.command[0])}{passed_over}")
    if any(need.next_step for need in prerequisites(engine.environment)):
        detail = f"{engine.version} cannot be installed{passed_over}"
        return Check("vLLM", "missing", detail, "See to what is missing below.")
    route = "from the official wheel" if machine.devices else "as a CPU build, in a few minutes"
    return Check("vLLM", "ok", f"the first run installs {engine.version} {route}{passed_over}")


def _install_needs(engine: EngineChoice) -> Iterator[Check]:
    if engine.environment is not None and not engine.ready:
        for need in prerequisites(engine.environment):
            yield Check(
                need.name, "missing" if need.next_step else "ok", need.detail, need.next_step
            )


def _driver_fit(engine: EngineChoice, machine: Machine) -> Iterator[Check]:
    if not (engine.environment and machine.devices and machine.cuda_version):
        return
    is_on_cuda_13 = Version(engine.environment.version) >= _FIRST_RELEASE_ON_CUDA_13
    if is_on_cuda_13 and Version(machine.cuda_version).major < 13:
        yield Check(
            "driver",
            "warning",
            f"vLLM {engine.version} is built for CUDA 13; the driver has {machine.cuda_version}",
            f"Upgrade the driver, ask for a release before {_FIRST_RELEASE_ON_CUDA_13}, "
            "or set engine.command to a build for this driver.",
        )


def _run_time_compiling(engine: EngineChoice, machine: Machine) -> Iterator[Check]:
    """Triton and torch.compile build Python modules while a server starts."""
    if engine.environment is None:  # Someone else's vLLM may run on any Python, or in a container.
        return
    name = "run-time compiling"
    lacking = []
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        lacking.append("a C compiler")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        lacking.append("Python's headers")
    if not lacking:
        yield Check(name, "ok", "a C compiler and Python's headers are there")
        return
    who = "Triton's kernels" if machine.devices else "torch.compile, which eager runs do without"
    yield Check(
        name,
        "missing" if machine.devices else "warning",
        f"lacking {' and '.join(lacking)} for {who}",
        f"On Debian or Ubuntu: apt install gcc python{sysconfig.get_python_version()}-dev",
    )


def _transformers(machine: Machine) -> Check:
    """Never `missing`: the default run does without it."""
    name, choice = "Transformers", choose_engine(EngineSpec(name="transformers"), machine.backend)
    passed_over = "".join(f". {note.rstrip('.')}" for note in choice.notes)
    if choice.environment and machine.devices and Version(machine.cuda_version or "13").major < 13:
        detail = f"kvscope's PyTorch is built for CUDA 13; the driver has {machine.cuda_version}"
        next_step = "Upgrade the driver, or set engine.command to a Python with a PyTorch for it."
        return Check(name, "warning", detail, next_step)
    if choice.environment is None or choice.ready:
        place = shlex.quote(choice.command[0])
        return Check(name, "ok", f"{choice.version} at {place}{passed_over}")
    for need in prerequisites(choice.environment):
        if need.next_step:
            detail = f"{choice.version} cannot be installed: {need.detail}"
            return Check(name, "warning", detail, need.next_step)
    return Check(name, "ok", f"its first run installs {choice.version}{passed_over}")


def _hub_token() -> Check:
    if place := _hub_token_place():
        return Check("Hub token", "ok", f"found in {place}")
    detail = "none, so gated and private models cannot be downloaded"
    return Check(
        "Hub token", "warning", detail, "If you need one, run `hf auth login` or set HF_TOKEN."
    )


def _hub_token_place() -> str | None:
    """Not huggingface_hub's get_token, which reads the value and may use the network."""
    for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if os.environ.get(variable, "").strip():
            return variable
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    file = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    try:
        return str(file) if file.stat().st_size else None
    except OSError:
        return None
