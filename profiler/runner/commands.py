"""Where a workload's command runs: on this host, even if the server is in a container."""

import os
import shutil

from profiler.capture.devices import visibility_env
from profiler.capture.server import LOOPBACK
from profiler.core.errors import InputError
from profiler.runner.planned_run import PlannedRun

_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def command_environment(run: PlannedRun) -> dict[str, str]:
    """It finds the engine's programs first, sees no other run's GPU, and uses no proxy for it."""
    env = os.environ | _NO_TELEMETRY | run.spec.env
    env["PATH"] = (os.environ if run.choice.image else run.environment()).get("PATH", os.defpath)
    if run.machine.devices:
        env |= visibility_env(run.machine.devices)
    direct = filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), LOOPBACK])
    return env | dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(direct))


def check_programs(run: PlannedRun) -> None:
    """Raises InputError for a missing program. The engine may bring one, so install it first."""
    for workload in run.spec.commands:
        program = workload.command[0]
        if not shutil.which(program, path=command_environment(run)["PATH"]):
            raise InputError(
                f"A workload's command needs `{program}`, which is not an executable here. "
                "Install it, or give its full path."
            )
