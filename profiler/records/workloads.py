"""What each workload of a run showed, over the starts that it took."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from profiler.core.evidence import Evidence, Exchange, LoadReading, LoadTrace
from profiler.core.figures import Outcome, Pool
from profiler.core.prediction import PredictedLoad
from profiler.core.readings import Failure, Readings
from profiler.core.record import Moment, Record, WorkloadResult, thin
from profiler.core.workload import AnyWorkload, CommandWorkload
from profiler.records.outcome import load_failure, server_failure
from profiler.records.pools import add_up_pools
from profiler.records.reconcile import used_bytes
from profiler.store import RunFolder
from profiler.store.workloads import command_folder, start_folder

_MOST_MOMENTS_KEPT = 60


class StartReadings(NamedTuple):
    """One start of a run's server, as its engine read it."""

    evidence: Evidence
    readings: dict[str, Readings]
    missing: dict[str, str]
    """The reason for each source that gave nothing."""
    number: int
    """Counted from 0."""

    @property
    def failure(self) -> Failure | None:
        log = start_folder(RunFolder(Path()), self.number).log
        failure = server_failure(self.evidence, self.readings["log"].failure, log)
        if failure and self.number and not self.evidence.loads:
            return replace(failure, message=f"Its new start failed first: {failure.message}")
        return failure


class Turn(NamedTuple):
    """One workload, with the start that was to run it."""

    position: int
    workload: AnyWorkload
    start: int | None
    trace: LoadTrace | None
    failure: Failure | None

    @property
    def title(self) -> str:
        return f"Workload {self.position + 1}"


def turns_of(starts: Sequence[StartReadings]) -> list[Turn]:
    """One for each workload, or none if the server never became ready."""
    first = starts[0].evidence
    if not first.was_ready or "port" in first.problems:
        return []
    taken = (
        (start.number, trace, failure)
        for start in starts
        for trace, failure in _traces_and_failures(start)
    )
    skipped = None, None, Failure(Outcome.SKIPPED, "The server was not started again for it.")
    turns = []
    for position, workload in enumerate(first.spec.workloads):
        number, trace, failure = next(taken, skipped)
        failure = failure or (load_failure(trace, position) if trace else None)
        turns.append(Turn(position, workload, number, trace, failure))
    return turns


def _traces_and_failures(start: StartReadings) -> Iterator[tuple[LoadTrace | None, Failure | None]]:
    """A server's failure goes to the workload that it was running, or was about to."""
    *earlier, last = start.evidence.loads or [None]
    yield from ((trace, None) for trace in earlier)
    yield last, start.failure


def failure_of(turns: Sequence[Turn]) -> Failure | None:
    """The first failure. One that calls for another try comes before one that is a result."""
    failed = [(turn, turn.failure) for turn in turns if turn.failure and turn.start is not None]
    if not failed:
        return None
    turn, failure = min(failed, key=lambda each: each[1].outcome.is_result)
    message = f"{turn.title}: {failure.message}" if len(turns) > 1 else failure.message
    return replace(failure, message=message)


def result_of(turn: Turn, starts: Sequence[StartReadings]) -> WorkloadResult:
    fields: dict[str, Any] = {"workload": turn.workload, "start": turn.start}
    if turn.failure:
        fields |= {"outcome": turn.failure.outcome, "reason": turn.failure.message}
    if turn.trace and turn.start is not None:
        fields |= _gauges(turn.trace)
        if usage := turn.trace.peak_kv_usage:
            fields |= _kv_use(starts[turn.start], turn.trace, usage)
        if isinstance(turn.workload, CommandWorkload):
            fields["output_dir"] = command_folder(turn.position)
        else:
            fields |= _speeds(turn.trace.exchanges)
    return WorkloadResult(**fields)


def _kv_use(start: StartReadings, trace: LoadTrace, usage: float) -> dict[str, int | None]:
    settings = start.evidence.launched_settings.given()
    pools = add_up_pools(start.readings, settings, trace.engine_kv_usage)
    return {
        "kv_cache_used_peak_bytes": pools.fullest_device_bytes or used_bytes(start.readings, usage),
        "server_kv_cache_used_peak_bytes": (pools.server or Pool()).kv_cache_used_peak_bytes,
    }


def with_workloads(
    record: Record, workloads: tuple[AnyWorkload, ...], results: Sequence[WorkloadResult]
) -> Record:
    """Add the workloads to a record, each result with its part of the record's prediction."""
    loads = chain(record.prediction.workloads if record.prediction else (), repeat(None))
    predicted = tuple(map(_with_prediction, results, loads))
    return record.model_copy(
        update={
            "workload": next(iter(workloads), None),
            "workloads": workloads,
            "workload_result": next(iter(predicted), None),
            "workload_results": predicted,
        }
    )


def _with_prediction(result: WorkloadResult, load: PredictedLoad | None) -> WorkloadResult:
    if load is None:
        return result
    return result.model_copy(
        update={
            "predicted_kv_cache_used_peak_bytes": load.kv_cache_used_peak_bytes,
            "predicted_kv_cache_needed_bytes": load.kv_cache_needed_bytes,
            "predicted_to_exceed_pool": load.exceeds_pool,
        }
    )


def _speeds(exchanges: Sequence[Exchange]) -> dict[str, Any]:
    done = [(each, each.finished_s) for each in exchanges if each.finished_s is not None]
    latencies = [finished_s - each.sent_s for each, finished_s in done]
    waits = [each.first_token_s - each.sent_s for each, _ in done if each.first_token_s]
    tokens = sum(each.output_tokens or 0 for each, _ in done)
    span_s = max(end for _, end in done) - min(each.sent_s for each, _ in done) if done else 0
    return {
        "completed": len(done),
        "failed": len(exchanges) - len(done),
        "median_first_token_s": round(median(waits), 4) if waits else None,
        "median_latency_s": round(median(latencies), 4) if latencies else None,
        "max_latency_s": round(max(latencies), 4) if latencies else None,
        "output_tokens_per_s": round(tokens / span_s, 2) if tokens and span_s else None,
    }


def _gauges(trace: LoadTrace) -> dict[str, Any]:
    began_s = trace.began_s or next((time_s for time_s, _ in trace.readings), 0)
    moments = [_moment(time_s - began_s, each, trace.before) for time_s, each in trace.readings]

    def highest(name: str) -> int | None:
        counts = (getattr(each, name) for each in moments)
        return max((count for count in counts if count is not None), default=None)

    return {
        "duration_s": trace.duration_s,
        "peak_kv_usage": trace.peak_kv_usage,
        "peak_running": highest("running"),
        "peak_waiting": highest("waiting"),
        "preemptions": highest("preemptions"),
        "prefix_hit_rate": moments[-1].prefix_hit_rate if moments else None,
        "timeline": thin(moments, _MOST_MOMENTS_KEPT),
    }


def _moment(time_s: float, reading: LoadReading, before: LoadReading | None) -> Moment:
    def growth(name: str) -> int | None:
        now, then = getattr(reading, name), getattr(before, name, None)
        return None if now is None or before is None else now - (then or 0)

    hits, queries = growth("prefix_hits"), growth("prefix_queries")
    return Moment(
        time_s=round(time_s, 3),
        kv_usage=reading.kv_usage,
        engine_kv_usage=reading.engine_kv_usage,
        running=reading.running,
        waiting=reading.waiting,
        preemptions=growth("preemptions"),
        prefix_hit_rate=round(hits / queries, 4) if hits is not None and queries else None,
    )
