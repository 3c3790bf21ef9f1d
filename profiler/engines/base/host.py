"""What a start needs from the host, for an engine whose build kvscope chose and so knows."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from profiler.core.machine import Check, Machine
from profiler.engines.base.launch import Launch

_FIRST_CUDA_13_DRIVER = 580
_DRIVER_LIBRARY = re.compile(r"libcuda\.so\.(\d+)\.[\d.]+")


@dataclass(frozen=True)
class HostFit:
    checks: tuple[Check, ...] = ()
    """With the status `missing`, the start is certain to fail."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What lets the engine start here all the same. A check with a warning says why."""

    def applied_to(self, launch: Launch) -> Launch:
        notes = (check.advice for check in self.checks if check.status == "warning")
        return replace(launch, env={**launch.env, **self.variables}, notes=(*launch.notes, *notes))


def cuda_13_checks(
    build: str,
    machine: Machine,
    env: Mapping[str, str],
    alternative: str,
    finds_compatibility_itself: bool = False,
) -> Iterator[Check]:
    """Nothing, unless the driver is too old for a build for CUDA 13."""
    if not (machine.devices and machine.cuda_version) or Version(machine.cuda_version).major >= 13:
        return
    detail = f"{build} is built for CUDA 13; the driver has {machine.cuda_version}"
    if finds_compatibility_itself or _has_newer_driver_library(env):
        next_step = "If it does not start, check that NVIDIA supports that on this GPU and driver."
        yield Check(
            "driver", "warning", f"{detail}, so it relies on forward compatibility", next_step
        )
        return
    yield Check(
        "driver",
        "missing",
        detail,
        f"Upgrade the driver to {_FIRST_CUDA_13_DRIVER} or later, put NVIDIA's forward "
        f"compatibility libraries on LD_LIBRARY_PATH, or {alternative}.",
    )


def _has_newer_driver_library(env: Mapping[str, str]) -> bool:
    """NVML reports the library that kvscope loads, and the server's environment may differ."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    libraries = (Path(os.path.realpath(Path(folder, "libcuda.so.1"))) for folder in folders)
    versions = (_DRIVER_LIBRARY.fullmatch(library.name) for library in libraries)
    return any(int(found[1]) >= _FIRST_CUDA_13_DRIVER for found in versions if found)
