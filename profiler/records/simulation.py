"""Builds the record of a simulated start."""

from dataclasses import replace
from typing import Unpack

from profiler.architecture import Config
from profiler.core.calibration import Calibration
from profiler.core.figures import Figures, Phase
from profiler.core.readings import Deployment, Engines, Failure, Readings
from profiler.core.record import Record, SimulationDetails
from profiler.core.redaction import Redactor
from profiler.core.request import Request
from profiler.core.spec import RunSpec
from profiler.engines.base.simulation import Simulation
from profiler.records.build import CaptureFields, build_record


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
