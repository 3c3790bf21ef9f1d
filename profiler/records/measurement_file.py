"""The record of a start that is known only by its figures, from a measurement file."""

from contextlib import suppress

from profiler.analysis.diagnose import diagnose
from profiler.analysis.measurements import Measurement
from profiler.architecture import load_config
from profiler.core.errors import KvscopeError
from profiler.core.figures import RankFigures
from profiler.core.readings import Readings
from profiler.core.record import Record
from profiler.estimate.run_request import predict_run
from profiler.records.reconcile import figure_fields


def record_of_measurement(row: Measurement) -> Record:
    request, config = row.request, None
    with suppress(KvscopeError):
        config = load_config(request.model, request.settings.revision)
    prediction, no_prediction = predict_run(request, config)
    said = Readings(ranks=[RankFigures.of(row.figures | {"rank": 0})])
    figures, _ = figure_fields({"log": said}, 1, lambda _: "the measurement does not state it")
    shown = {k: v for k, v in request.settings.given().items() if k not in row.assumed}
    record = Record(
        id=row.id,
        engine=request.engine,
        engine_version=request.engine_version,
        model=row.model,
        gpu=None if request.on_cpu else request.gpu,
        settings=shown,
        outcome=row.outcome,
        predicted=prediction and prediction.predicted,
        prediction=prediction,
        made_by="import",
        backend="cpu" if request.on_cpu else "cuda",
        gpu_total_bytes=request.gpu_total_bytes,
        assumed_settings=row.assumed,
        effective_settings=shown,
        env=dict(request.env),
        extra_args=request.extra_args,
        compile_cache=request.compile_cache,
        notes=tuple(filter(None, [no_prediction])),
        **figures,
    )
    diagnosis = diagnose(record, request if prediction else None, config, None)
    return record.model_copy(update={"diagnosis": diagnosis})
