"""The request and the model config behind a record: storing them, and loading them again."""

import json
from collections.abc import Mapping

from profiler.architecture import Config, load_config
from profiler.core.evidence import Evidence
from profiler.core.files import write_atomically
from profiler.core.readings import Deployment
from profiler.core.record import Record
from profiler.core.request import Request
from profiler.estimate.prediction import request_of_run
from profiler.store import (
    ResultsFolder,
    RunFolder,
    read_evidence,
    read_stored_request,
)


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
        if deployment.config:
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
