"""Turns a scenario into the runs that a machine will start. Nothing is started here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from profiler.architecture.config import Config, load_config
from profiler.capture.install import choose_engine
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, KvscopeError, MachineError
from profiler.core.machine import Machine
from profiler.core.spec import RunSpec, Search
from profiler.core.units import counted
from profiler.engines.registry import get_engine
from profiler.estimate.prediction import certain_failure
from profiler.hardware.machines import described_machine
from profiler.runner.host_checks import fitted_to_host
from profiler.runner.limit import first_try
from profiler.runner.planned_run import PlannedRun
from profiler.runner.simulated_plan import choose_simulated, simulated_scenario
from profiler.scenario import Scenario


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        index, _, count = text.partition("/")
        try:
            shard = cls(int(index), int(count))
        except ValueError:
            shard = cls(0, 0)
        if not 0 <= shard.index < shard.count:
            raise InputError(f"--shard takes I/N with I from 0 to N-1, such as 0/4; got '{text}'.")
        return shard


@dataclass(frozen=True)
class Plan:
    runs: tuple[PlannedRun, ...]
    notes: tuple[str, ...]
    machine: Machine
    thresholds: Mapping[str, str]
    search: Search | None
    """With one, each run is the first try of a search."""
    is_shard: bool = False
    is_here: bool = True
    """False if the machine is only described, in which case nothing can be measured."""
    is_simulated: bool = False

    def only(self, shard: Shard) -> "Plan":
        return replace(self, runs=self.runs[shard.index :: shard.count], is_shard=shard.count > 1)


def plan_for_gpu(
    scenario: Scenario, gpu: str, calibration: Calibration | None = None, simulate: bool = False
) -> Plan:
    """The plan of a host with this GPU: `8xh100`, or `h100` for as many as a start needs."""
    widest = max(spec.settings.device_count for spec in scenario.runs)
    machine = described_machine(gpu, widest)
    if simulate:
        scenario = simulated_scenario(scenario, machine, gpu)
    return plan_sweep(scenario, machine, calibration, is_here=False, simulate=simulate)


def plan_sweep(
    scenario: Scenario,
    machine: Machine,
    calibration: Calibration | None = None,
    is_here: bool = True,
    simulate: bool = False,
) -> Plan:
    """Raises InputError for any run that is wrong, so that no sweep stops half way for a typo."""
    notes = dict.fromkeys(scenario.notes)
    choose = cache(choose_engine)

    @cache
    def find_config(model: str, revision: str | None) -> Config | None:
        try:
            return load_config(model, revision)
        except KvscopeError as error:
            # The engine may still reach a model that we cannot: a mirror, a GGUF file, a wrapper.
            if isinstance(error, MachineError) or not _must_exist(scenario, model):
                notes[f"No prediction for {model}: {error}"] = None
                return None
            raise

    runs: dict[str, PlannedRun] = {}
    for asked in scenario.runs:
        engine = get_engine(asked.engine.name)
        spec, collapse_note = engine.launcher.without_inert_settings(asked, machine)
        needed = spec.settings.device_count
        choice = (
            choose_simulated(spec.engine)
            if simulate
            else choose(spec.engine, machine.backend, is_here)
        )
        run = PlannedRun(
            spec=spec,
            machine=machine.model_copy(update={"devices": machine.devices[:needed]}),
            choice=choice,
            launch=engine.launcher.launch(spec, choice.version, machine),
            config=find_config(spec.model_source, spec.settings.revision),
            skip_reason=_too_few_devices(spec, machine),
            calibration=calibration,
            is_simulated=simulate,
        )
        if is_here:
            run = fitted_to_host(run, machine)
        if scenario.search:
            run = first_try(run, scenario.search)
        elif scenario.skip_hopeless and not run.skip_reason:
            run = replace(run, skip_reason=certain_failure(run.request(), run.config, calibration))
        first = runs.setdefault(run.id, run)
        if first.spec != run.spec and first.shown_spec == run.shown_spec:
            notes["Points that differ only in a secret, such as a key or a token, are one run."] = (
                None
            )
        launch_notes = () if simulate else run.launch.notes
        notes |= dict.fromkeys(filter(None, (collapse_note, *choice.notes, *launch_notes)))
    notes |= dict.fromkeys(_unused_gpu_notes(machine, runs.values()))
    return Plan(
        tuple(runs.values()),
        tuple(notes),
        machine,
        scenario.thresholds,
        scenario.search,
        is_here=is_here,
        is_simulated=simulate,
    )


def gpus_needed(spec: RunSpec) -> str:
    """Such as `16 GPUs (tensor_parallel_size 8 × pipeline_parallel_size 2)`."""
    factors = " × ".join(f"{name} {size}" for name, size in spec.settings.device_factors.items())
    return counted(spec.settings.device_count, "GPU") + (f" ({factors})" if factors else "")


def _unused_gpu_notes(machine: Machine, runs: Iterable[PlannedRun]) -> Iterator[str]:
    used = {device.name for run in runs for device in run.machine.devices}
    if unused := sorted({device.name for device in machine.devices} - used):
        yield f"Only GPUs like the first are used; --gpus can choose the {' or '.join(unused)}."


def _must_exist(scenario: Scenario, model: str) -> bool:
    spec = next(spec for spec in scenario.runs if spec.model_source == model)
    return spec.model_path is None and spec.engine.command is None


def _too_few_devices(spec: RunSpec, machine: Machine) -> str | None:
    if machine.backend == "cpu" or spec.settings.device_count <= len(machine.devices):
        return None
    return f"It needs {gpus_needed(spec)}, and kvscope may use {len(machine.devices)} here."
