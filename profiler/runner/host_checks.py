"""Checks each run against this machine before anything is installed or started."""

from collections.abc import Iterable
from dataclasses import replace

from profiler.capture.install import ensure_installable
from profiler.core.errors import MachineError
from profiler.core.machine import Machine
from profiler.runner.planned_run import PlannedRun


def fitted_to_host(run: PlannedRun, machine: Machine) -> PlannedRun:
    """An image brings its own compilers and libraries, and a CPU run needs none by default."""
    if run.choice.image or not run.machine.devices:
        return run
    # The sweep may give the run any GPU of the same kind.
    kind = run.machine.devices[0].name
    on_any = run.on([each for each in machine.devices if each.name == kind], needs_own_cache=False)
    fit = run.engine.installer.fit_to_host(run.choice, on_any.machine, on_any.environment())
    return replace(run, host_fit=fit, launch=fit.applied_to(run.launch))


def obstacles(runs: Iterable[PlannedRun]) -> list[str]:
    """Why some of these runs are certain to fail here. It uses no network."""
    runs = [run for run in runs if not run.skip_reason]
    found = []
    for choice in dict.fromkeys(run.choice for run in runs):
        try:
            ensure_installable(choice)
        except MachineError as error:
            found.append(str(error))
    found += (
        f"{run.engine.title} cannot start here. {check.advice}"
        for run in runs
        for check in run.host_fit.checks
        if check.status == "missing"
    )
    return list(dict.fromkeys(found))


def ensure_startable(runs: Iterable[PlannedRun]) -> None:
    if found := obstacles(runs):
        raise MachineError("\n".join(found))
