"""From the start-ups in a log to stored records."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from profiler.core.errors import InputError
from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Failure
from profiler.core.record import Record
from profiler.core.redaction import Redactor
from profiler.engines.base.log_parser import LogParser
from profiler.records.build import Finished, Hearsay, record_of
from profiler.records.infer import Overrides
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
    count, has_orphan_failure = 0, False
    for startup in _startups(log, overrides.engine):
        reader = startup.reader
        if reader is None or not reader.shows_a_start:
            has_orphan_failure |= any(each.has_failed for each in startup.readers)
            continue
        count += 1
        origin = Redactor({}).text(f"{log.name}#{count}")
        finished = record_of(_hearsay(startup, reader, origin, log.damage), overrides)
        yield (
            _store(finished, startup.text, results, overrides)
            if results
            else (Imported(finished.record, is_new=True))
        )
    if not count:
        raise InputError(" ".join([_why_nothing(log, has_orphan_failure), *log.damage]))


def _startups(log: LogFile, engine: str | None) -> Iterator[Startup]:
    splitter = Splitter(engine)
    for line in relevant_lines(log.blocks(), splitter):
        yield from splitter.take(line)
    yield from splitter.finish()


def _why_nothing(log: LogFile, has_orphan_failure: bool) -> str:
    if has_orphan_failure:
        return (
            f"{log.name} has an out-of-memory error, but nothing that shows the engine. "
            "Add --engine vllm or --engine tgi."
        )
    return (
        f"{log.name} has nothing in it from a start of vLLM or TGI. Give the server's output from "
        "its start, stderr included; after a crash, that is `kubectl logs --previous`."
    )


def _hearsay(startup: Startup, reader: LogParser, origin: str, damage: list[str]) -> Hearsay:
    readings, deployment = reader.readings(), reader.deployment()
    failure = readings.failure
    if deployment.has_started and failure and failure.outcome is Outcome.ERROR:
        failure = None  # an error of whatever used the engine
    elif failure is None and not deployment.has_started:
        where = f" in phase {reader.phase}" if reader.phase is not Phase.STARTUP else ""
        failure = Failure(Outcome.INCOMPLETE, f"The log stops{where}, and names no error.")
    return Hearsay(
        id=startup.id,
        made_by="import",
        origin=origin,
        deployment=deployment,
        readings={"log": readings},
        failure=failure,
        last_phase=(failure and failure.phase) or reader.phase,
        started_at=_time(startup.started_at),
        why_unknown="the log does not state it",
        warnings=(*damage, *([_INTERLEAVED] if startup.is_interleaved else [])),
    )


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:
        return None


def _store(finished: Finished, text: str, results: ResultsFolder, overrides: Overrides) -> Imported:
    """A start-up that is there already is replaced only by one that says more."""
    record = finished.record
    earlier = results.finished(record.id)
    try:
        stored = read_record(earlier.record)
    except InputError:  # absent or damaged
        stored = None
    if stored and not overrides.are_given and not _says_more(record, stored):
        return Imported(stored, is_new=False)
    finished.store(results, {earlier.log.name: text})
    return Imported(record, is_new=stored is None)


def _says_more(record: Record, stored: Record) -> bool:
    fell_later = (stored.outcome, record.outcome) == (Outcome.OK, Outcome.OOM_SERVING)
    is_busier = (record.peak_kv_usage or 0) > (stored.peak_kv_usage or 0)
    return fell_later or (is_busier and record.outcome is stored.outcome)
