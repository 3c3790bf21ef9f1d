"""How a run ended, and what its workload showed."""

import signal
from statistics import median

from profiler.core.evidence import Ending, Evidence, LoadTrace
from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Failure
from profiler.core.record import WorkloadResult


def run_failure(evidence: Evidence, logged: Failure | None) -> Failure | None:
    """Return why the run failed, if it did. `logged` is the failure in the engine's log."""
    if evidence.ending is Ending.NOT_STARTED:
        return Failure(Outcome.SKIPPED, evidence.problems["start"])
    if "port" in evidence.problems:
        return Failure(Outcome.ERROR, evidence.problems["port"])
    if evidence.ending is Ending.STOPPED:
        return _failed_requests(evidence.load)
    if logged is not None and logged.outcome is not Outcome.ERROR:
        return logged  # this holds for a timeout too: the other ranks hang when one runs out
    if evidence.ending is Ending.TIMED_OUT:
        return _timeout(evidence)
    return logged or Failure(Outcome.ERROR, _unexplained_exit(evidence))


def _failed_requests(load: LoadTrace | None) -> Failure | None:
    errors = [exchange.error for exchange in load.exchanges if exchange.error] if load else []
    if not errors:
        return None
    was_refused = all(error.startswith("HTTP 400") for error in errors)
    return Failure(
        Outcome.INVALID_SETTINGS if was_refused else Outcome.ERROR,
        f"{len(errors)} of the workload's requests failed: {errors[0]}",
    )


def last_phase(evidence: Evidence) -> Phase | None:
    phases = (mark.phase for mark in reversed(evidence.marks))
    return next((phase for phase in phases if phase is not Phase.SHUTDOWN), None)


def _timeout(evidence: Evidence) -> Failure:
    key = "workload" if evidence.was_ready else "startup"
    return Failure(
        Outcome.TIMEOUT,
        f"Still in phase {last_phase(evidence)} after {getattr(evidence.spec.timeouts, key):g} s. "
        f"See engine.log, or raise timeouts.{key}.",
    )


def _unexplained_exit(evidence: Evidence) -> str:
    status = evidence.exit_status
    if status is None:
        how = "stopped answering"
    elif status == -signal.SIGKILL:
        how = "was killed, perhaps by the kernel for lack of host memory,"
    elif status < 0:
        how = f"died of signal {-status}"
    else:
        how = f"exited with status {status}"
    return f"The server {how} in phase {last_phase(evidence)}. See engine.log."


def summarize_load(load: LoadTrace) -> WorkloadResult:
    done = [(each, each.finished_s) for each in load.exchanges if each.finished_s is not None]
    latencies = [finished_s - each.sent_s for each, finished_s in done]
    waits = [each.first_token_s - each.sent_s for each, _ in done if each.first_token_s]
    tokens = sum(each.output_tokens or 0 for each, _ in done)
    span_s = max(end for _, end in done) - min(each.sent_s for each, _ in done) if done else 0
    readings = [reading for _, reading in load.readings]
    return WorkloadResult(
        completed=len(done),
        failed=len(load.exchanges) - len(done),
        peak_running=_highest([reading.running for reading in readings]),
        peak_kv_usage=max((reading.kv_usage or 0 for reading in readings), default=0) or None,
        preemptions=_highest([reading.preemptions for reading in readings]),
        median_first_token_s=round(median(waits), 4) if waits else None,
        median_latency_s=round(median(latencies), 4) if latencies else None,
        max_latency_s=round(max(latencies), 4) if latencies else None,
        output_tokens_per_s=round(tokens / span_s, 2) if tokens and span_s else None,
    )


def _highest(counts: list[int | None]) -> int | None:
    return max((count for count in counts if count is not None), default=None)
