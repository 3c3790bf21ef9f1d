"""Builds and stores a record for each start-up in a log."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from profiler.core.diagnosis import HOST_CAUSES, FailureCause
from profiler.core.errors import InputError
from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Deployment, Failure
from profiler.core.record import Record
from profiler.core.redaction import Redactor
from profiler.engines.base.log_parser import LogParser, rule_based_readers
from profiler.engines.registry import get_engine
from profiler.records.build import build_record
from profiler.records.infer import Overrides, infer_deployment
from profiler.records.load import store_record
from profiler.records.simulation import infer_simulated
from profiler.runner.logs.exports import plain_blocks
from profiler.runner.logs.files import LogFile
from profiler.runner.logs.prefilter import relevant_lines
from profiler.runner.logs.startups import Splitter, Startup
from profiler.store import ResultsFolder, read_record

_INTERLEAVED = (
    "Several servers wrote to this log at once with nothing to tell them apart, so lines may be "
    "with the wrong one. Import each server's log on its own."
)


class Imported(NamedTuple):
    record: Record
    is_new: bool


def import_log(
    log: LogFile, results: ResultsFolder | None, overrides: Overrides
) -> Iterator[Imported]:
    """Yield a record for each start-up, in order. Raises InputError if there is none."""
    count, has_unattributed_failure, previous = 0, False, None
    for startup in _startups(log, overrides.engine):
        parser = startup.parser
        if parser is None or not parser.shows_a_start:
            has_unattributed_failure |= any(each.has_failed for each in startup.parsers)
            continue
        if previous and startup.is_copy_of(previous):
            continue
        count, previous = count + 1, startup
        origin = Redactor({}).text(f"{log.name}#{count}")
        record, deployment = _record_of(startup, parser, origin, log.damage, overrides)
        if results is None:
            yield Imported(record, is_new=True)
        else:
            yield _store(results, record, deployment, startup.text, overrides)
    if not count:
        raise InputError(" ".join([_why_nothing(log, has_unattributed_failure), *log.damage]))


def _store(
    results: ResultsFolder, record: Record, deployment: Deployment, log: str, overrides: Overrides
) -> Imported:
    with results.one_writer():
        stored = _stored(results, record.id)
        if stored and not overrides.are_given and not _shows_more(record, stored):
            return Imported(stored, is_new=False)
        store_record(results, record, deployment, {results.finished(record.id).log.name: log})
    return Imported(record, is_new=stored is None)


def _startups(log: LogFile, engine: str | None) -> Iterator[Startup]:
    splitter = Splitter(engine)
    if engine and engine not in _importable_engines():
        raise InputError(
            f"The logs of {get_engine(engine).title} cannot be imported. Measure it with "
            "`kvscope run`."
        )
    for line in relevant_lines(plain_blocks(log.blocks(), log.name, splitter.formats), splitter):
        yield from splitter.take(line)
    yield from splitter.finish()


def _importable_engines() -> list[str]:
    return [reader.log_format.engine for reader in rule_based_readers()]


def _why_nothing(log: LogFile, has_unattributed_failure: bool) -> str:
    if has_unattributed_failure:
        options = " or ".join(f"--engine {name}" for name in _importable_engines())
        return (
            f"{log.name} has an out-of-memory error, but nothing that shows the engine. "
            f"Add {options}."
        )
    titles = " or ".join(get_engine(name).title for name in _importable_engines())
    return (
        f"{log.name} has nothing in it from a start of {titles}. Give the server's output from "
        "its start, stderr included; after a crash, that is `kubectl logs --previous`."
    )


def _record_of(
    startup: Startup, parser: LogParser, origin: str, damage: list[str], overrides: Overrides
) -> tuple[Record, Deployment]:
    readings = {"log": parser.readings()}
    if startup.is_simulated:
        deployment = infer_simulated(parser.deployment(), readings, overrides)
    else:
        deployment = infer_deployment(parser.deployment(), readings, overrides)
    failure = readings["log"].failure
    if deployment.has_started and failure and failure.outcome is Outcome.ERROR:
        # Any other is an error of the program that used the engine, or the server was stopped.
        # A server that reports a worker's death was not stopped.
        cause = failure.details.cause
        lost_a_worker = cause is FailureCause.PROCESS_KILLED and "died" in failure.message
        failure = failure if cause in HOST_CAUSES or lost_a_worker else None
    elif failure is None and not deployment.has_started:
        where = f" in phase {parser.phase}" if parser.phase is not Phase.STARTUP else ""
        failure = Failure(Outcome.INCOMPLETE, f"The log stops{where}, and names no error.")
    record = build_record(
        deployment,
        readings,
        why_unknown=lambda _: "the log does not state it",
        failure=failure,
        calibration=overrides.calibration,
        capture_warnings=(*damage, *([_INTERLEAVED] if startup.is_interleaved else [])),
        id=startup.id,
        made_by="simulation" if startup.is_simulated else "import",
        origin=origin,
        last_phase=(failure and failure.phase) or parser.phase,
        started_at=_time(startup.started_at),
    )
    return record, deployment


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:
        return None


def _stored(results: ResultsFolder, record_id: str) -> Record | None:
    try:
        return read_record(results.finished(record_id).record)
    except InputError:  # absent or damaged
        return None


def _shows_more(record: Record, stored: Record) -> bool:
    """A longer copy of a log may show a later crash or a higher KV use."""
    crashed_later = (stored.outcome, record.outcome) == (Outcome.OK, Outcome.OOM_SERVING)
    is_busier = (record.peak_kv_usage or 0) > (stored.peak_kv_usage or 0)
    crashed_later |= stored.outcome is Outcome.OK and record.outcome is Outcome.ERROR
    return crashed_later or (is_busier and record.outcome is stored.outcome)
