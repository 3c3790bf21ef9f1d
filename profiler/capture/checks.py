"""What this machine can measure and what is missing. No check uses the network."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from profiler.capture.devices import find_machine, memory_in_use, nvml_problem
from profiler.capture.sampler.gpu import MOST_IDLE_BYTES
from profiler.core.errors import KvscopeError
from profiler.core.machine import Check, Device, Machine
from profiler.core.units import format_bytes
from profiler.engines.registry import all_engines

_OWN_MEMORY_FILE = Path("/proc/self/statm")

_QUERIES = {
    "docker": ("version", "--format", "{{.Server.Version}}"),
    "apptainer": ("version",),
}
_QUERY_TIMEOUT_S = 10


def run_checks() -> list[Check]:
    try:
        machine = find_machine()
    except KvscopeError as error:
        machine = Machine()
        gpus = [Check("GPU", "missing", str(error), "No run can start until that is fixed.")]
    else:
        gpus = list(_gpus(machine))
    runtimes = runtime_checks()
    can_run_images = any(runtime.status == "ok" for runtime in runtimes)
    return [
        _system(),
        *gpus,
        _cuda_graphs(machine),
        _host_sampling(machine),
        *(
            line
            for each in all_engines()
            for line in each.installer.checks(machine, can_run_images)
        ),
        *runtimes,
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
    detail = "a CPU has none, so runs that differ only in graph settings are one run"
    return Check("CUDA graphs", "warning", detail, "Run the same scenario on an NVIDIA GPU.")


def _host_sampling(machine: Machine) -> Check:
    if not os.access(_OWN_MEMORY_FILE, os.R_OK):
        detail = f"cannot read {_OWN_MEMORY_FILE}, so a run on the CPU has no memory samples"
        return Check("host sampling", "warning", detail, "Run on Linux with /proc mounted.")
    detail = "resident memory of the server's processes"
    if machine.host_memory_bytes:
        detail += f", out of {format_bytes(machine.host_memory_bytes)}"
    return Check("host sampling", "ok", detail)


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


def runtime_checks() -> list[Check]:
    return [_runtime(name) for name in _QUERIES if shutil.which(name)]


def _runtime(name: str) -> Check:
    try:
        done = subprocess.run(
            (name, *_QUERIES[name]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_QUERY_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        error_text = str(error)
    else:
        if done.returncode == 0:
            return Check(name.title(), "ok", f"{done.stdout.strip()}, for engine.image")
        error_text = done.stderr.strip().partition("\n")[0]
    next_step = f"Before using engine.image, get `{name} version` to work for your user."
    return Check(name.title(), "warning", f"it does not answer: {error_text}", next_step)
