"""The request and the model config behind a record: storing them, and loading them again."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from profiler.architecture import Config, load_config
from profiler.core.errors import InputError
from profiler.core.evidence import Evidence
from profiler.core.files import write_atomically
from profiler.core.readings import Deployment
from profiler.core.record import MeasuredStart, Record
from profiler.core.request import Request
from profiler.estimate.prediction import request_of_run
from profiler.records.measurement_file import read_measurements, start_of_measurement
from profiler.store import (
    ResultsFolder,
    RunFolder,
    read_evidence,
    read_record,
    read_stored_request,
    record_files,
)
from profiler.store.results import RECORD_FILE


def store_record(
    results: ResultsFolder, record: Record, deployment: Deployment, files: Mapping[str, str]
) -> None:
    """Store the record of a log or a live server, with its evidence `files` by name."""
    results.create()
    with results.claim(record.id) as draft:
        if draft is None:  # another kvscope process is storing the same record
            return
        draft.empty()
        for name, content in files.items():
            write_atomically(draft.path / name, content)
        if record.prediction and (request := deployment.request):
            content = json.dumps(dict(request) | {"settings": request.settings.given()}, indent=2)
            write_atomically(draft.request, content)
            write_atomically(draft.model_config, json.dumps(deployment.config, indent=2))
        draft.write_record(record)
        results.publish(draft)


def load_request(folder: RunFolder, record: Record) -> Request | None:
    """Return the request behind a stored record of any origin, or None if the folder lacks it."""
    if folder.evidence.exists():
        evidence = read_evidence(folder.evidence)
        return request_of_evidence(evidence, record.engine_version, record.compile_cache)
    return read_stored_request(folder.request) if folder.request.exists() else None


def request_of_evidence(
    evidence: Evidence, version: str | None, compile_cache: str | None
) -> Request:
    """`version` and `compile_cache` are those that the engine reported."""
    spec, launched = evidence.spec, evidence.launched_settings
    return request_of_run(spec, launched, version, evidence.machine, evidence.env, compile_cache)


def load_stored_config(folder: RunFolder) -> Config | None:
    return load_config(str(folder.model_config)) if folder.model_config.exists() else None


def load_measured_starts(paths: Iterable[Path]) -> Iterator[MeasuredStart | str]:
    """Yield the starts in results folders and measurement files, for `calibrate`.

    In place of a stored start that cannot be used, it yields the reason, as the end of a sentence.
    """
    for path in dict.fromkeys(paths):
        if path.is_dir() or path.name == RECORD_FILE or not path.exists():
            yield from (_stored_start(RunFolder(file.parent)) for file in record_files(path))
            continue
        for row in read_measurements(path):
            if isinstance(row, InputError):
                raise row
            yield start_of_measurement(row)


def _stored_start(folder: RunFolder) -> MeasuredStart | str:
    record = read_record(folder.record)
    if record.is_simulated:
        return "it was simulated, and constants are fitted only to measurements."
    if record.was_shared:
        return "another process was using the GPU."
    request = load_request(folder, record)
    if request is None:
        if record.made_by == "run":
            return "its evidence.json is missing."
        return f"it has no prediction; {record.made_by} it again with --model and --gpu."
    if record.assumed_settings:
        return (
            f"it does not show {', '.join(record.assumed_settings)}; {record.made_by} it "
            "again, and supply that with --set, --gpu, --model or --engine-version."
        )
    limiting = next((each for each in record.ranks if each.rank == record.limiting_rank), None)
    figures = (limiting or record.observed).known()
    return MeasuredStart(record, request, load_stored_config(folder), figures)
