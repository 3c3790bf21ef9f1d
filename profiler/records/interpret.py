"""Builds the record of a run from its folder of evidence, with no engine, GPU or network."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from profiler.architecture import Config
from profiler.core.calibration import Calibration
from profiler.core.evidence import Evidence, Mark
from profiler.core.figures import Phase, RankFigures
from profiler.core.files import read_whole
from profiler.core.readings import Deployment, Failure, Readings
from profiler.core.record import PhaseMemory, Record, WorkloadResult
from profiler.core.samples import Series, read_samples
from profiler.core.units import MIB
from profiler.engines.registry import get_engine
from profiler.records import warnings
from profiler.records.build import build_record, with_advice
from profiler.records.load import load_stored_config, request_of_evidence
from profiler.records.outcome import last_phase
from profiler.records.reconcile import combine, limiting_rank
from profiler.records.workloads import (
    StartReadings,
    Turn,
    failure_of,
    result_of,
    turns_of,
    with_workloads,
)
from profiler.store import RunFolder, read_evidence
from profiler.store.workloads import start_folder

_MOST_EARLY_CAPTURE_BYTES = 128 * MIB
"""A larger rise between the two samples around the start of a capture is taken to be the pool."""


def interpret(folder: RunFolder, calibration: Calibration | None = None) -> Record:
    """The record has the figures of the first start, and the workloads of every start."""
    starts = [_read_start(folder, 0)]
    evidence, readings, missing, _ = starts[0]
    starts += [_read_start(folder, n + 1) for n in range(evidence.restarts)]
    spec = evidence.spec
    timelines = _timelines(evidence, folder.samples)
    if evidence.sampling is not None:
        readings[evidence.sampling.kind] = _sampled_readings(evidence, timelines)
    turns = turns_of(starts)
    failure = failure_of(turns) if turns else starts[0].failure
    results = [result_of(turn, starts) for turn in turns]
    _add_the_highest_kv_use(readings, results, starts)
    if engines := readings.get("metrics", Readings()).engines:
        engines.kv_usage = [
            each for turn in turns if turn.trace for each in turn.trace.engine_kv_usage
        ]
    deployment = _deployment(
        evidence, combine(readings), load_stored_config(folder), turns, results
    )
    record = build_record(
        deployment,
        readings,
        why_unknown=lambda name: _why_unknown(name, evidence, failure, missing),
        failure=failure,
        calibration=calibration,
        kvscope_version=evidence.kvscope_version,
        capture_warnings=(
            *(f"The {name} gave nothing: {why}." for name, why in missing.items()),
            *warnings.about_restarts([start.evidence for start in starts[1:]]),
        ),
        id=evidence.id,
        made_by="run",
        last_phase=last_phase(evidence),
        started_at=evidence.started_at,
        duration_s=evidence.duration_s,
        engine_build=evidence.build,
        machine=evidence.machine,
        sampling=evidence.sampling,
        phases=timelines.get(limiting_rank(readings) if evidence.machine.devices else 0, ()),
        repeat=spec.repeat,
        compile_cache_requested=spec.compile_cache,
    )
    return with_advice(with_workloads(record, spec.workloads, results), deployment, calibration)


def _read_start(run: RunFolder, number: int) -> StartReadings:
    folder = start_folder(run, number)
    evidence = read_evidence(folder.evidence)
    reader = get_engine(evidence.spec.engine.name).reader
    paths = {name: folder.path / name for name in reader.documents}
    documents = {name: read_whole(path).decode() for name, path in paths.items() if path.exists()}
    readings, missing = reader.read_sources(evidence, _lines(folder.log), documents)
    return StartReadings(evidence, readings, missing, number)


def _add_the_highest_kv_use(
    readings: dict[str, Readings],
    results: Sequence[WorkloadResult],
    starts: Sequence[StartReadings],
) -> None:
    """A later start may have another pool, so a share goes with the blocks that it is of."""
    used = [each for each in results if each.peak_kv_usage]
    if not used:
        return
    peak = max(used, key=lambda each: (each.kv_cache_used_peak_bytes or 0, each.peak_kv_usage))
    metrics = readings.setdefault("metrics", Readings())
    metrics.peak_kv_usage = peak.peak_kv_usage
    metrics.usable_blocks = combine(starts[peak.start or 0].readings).usable_blocks


def _deployment(
    evidence: Evidence,
    combined: Readings,
    config: Config | None,
    turns: Sequence[Turn],
    results: Sequence[WorkloadResult],
) -> Deployment:
    spec, launched, machine = evidence.spec, evidence.launched_settings, evidence.machine
    version = combined.versions.get(spec.engine.name, evidence.engine_version)
    request = request_of_evidence(evidence, version, combined.compile_cache)
    effective = launched.given() | combined.settings
    return Deployment(
        engine=spec.engine.name,
        version=version,
        model=spec.model,
        gpu=machine.devices[0].name if machine.devices else None,
        gpu_total_bytes=request.gpu_total_bytes,
        backend=machine.backend,
        device_count=launched.device_count,
        settings=spec.settings.given(),
        launched_settings=launched.given(),
        env=spec.env,
        extra_args=spec.extra_args,
        has_started=evidence.was_ready,
        request=request,
        config=config,
        notes=(
            *evidence.notes,
            *warnings.about_dummy_weights(evidence),
            *warnings.about_exclusivity(evidence),
        ),
        warnings=(
            *warnings.about_the_start(evidence, version, combined.compile_cache, effective),
            *(warnings.about_sampling(evidence.sampling) if evidence.sampling else ()),
            *(
                f"{turn.title}: {warning}" if len(turns) > 1 else warning
                for turn, result in zip(turns, results, strict=True)
                if turn.trace
                for warning in warnings.about_a_workload(turn.trace, result, effective)
            ),
        ),
    )


def _lines(log: Path) -> Iterator[str]:
    if log.exists():
        with log.open(encoding="utf-8", errors="replace") as file:
            yield from file


def _timelines(evidence: Evidence, samples: Path) -> dict[int, tuple[PhaseMemory, ...]]:
    """Return each rank's memory by phase. Rank n runs on the n-th device."""
    if evidence.sampling is None or not samples.exists():
        return {}
    series = read_samples(samples)
    return {
        rank: _split_into_phases(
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
    return Readings(ranks=[_sampled_figures(rank, phases) for rank, phases in timelines.items()])


def _why_unknown(
    name: str, evidence: Evidence, failure: Failure | None, missing: dict[str, str]
) -> str:
    if name == "device_peak_bytes" and evidence.sampling is not None:
        if evidence.sampling.kind == "host" and evidence.launched_settings.device_count > 1:
            return "host samples cover all ranks together; see `phases`"
        return "part of the run has no samples"
    if failure is not None and not evidence.was_ready:
        return f"the engine did not get far enough to report it ({failure.outcome})"
    if name == "kv_cache_used_peak_bytes":
        if not evidence.spec.workloads:
            return "the scenario has no workload"
        return "no reading of the metrics caught the workload in flight"
    if missing:
        return f"the {' and the '.join(missing)} gave nothing, and the log does not state it"
    return "this release of the engine does not report it"


def _split_into_phases(
    series: Series, baseline_bytes: int, marks: Sequence[Mark], duration_s: float
) -> tuple[PhaseMemory, ...]:
    def above_baseline(reading: int | None) -> int | None:
        return None if reading is None else reading - baseline_bytes

    times = [*(mark.time_s for mark in marks), duration_s]
    phases = [None, *(mark.phase for mark in marks), None]
    borders = [
        above_baseline(_reading_at_border(series, time_s, left, entered))
        for time_s, left, entered in zip(times, phases, phases[1:], strict=False)
    ]

    def peak(index: int) -> int | None:
        inside = above_baseline(series.peak(times[index], times[index + 1]))
        readings = (inside, borders[index], borders[index + 1])
        return max((reading for reading in readings if reading is not None), default=None)

    return tuple(
        PhaseMemory(
            phase=mark.phase,
            start_s=times[index],
            end_s=times[index + 1],
            start_bytes=borders[index],
            end_bytes=borders[index + 1],
            peak_bytes=peak(index),
        )
        for index, mark in enumerate(marks)
    )


def _reading_at_border(
    series: Series, time_s: float, left: Phase | None, entered: Phase | None
) -> int | None:
    """A log line falls between two samples; take the one that keeps a step in its own phase."""
    before, after = series.before(time_s), series.after(time_s)
    rise = after - before if before is not None and after is not None else 0
    if entered is Phase.GRAPH_CAPTURE and 0 < rise <= _MOST_EARLY_CAPTURE_BYTES:
        return before  # a first step follows the line at once, and is part of the capture
    if left is Phase.KV_ALLOCATION:
        return after  # the pool is allocated, and torch's cache emptied, just before the line
    if left is Phase.GRAPH_CAPTURE and before is not None and after is not None:
        return min(before, after)  # the cache is emptied just before it, and refilled just after
    return after if left is None else before


def _sampled_figures(rank: int, phases: Sequence[PhaseMemory]) -> RankFigures:
    def last_step(wanted: Phase) -> int | None:
        # A phase that ended in a crash shows the fall to zero, and not a step.
        whole = [
            phase
            for phase, following in pairwise(phases)
            if phase.phase is wanted and following.phase is not Phase.SHUTDOWN
        ]
        return whole[-1].step_bytes if whole else None

    peaks = [phase.peak_bytes for phase in phases if phase.peak_bytes is not None]
    if any(phase.peak_bytes is None for phase in phases if phase.phase is not Phase.SHUTDOWN):
        peaks = []  # the highest of the other phases could be far too low
    return RankFigures(
        rank=rank,
        kv_cache_bytes=last_step(Phase.KV_ALLOCATION),
        cuda_graph_bytes=last_step(Phase.GRAPH_CAPTURE),
        device_peak_bytes=max(peaks, default=None),
    )
