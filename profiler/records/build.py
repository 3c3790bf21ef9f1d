"""The record of an engine that we did not start: one in a log, or one that is running."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from profiler.analysis.diagnose import diagnose
from profiler.architecture import Config
from profiler.core.figures import Figures, Outcome, Phase
from profiler.core.files import write_atomically
from profiler.core.prediction import Prediction
from profiler.core.readings import Deployment, Failure, Readings
from profiler.core.record import Record
from profiler.core.request import CPU, Request
from profiler.core.units import format_bytes
from profiler.core.version import VERSION
from profiler.estimate.run_request import predict_run
from profiler.records.infer import Overrides, subject_of
from profiler.records.reconcile import figure_fields
from profiler.store import ResultsFolder


@dataclass(frozen=True, kw_only=True)
class Hearsay:
    id: str
    made_by: Literal["import", "attach"]
    origin: str
    deployment: Deployment
    readings: dict[str, Readings]
    """Most trusted first."""
    why_unknown: str
    failure: Failure | None = None
    last_phase: Phase | None = None
    started_at: datetime | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    more_fields: Mapping[str, Any] = field(default_factory=dict)


class Finished(NamedTuple):
    record: Record
    request: Request | None
    config: Config | None

    def store(self, results: ResultsFolder, evidence: Mapping[str, str | bytes]) -> None:
        """`evidence` is by file name."""
        results.create()
        with results.claim(self.record.id) as draft:
            if draft is None:  # another kvscope is storing the very same thing
                return
            draft.empty()
            for name, content in evidence.items():
                write_atomically(draft.path / name, content)
            if self.request and self.config:
                request = dict(self.request) | {"settings": self.request.settings.given()}
                write_atomically(draft.request, json.dumps(request, indent=2))
                write_atomically(draft.model_config, json.dumps(self.config, indent=2))
            draft.write_record(self.record)
            results.publish(draft)


def record_of(heard: Hearsay, overrides: Overrides) -> Finished:
    deployment, readings = heard.deployment, heard.readings
    shown: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for each in reversed(readings.values()):
        shown |= each.settings
        reasons |= each.not_applicable
    subject = subject_of(deployment, shown, overrides)
    cache = next(filter(None, (each.compile_cache for each in readings.values())), None)
    request = subject.request and subject.request.replace(compile_cache=cache)
    prediction, no_prediction = (
        predict_run(request, subject.config, overrides.calibration) if request else (None, None)
    )
    if prediction and subject.assumed:
        subject.notes.append(
            f"The prediction assumes what the evidence does not show: {', '.join(subject.assumed)}."
        )
    figures, _ = figure_fields(
        readings,
        subject.effective_settings.get("tensor_parallel_size", 1),
        lambda name: reasons.get(name, heard.why_unknown),
    )
    record = Record(
        id=heard.id,
        engine=deployment.engine,
        engine_version=subject.version,
        model=subject.model,
        gpu=subject.gpu,
        settings=subject.settings,
        outcome=heard.failure.outcome if heard.failure else Outcome.OK,
        reason=heard.failure.message if heard.failure else None,
        failure=heard.failure.details if heard.failure else None,
        predicted=prediction.predicted if prediction else None,
        prediction=prediction,
        made_by=heard.made_by,
        origin=heard.origin,
        backend=CPU if (overrides.gpu or "").lower() == CPU else deployment.backend,
        last_phase=heard.last_phase,
        gpu_total_bytes=deployment.gpu_total_bytes,
        assumed_settings=tuple(subject.assumed),
        effective_settings=subject.effective_settings,
        extra_args=deployment.extra_args,
        compile_cache=cache,
        versions={"kvscope": VERSION}
        | ({deployment.engine: deployment.version} if deployment.version else {}),
        started_at=heard.started_at,
        notes=(*heard.notes, *subject.notes, *filter(None, [no_prediction])),
        warnings=(
            *heard.warnings,
            *(warning for each in readings.values() for warning in each.warnings),
            *subject.warnings,
            *_too_much_for_the_gpu(figures["observed"], prediction),
        ),
        **figures,
        **heard.more_fields,
    )
    config = subject.config if prediction else None
    diagnosis = diagnose(record, request if prediction else None, config, overrides.calibration)
    return Finished(record.model_copy(update={"diagnosis": diagnosis}), request, config)


def _too_much_for_the_gpu(observed: Figures, prediction: Prediction | None) -> Iterator[str]:
    held = (observed.weights_bytes or 0) + max(observed.kv_cache_bytes or 0, 0)
    if prediction and prediction.gpu_total_bytes and held > prediction.gpu_total_bytes:
        yield (
            f"The weights and the pool take {format_bytes(held)}, more than {prediction.gpu} has. "
            "Check --gpu."
        )
