"""Builds the record of a simulated start, from its answer or from its log."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Unpack

from profiler.architecture import Config
from profiler.core.calibration import Calibration
from profiler.core.figures import Figures, Phase
from profiler.core.readings import Deployment, Engines, Failure, Readings
from profiler.core.record import Record, SimulationDetails
from profiler.core.redaction import Redactor
from profiler.core.request import Request
from profiler.core.settings import GRAPH_SETTINGS
from profiler.core.spec import RunSpec
from profiler.engines.base.simulation import Simulation
from profiler.records.build import CaptureFields, build_record
from profiler.records.infer import Overrides, infer_deployment

_SET_BY_A_SIMULATOR = ("enforce_eager", "load_format", "skip_tokenizer_init", *GRAPH_SETTINGS)
_ABOUT_A_LOG = (
    "The log of a simulated start lacks its warnings and some of its settings, so there is no "
    "prediction. The record that `kvscope run --simulate` wrote has them."
)


def record_of_simulation(
    spec: RunSpec,
    request: Request,
    config: Config | None,
    found: Simulation | Failure,
    calibration: Calibration | None,
    inputs: str,
    redactor: Redactor,
    **capture: Unpack[CaptureFields],
) -> Record:
    """`found` is a Failure if the simulation gave no answer. `inputs` goes into its details."""
    failure = found if isinstance(found, Failure) else found.failure
    readings, details, total = Readings(), SimulationDetails(inputs=inputs), None
    if isinstance(found, Simulation):
        answer = found.prediction
        readings, total = _readings(found, request, redactor), answer.gpu_total_bytes
        details = SimulationDetails(
            inputs=inputs,
            sources=answer.sources,
            interval=answer.interval,
            is_calibrated=answer.is_calibrated,
            kv_layout=answer.kv_layout,
            attention_backends=answer.attention_backends,
        )
    deployment = Deployment(
        engine=request.engine,
        version=readings.versions.get(request.engine, request.engine_version),
        model=spec.model,
        gpu=request.gpu,
        gpu_total_bytes=total,
        backend="cuda",
        settings=spec.settings.given(),
        launched_settings=spec.settings.given(),
        env=spec.env,
        extra_args=spec.extra_args,
        has_started=failure is None,
        request=request,
        config=config,
    )
    capture["last_phase"] = failure.phase if failure else Phase.IDLE
    capture["compile_cache_requested"] = spec.compile_cache
    return build_record(
        deployment,
        {"simulation": readings},
        why_unknown=lambda _: "the simulation does not give it",
        failure=failure and replace(failure, message=redactor.text(failure.message)),
        calibration=calibration,
        simulation=details,
        **capture,
    )


def infer_simulated(
    reported: Deployment, readings: Mapping[str, Readings], overrides: Overrides
) -> Deployment:
    """Its log names a temporary copy of the model, and settings that nobody asked for."""
    for settings in (reported.settings, *(each.settings for each in readings.values())):
        for name in _SET_BY_A_SIMULATOR:
            settings.pop(name, None)
    reported.model = reported.model and PurePath(reported.model).name
    inferred = infer_deployment(reported, readings, overrides)
    return replace(inferred, request=None, notes=(_ABOUT_A_LOG,))


def _readings(found: Simulation, request: Request, redactor: Redactor) -> Readings:
    answer, engines = found.prediction, request.settings.data_parallel_size or 1
    limiting = (each.rank for each in answer.ranks if Figures.of(vars(each)) == answer.predicted)
    return Readings(
        ranks=list(answer.ranks),
        limiting_rank=next(limiting, None),
        engines=Engines(engines, len(answer.ranks) // engines) if engines > 1 else None,
        settings=redactor.values(answer.settings),
        versions=found.versions,
        warnings=list(map(redactor.text, answer.warnings)),
    )
