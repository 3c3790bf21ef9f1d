"""From a folder of evidence to a record. It needs no engine, GPU or network."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from profiler.analysis.diagnose import diagnose
from profiler.architecture.config import load_config
from profiler.core.constants import Calibration
from profiler.core.evidence import Evidence
from profiler.core.figures import Outcome
from profiler.core.readings import Failure, Readings
from profiler.core.record import PhaseMemory, Record
from profiler.core.samples import read_samples
from profiler.engines.registry import get_engine
from profiler.estimate.run_request import predict_run, request_of_run
from profiler.records import warnings
from profiler.records.outcome import last_phase, run_failure, summarize_load
from profiler.records.reconcile import disagreements, figure_fields
from profiler.records.timeline import sampled_figures, split_into_phases
from profiler.store import RunFolder, read_evidence


def interpret(folder: RunFolder, calibration: Calibration | None = None) -> Record:
    evidence = read_evidence(folder.evidence)
    spec, launched, machine = evidence.spec, evidence.launched_settings, evidence.machine
    engine = get_engine(spec.engine.name)
    paths = {name: folder.path / name for name in engine.reader.documents}
    documents = {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}
    readings, silent = engine.reader.read_sources(evidence, _lines(folder.log), documents)
    logged = readings["log"]
    timelines = _timelines(evidence, folder.samples)
    if evidence.sampling is not None:
        readings[evidence.sampling.kind] = _sampled_readings(evidence, timelines)

    failure = run_failure(evidence, logged.failure)
    figures, findings = figure_fields(
        readings,
        launched.tensor_parallel_size or 1,
        lambda name: (
            logged.not_applicable.get(name) or _why_unknown(name, evidence, failure, silent)
        ),
        launched.device_count,
    )
    effective: dict[str, Any] = launched.given()
    versions = {"kvscope": evidence.kvscope_version}
    for each in reversed(readings.values()):
        effective |= each.settings
        versions |= each.versions
    version = versions.get(spec.engine.name, evidence.engine_version)
    config = load_config(str(folder.model_config)) if folder.model_config.exists() else None
    request = request_of_run(spec, launched, version, machine, evidence.env, logged.compile_cache)
    prediction, no_prediction = predict_run(request, config, calibration)
    load = evidence.load and summarize_load(evidence.load)

    record = Record(
        id=evidence.id,
        engine=spec.engine.name,
        engine_version=version,
        model=spec.model,
        gpu=machine.devices[0].name if machine.devices else None,
        settings=spec.settings.given(),
        outcome=failure.outcome if failure else Outcome.OK,
        reason=failure.message if failure else None,
        failure=failure.details if failure else None,
        predicted=prediction.predicted if prediction else None,
        unexplained_bytes=findings.unexplained_bytes if evidence.was_ready else None,
        phases=timelines.get(figures["limiting_rank"] if machine.devices else 0, ()),
        workload=spec.workload,
        workload_result=load,
        prediction=prediction,
        backend=machine.backend,
        last_phase=last_phase(evidence),
        gpu_total_bytes=request.gpu_total_bytes,
        effective_settings=effective,
        env=spec.env,
        extra_args=spec.extra_args,
        repeat=spec.repeat,
        compile_cache_requested=spec.compile_cache,
        compile_cache=logged.compile_cache,
        machine=machine,
        sampling=evidence.sampling,
        versions=versions,
        started_at=evidence.started_at,
        duration_s=evidence.duration_s,
        notes=(
            *evidence.notes,
            *warnings.about_dummy_weights(evidence),
            *warnings.about_exclusivity(evidence),
            *filter(None, [no_prediction]),
        ),
        warnings=(
            *(f"The {source} gave nothing: {reason}." for source, reason in silent.items()),
            *(warning for each in readings.values() for warning in each.warnings),
            *disagreements(findings),
            *warnings.about_the_start(evidence, version, logged.compile_cache, effective),
            *(warnings.about_sampling(evidence.sampling) if evidence.sampling else ()),
            *(warnings.about_the_workload(evidence, load, effective) if load else ()),
        ),
        **figures,
    )
    diagnosis = diagnose(record, request if prediction else None, config, calibration)
    return record.model_copy(update={"diagnosis": diagnosis})


def _lines(log: Path) -> Iterator[str]:
    if log.exists():
        with log.open(encoding="utf-8", errors="replace") as file:
            yield from file


def _timelines(evidence: Evidence, samples: Path) -> dict[int, tuple[PhaseMemory, ...]]:
    """By rank: rank n runs on the n-th device."""
    if evidence.sampling is None or not samples.exists():
        return {}
    series = read_samples(samples)
    return {
        rank: split_into_phases(
            series[device.id], device.baseline_bytes, evidence.marks, evidence.duration_s
        )
        for rank, device in enumerate(evidence.sampling.devices)
        if device.id in series and device.baseline_bytes is not None
    }


def _sampled_readings(
    evidence: Evidence, timelines: dict[int, tuple[PhaseMemory, ...]]
) -> Readings:
    is_sum_of_ranks = not evidence.machine.devices and evidence.launched_settings.device_count > 1
    if is_sum_of_ranks:
        return Readings()
    return Readings(ranks=[sampled_figures(rank, phases) for rank, phases in timelines.items()])


def _why_unknown(
    name: str, evidence: Evidence, failure: Failure | None, silent: dict[str, str]
) -> str:
    if name == "device_peak_bytes" and evidence.sampling is not None:
        if evidence.sampling.kind == "host" and evidence.launched_settings.device_count > 1:
            return "host samples cover all ranks together; see `phases`"
        return "part of the run has no samples"
    if failure is not None and not evidence.was_ready:
        return f"the engine did not get far enough to report it ({failure.outcome})"
    if name == "kv_cache_used_peak_bytes":
        if evidence.spec.workload is None:
            return "the scenario has no workload"
        return "no reading of the metrics caught the workload in flight"
    if silent:
        return f"the {' and the '.join(silent)} gave nothing, and the log does not state it"
    return "this release of the engine does not report it"
