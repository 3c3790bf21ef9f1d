"""What a scenario becomes when its starts are simulated, and which build each one simulates."""

from dataclasses import replace

from profiler.capture.install import EngineChoice, choose_engine
from profiler.core.errors import InputError
from profiler.core.machine import Machine
from profiler.core.requirement import Install
from profiler.core.spec import EngineSpec, RunSpec
from profiler.engines.registry import get_engine, simulator_of
from profiler.scenario import Scenario


def simulated_scenario(scenario: Scenario, machine: Machine, gpu: str) -> Scenario:
    """Runs that differ only in what a simulation leaves out become equal, and so get one id."""
    if not (machine.devices and machine.devices[0].compute_capability):
        raise InputError(
            f"A simulated start needs to know the GPU's generation, and '{gpu}' does not tell it. "
            "Name an NVIDIA GPU, as in --gpu h100."
        )
    notes = dict.fromkeys(scenario.notes)
    if any(spec.workloads for spec in scenario.runs):
        notes["A simulation serves no request, so the workloads are not run."] = None
    if any(spec.repeat for spec in scenario.runs):
        notes["A simulation gives the same figures each time, so it is not repeated."] = None
    engines = {spec.engine: spec.engine for spec in scenario.runs}
    for asked in engines:
        engines[asked], note = _installed_by_kvscope(asked)
        notes |= {note: None} if note else {}

    def simulated(spec: RunSpec) -> RunSpec:
        return spec.model_copy(
            update={"engine": engines[spec.engine], "workloads": (), "repeat": 0}
        )

    runs = tuple(map(simulated, scenario.runs))
    # The tables may be wrong where the engine's own code is not, so they skip no start.
    return replace(scenario, runs=runs, notes=tuple(notes), skip_hopeless=False)


def _installed_by_kvscope(spec: EngineSpec) -> tuple[EngineSpec, str | None]:
    simulator_of(spec.name)
    engine = get_engine(spec.name)
    if spec.install:
        choose_engine(spec, "cuda", is_here=False)  # it refuses a second source
        release = Install.parse(spec.install).release_of(engine.installer.package)
        return EngineSpec(name=spec.name, version=release) if release else spec, None
    if not (spec.image or spec.command):
        return spec, None
    key = "image" if spec.image else "command"
    version = spec.version or choose_engine(spec, "cuda", is_here=False).version
    if version is None:
        raise InputError(
            f"A simulation runs a build that kvscope installs, and engine.{key} does not name a "
            "release. Give engine.version, or replace it with engine.install."
        )
    note = f"The simulation uses the official {engine.title} {version}, and not engine.{key}."
    return EngineSpec(name=spec.name, version=version), note


def choose_simulated(spec: EngineSpec) -> EngineChoice:
    """`spec` is from `simulated_scenario`."""
    if spec.install:
        return choose_engine(spec, "cuda", is_here=False)
    return EngineChoice(**vars(simulator_of(spec.name).locate(spec.version)))
