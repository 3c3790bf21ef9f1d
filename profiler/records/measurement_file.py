"""The record of a start in a measurement file, which has a request and figures on each line."""

from contextlib import suppress

from profiler.analysis.measurements import Measurement
from profiler.architecture import load_config
from profiler.core.errors import KvscopeError
from profiler.core.figures import Outcome, RankFigures
from profiler.core.readings import Deployment, Failure, Readings
from profiler.core.record import MeasuredStart
from profiler.records.build import build_record


def start_of_measurement(row: Measurement) -> MeasuredStart:
    request, config = row.request, None
    with suppress(KvscopeError):
        config = load_config(request.model, request.settings.revision)
    shown = {k: v for k, v in request.settings.given().items() if k not in row.assumed}
    deployment = Deployment(
        engine=request.engine,
        version=request.engine_version,
        model=row.model,
        gpu=None if request.on_cpu else request.gpu,
        gpu_total_bytes=request.gpu_total_bytes,
        backend="cpu" if request.on_cpu else "cuda",
        settings=shown,
        launched_settings=shown,
        env=dict(request.env),
        extra_args=request.extra_args,
        assumed=row.assumed,
        has_started=row.outcome is Outcome.OK,
        request=request,
        config=config,
    )
    figures = RankFigures.of(row.figures | {"rank": 0})
    record = build_record(
        deployment,
        {"log": Readings(ranks=[figures], compile_cache=request.compile_cache)},
        why_unknown=lambda _: "the measurement does not state it",
        failure=None if row.outcome is Outcome.OK else Failure(row.outcome, ""),
        kvscope_version=None,
        id=row.id,
        made_by="import",
    )
    return MeasuredStart(record, request, config, row.figures)
