"""Keeps a run's result when the same run is measured on another build.

A run's id says what was asked for, so the newest build's result has it. An earlier build's result
gets an id of its own, and reports show both. Two results that a report could not tell apart would
pass for repeats, so the older of those goes into a hidden folder.
"""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from profiler.core.build import digest_of
from profiler.core.files import read_whole, write_atomically
from profiler.core.record import Record
from profiler.store.results import ResultsFolder, RunFolder

HIDDEN_FOLDER = ".earlier"


def are_other_builds(one: Record, other: Record) -> bool:
    """What only one of them shows may well be the same."""
    builds = (one.engine_build, other.engine_build)
    fingerprints = {build.fingerprint for build in builds if build}
    packages = (one.versions.keys() & other.versions.keys()) - {"kvscope"}
    return len(fingerprints) > 1 or any(one.versions[n] != other.versions[n] for n in packages)


def keep_earlier(results: ResultsFolder, earlier: Record, record: Record) -> Path:
    """Move `earlier` out of the way of another build's `record`. Returns where it is now."""
    if earlier.build_name == record.build_name:
        return hide(results, earlier.id)
    own_id = _own_id(earlier)
    hide(results, own_id)
    kept = RunFolder(results.finished(earlier.id).path.rename(results.finished(own_id).path))
    kept.write_record(earlier.model_copy(update={"id": own_id}))
    with suppress(OSError, ValueError):  # the record stands without its evidence
        evidence = json.loads(read_whole(kept.evidence))
        write_atomically(kept.evidence, json.dumps(evidence | {"id": own_id}, indent=2))
    return kept.path


def hide_kept_result(results: ResultsFolder, record: Record) -> None:
    """Where the engine was changed back, the new `record` takes over from the one that was kept."""
    hide(results, _own_id(record))


def hide(results: ResultsFolder, run_id: str) -> Path:
    """Take a run out of the reports, if it is there, and keep its files."""
    path = results.finished(run_id).path
    if not path.exists():
        return path
    hidden = results.path / HIDDEN_FOLDER
    hidden.mkdir(exist_ok=True)
    return path.replace(mkdtemp(prefix=f"{run_id}-", dir=hidden))


def _own_id(record: Record) -> str:
    return digest_of(record.id, str(record.build_name))
