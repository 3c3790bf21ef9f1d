"""The one place where a record is built, for a run, a log, a live server or a measurement."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, Required, TypedDict, Unpack

from profiler.analysis.diagnose import diagnose
from profiler.analysis.diagnose.traffic import right_size
from profiler.architecture.drafter_config import downloads
from profiler.core.build import EngineBuild
from profiler.core.calibration import Calibration
from profiler.core.diagnosis import HOST_CAUSES
from profiler.core.figures import FIGURE_NAMES, Figures, Outcome, Phase, RankFigures
from profiler.core.machine import Machine, Sampling
from profiler.core.prediction import Prediction
from profiler.core.readings import Deployment, Failure, Readings
from profiler.core.record import MadeBy, PhaseMemory, Record, SimulationDetails, Watch
from profiler.core.record_redaction import without_secrets
from profiler.core.units import format_bytes
from profiler.core.version import VERSION
from profiler.estimate.prediction import predict_run
from profiler.records.pools import add_up_pools
from profiler.records.reconcile import combine, disagreements, limiting_rank, reconcile_ranks


class CaptureFields(TypedDict, total=False):
    """The fields that tell how the evidence was captured. They go into the record as they are."""

    id: Required[str]
    made_by: Required[MadeBy]
    origin: str
    last_phase: Phase | None
    started_at: datetime | None
    duration_s: float
    engine_build: EngineBuild | None
    machine: Machine | None
    sampling: Sampling | None
    phases: tuple[PhaseMemory, ...]
    watch: Watch
    repeat: int
    compile_cache_requested: str


def build_record(
    deployment: Deployment,
    readings: Mapping[str, Readings],
    *,
    why_unknown: Callable[[str], str],
    failure: Failure | None = None,
    calibration: Calibration | None = None,
    kvscope_version: str | None = VERSION,
    capture_warnings: tuple[str, ...] = (),
    simulation: SimulationDetails | None = None,
    **capture: Unpack[CaptureFields],
) -> Record:
    """Reconcile the readings, predict the same start, and diagnose the outcome.

    `readings` is keyed by source, the most trusted first. `why_unknown` gives the reason for a
    figure that no source reports or explains. `kvscope_version` is the one that took the evidence.
    """
    if failure and failure.details.cause in HOST_CAUSES and deployment.backend != "cpu":
        failure = failure.in_stage(Outcome.ERROR, failure.phase)  # it says nothing of the GPU
    combined = combine(readings)
    effective: dict[str, Any] = deployment.launched_settings | combined.settings
    by_rank = reconcile_ranks(
        readings, effective.get("tensor_parallel_size") or 1, deployment.device_count
    )
    limiting = limiting_rank(readings)
    chosen = by_rank[limiting]
    pools = add_up_pools(readings, effective)
    if pools.fullest_device_bytes:  # the fullest engine need not be the one with the smallest pool
        chosen.observed["kv_cache_used_peak_bytes"] = pools.fullest_device_bytes
        chosen.sources["kv_cache_used_peak_bytes"] = "metrics"
    observed = Figures.of(chosen.observed)
    ranks = (RankFigures.of(each.observed | {"rank": n}) for n, each in by_rank.items())
    request, config = deployment.request, deployment.config
    with downloads(are_allowed=not deployment.is_inferred):
        prediction, no_prediction = (
            predict_run(request, config, calibration) if request else (None, None)
        )
    has_guesses = deployment.is_inferred and prediction is not None
    record = Record(
        engine=deployment.engine,
        engine_version=deployment.version,
        model=deployment.model or "unknown",
        gpu=deployment.gpu,
        gpu_total_bytes=deployment.gpu_total_bytes,
        backend=deployment.backend,
        settings=deployment.settings,
        effective_settings=effective,
        assumed_settings=deployment.assumed,
        env=deployment.env,
        detected_env=combined.env,
        extra_args=deployment.extra_args,
        compile_cache=combined.compile_cache,
        versions=({"kvscope": kvscope_version} if kvscope_version else {}) | combined.versions,
        outcome=failure.outcome if failure else Outcome.OK,
        reason=failure.message if failure and failure.message else None,
        failure=failure.details if failure and failure.message else None,
        observed=observed,
        sources={name: chosen.sources[name] for name in FIGURE_NAMES if name in chosen.sources},
        unknown={
            name: combined.not_applicable.get(name) or why_unknown(name)
            for name in FIGURE_NAMES
            if name not in chosen.observed
        },
        witnesses=chosen.by_source,
        unexplained_bytes=chosen.unexplained_bytes if deployment.has_started else None,
        peak_kv_usage=combined.peak_kv_usage,
        limiting_rank=limiting,
        ranks=tuple(map(pools.with_own_use, ranks)),
        engine_pools=pools.engines,
        server_pool=pools.server,
        predicted=prediction.predicted if prediction else None,
        prediction=prediction,
        notes=(
            *deployment.notes,
            *(_assumptions(deployment) if has_guesses else ()),
            *filter(None, [no_prediction]),
        ),
        warnings=(
            *capture_warnings,
            *combined.warnings,
            *disagreements(chosen),
            *pools.warnings,
            *deployment.warnings,
            *(_exceeds_the_gpu(observed, prediction) if has_guesses else ()),
        ),
        **capture,
    )
    if record.is_simulated:
        record = _without_observations(record, simulation or SimulationDetails())
    with downloads(are_allowed=not deployment.is_inferred):
        diagnosis = diagnose(record, request if prediction else None, config, calibration)
    return without_secrets(record.model_copy(update={"diagnosis": diagnosis}))


def with_advice(record: Record, deployment: Deployment, calibration: Calibration | None) -> Record:
    """Add what limits the server under the traffic that was watched, or under each workload."""
    request = deployment.request if record.prediction else None
    with downloads(are_allowed=not deployment.is_inferred):
        return right_size(record, request, deployment.config, calibration)


def _without_observations(record: Record, details: SimulationDetails) -> Record:
    """Move a simulation's figures out of every field that a program reads as a measurement."""
    return record.model_copy(
        update={
            "simulated": record.observed,
            "simulation": details.model_copy(update={"ranks": record.ranks}),
            "observed": Figures(),
            "unknown": dict.fromkeys(FIGURE_NAMES, "the start was simulated; see `simulated`"),
            "ranks": (),
            "sources": {},
            "witnesses": {},
            "peak_kv_usage": None,
        }
    )


def _assumptions(deployment: Deployment) -> Iterator[str]:
    if names := ", ".join(deployment.assumed):
        yield f"The prediction assumes what the evidence does not show: {names}."


def _exceeds_the_gpu(observed: Figures, prediction: Prediction | None) -> Iterator[str]:
    held = (observed.weights_bytes or 0) + max(observed.kv_cache_bytes or 0, 0)
    if prediction and prediction.gpu_total_bytes and held > prediction.gpu_total_bytes:
        yield (
            f"The weights and the pool take {format_bytes(held)}, more than {prediction.gpu} has. "
            "Check --gpu."
        )
