"""Reads stored records and evidence."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from profiler.core.errors import InputError
from profiler.core.evidence import Evidence
from profiler.core.files import read_whole
from profiler.core.record import Record
from profiler.core.record_redaction import without_secrets
from profiler.core.request import Request, parse_request
from profiler.engines.registry import ENGINES
from profiler.store.migrations import EVIDENCE, RECORD, REQUEST, FileFormat, Json
from profiler.store.results import RECORD_FILE, RunFolder
from profiler.store.workloads import INNER_FOLDERS

_Stored = TypeVar("_Stored", Record, Evidence)
_BEYOND_ANY_FIGURE = 1e100


class Found(NamedTuple):
    record: Record
    group: str
    """The results folder or the file that it came from."""
    folder: RunFolder | None = None
    """Where its evidence is."""


def read_record(path: Path) -> Record:
    return parse_record(_read_json(path), path)


def parse_record(data: object, where: Path | str) -> Record:
    record = _parse(_migrated(data, where, RECORD), where, Record)
    if record.engine not in ENGINES:
        raise InputError(
            f"{where} names an unknown engine, {record.engine[:60]!r}. Upgrade kvscope."
        )
    for figures in filter(None, (record.observed, record.predicted, record.simulated)):
        for name, value in figures.known().items():
            if not abs(value) < _BEYOND_ANY_FIGURE:
                raise _damaged(where, f"{name} is not a possible figure")
    return without_secrets(record)  # an earlier release hid less


def read_evidence(path: Path) -> Evidence:
    return _parse(_migrated(_read_json(path), path, EVIDENCE), path, Evidence)


def read_stored_request(path: Path) -> Request:
    data = _migrated(_read_json(path), path, REQUEST)
    del data["schema_version"]
    try:
        return parse_request(data, ENGINES)
    except InputError as error:
        raise _damaged(path, str(error).rstrip(".")) from error


def read_records(sources: Iterable[Path]) -> tuple[list[Record], list[str]]:
    """The records under `sources` in the order measured, and a message for each damaged one."""
    found, problems = read_files(path for source in sources for path in record_files(source))
    if not found:
        raise InputError("\n".join([*problems, "No record could be read."]))
    return [each.record for each in found], problems


def read_files(paths: Iterable[Path]) -> tuple[list[Found], list[str]]:
    """Like `read_records`, for the files of `record_files`."""
    found, problems = [], []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            found.append(Found(read_record(path), str(path.parent.parent), RunFolder(path.parent)))
        except InputError as error:
            problems.append(str(error))
    return sorted(found, key=_place_in_time), problems


def _place_in_time(found: Found) -> tuple[float, str, int, str]:
    """vLLM's log has no year, so imported start-ups keep the order of their files."""
    record = found.record
    log, _, number = (record.origin or "").rpartition("#")
    return record.started_at.timestamp() if record.started_at else 0, log, len(number), number


def record_files(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source} does not exist. Give the folder that `kvscope run` wrote.")
    found = sorted(_walk(source))
    if not found:
        raise InputError(
            f"{source} holds no finished run. Give the folder that `kvscope run` wrote."
        )
    return found


def holds_runs(folder: Path) -> bool:
    return next(_walk(folder), None) is not None


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back, or to the same results
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(".")]
        # A run whose record was lost in a copy is damaged, and must not just go missing.
        if RECORD_FILE in files or {"evidence.json", "engine.log"} <= set(files):
            yield Path(parent, RECORD_FILE)
            folders[:] = [name for name in folders if name not in INNER_FOLDERS]


def _read_json(path: Path) -> object:
    try:
        return json.loads(read_whole(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON ({error})") from error


def _migrated(data: object, path: Path | str, file_format: FileFormat) -> Json:
    try:
        return file_format.migrate(data, path)
    except ValueError as error:
        raise _damaged(path, str(error)) from error


def _parse(data: Json, path: Path | str, kind: type[_Stored]) -> _Stored:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def _damaged(path: Path | str, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Run or import it again to replace it.")
