"""How a start or a workload failed."""

import signal
from pathlib import Path

from profiler.core.diagnosis import FailureCause, FailureDetails
from profiler.core.evidence import Ending, Evidence, LoadTrace
from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Failure
from profiler.store.workloads import COMMAND_LOG, command_folder


def server_failure(evidence: Evidence, logged: Failure | None, log: Path) -> Failure | None:
    """Return why the server failed, if it did. `logged` is the failure in the engine's `log`."""
    if evidence.ending is Ending.NOT_STARTED:
        return Failure(Outcome.SKIPPED, evidence.problems["start"])
    if "port" in evidence.problems:
        return Failure(Outcome.ERROR, evidence.problems["port"])
    if evidence.ending is Ending.STOPPED:
        return None
    if logged is not None and logged.details.stage_is_unknown:  # our log is whole, so it is known
        return logged.in_stage(Outcome.OOM_LOAD, logged.phase)
    if logged is not None and logged.outcome is not Outcome.ERROR:
        return logged  # this holds for a timeout too: the other ranks hang when one runs out
    if evidence.ending is Ending.TIMED_OUT:
        return _timeout(evidence, log)
    was_killed = evidence.exit_status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    details = FailureDetails(cause=FailureCause.PROCESS_KILLED if was_killed else None)
    message = f"{_unexplained_exit(evidence)} See {log}."
    return logged or Failure(Outcome.ERROR, message, details=details)


def load_failure(load: LoadTrace, position: int) -> Failure | None:
    """Return why a workload failed on a server that outlived it, if it did."""
    if load.command_error:
        error = load.command_error.rstrip(".")
        return Failure(Outcome.ERROR, f"{error}. See {command_folder(position)}/{COMMAND_LOG}.")
    errors = [exchange.error for exchange in load.exchanges if exchange.error]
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


def _timeout(evidence: Evidence, log: Path) -> Failure:
    key = "workload" if evidence.was_ready else "startup"
    limit = f"{getattr(evidence.spec.timeouts, key):g} s"
    if evidence.loads and (command := evidence.loads[-1].command_error):
        what = f"{command} within {limit}. See its {COMMAND_LOG}"
    else:
        what = f"Still in phase {last_phase(evidence)} after {limit}. See {log}"
    return Failure(Outcome.TIMEOUT, f"{what}, or raise timeouts.{key}.")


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
    return f"The server {how} in phase {last_phase(evidence)}."
