"""Loads the records from the paths given to `report` and `compare`. Nothing is stored."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from profiler.analysis.compare.pairing import release_order
from profiler.core.build import is_version, whole_version
from profiler.core.errors import InputError
from profiler.core.files import read_json_lines
from profiler.core.record import Record
from profiler.core.value_types import Release, parse_as
from profiler.records.infer import Overrides
from profiler.records.measurement_file import read_measurements, start_of_measurement
from profiler.runner.logs import find_logs, import_log
from profiler.store import Found, holds_runs, parse_record, read_files, record_files
from profiler.store.results import RECORD_FILE

_HEAD_BYTES = 8192
_LOG_SUFFIXES = (".log", ".gz")
"""In a folder, only a file with one of these suffixes is reported if it gives no record."""
_OPENS_JSON = re.compile(r"[\s\[]*\{")
_WITH_VERSION = re.compile(r"(.+)@(v?\d[\w.+-]*)")


@dataclass
class Loaded:
    found: list[Found] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)

    @property
    def records(self) -> list[Record]:
        return [each.record for each in self.found]


def load_sources(sources: Iterable[Path], overrides: Overrides | None = None) -> Loaded:
    """Load results folders, logs, and files of records or of measurements.

    `SOURCE@VERSION` takes only that engine version from a source.
    """
    loaded, seen = Loaded(), set()
    for source in dict.fromkeys(sources):
        part = _read_selection(source, overrides or Overrides())
        loaded.damage += (each for each in part.damage if each not in loaded.damage)
        for each in part.found:  # a folder may be given beside one that holds it
            place = each.folder.path.resolve() if each.folder else object()
            if place not in seen:
                seen.add(place)
                loaded.found.append(each)
    return loaded


def _read_selection(source: Path, overrides: Overrides) -> Loaded:
    selection = None if source.exists() else _WITH_VERSION.fullmatch(str(source))
    if selection is None:
        return _read(source, overrides)
    whole = _read(Path(selection[1]), overrides)
    try:
        version = whole_version(Version(parse_as(Release, selection[2])))
    except ValueError as error:
        raise InputError(f"{source}: {error}.") from error
    found = [each for each in whole.found if each.record.engine_version == version]
    found = found or [
        each for each in whole.found if is_version(version, each.record.engine_version)
    ]
    if not found:
        versions = sorted({each.engine_version or "unknown" for each in whole.records})
        raise InputError(f"{selection[1]} has no run of {version}. It has {', '.join(versions)}.")
    return Loaded(found, whole.damage)


def _read(source: Path, overrides: Overrides) -> Loaded:
    if str(source) != "-" and not source.exists():
        raise InputError(f"{source} does not exist. Give a results folder or a log.")
    if source.name == RECORD_FILE or (source.is_dir() and holds_runs(source)):
        return Loaded(*read_files(record_files(source)))
    head = _json_head(source)
    if '"schema_version"' in head:
        items = _exported_records(source)
    elif '"request"' in head and '"observed"' in head:
        rows = read_measurements(source)
        items = (r if isinstance(r, InputError) else start_of_measurement(r).record for r in rows)
    else:
        return _read_logs(source, overrides)
    loaded = Loaded()
    for item in items:
        if isinstance(item, InputError):
            loaded.damage.append(str(item))
        else:
            loaded.found.append(Found(item, str(source)))
    return loaded


def is_results_or_measurements(source: Path) -> bool:
    if source.is_dir():
        return holds_runs(source)
    head = _json_head(source)
    if not head and source.suffix == ".jsonl":  # no log either, and its reader says what is wrong
        return True
    return source.name == RECORD_FILE or ('"observed"' in head and '"schema_version"' not in head)


def _json_head(source: Path) -> str:
    if not source.is_file():
        return ""
    with source.open("rb") as file:
        content = file.read(_HEAD_BYTES)
    head = content.decode(json.detect_encoding(content), "ignore")
    return head if _OPENS_JSON.match(head) else ""


def _exported_records(source: Path) -> Iterator[Record | InputError]:
    for number, row in read_json_lines(source):
        try:
            yield row if isinstance(row, InputError) else parse_record(row, f"{source}:{number}")
        except InputError as error:
            yield error


def _read_logs(source: Path, overrides: Overrides) -> Loaded:
    loaded = Loaded()
    is_folder = source.is_dir()
    try:
        logs = find_logs([source])
    except InputError:
        logs = []
    for log in logs:
        try:
            loaded.found += (
                Found(one.record, log.name) for one in import_log(log, None, overrides)
            )
        except InputError as error:
            if not is_folder:
                raise
            if log.path.suffix in _LOG_SUFFIXES and not log.damage:
                loaded.damage.append(str(error))
        loaded.damage += (f"{log.name}: {each}" for each in log.damage)
    if not loaded.found:
        raise InputError(
            f"{source} holds no finished run and no engine's log. Give the folder that "
            "`kvscope run` wrote."
        )
    return loaded


def load_sides(
    base: Path, new: Path | None, overrides: Overrides | None = None
) -> tuple[list[Record], list[Record], list[str]]:
    """Return the base records, the new records, and a message for each damaged one.

    Without `new`, the sides are the last two engine versions in `base`.
    """
    old = load_sources([base], overrides)
    if new is not None:
        now = load_sources([new], overrides)
        return old.records, now.records, list(dict.fromkeys([*old.damage, *now.damage]))
    # Builds of one version stay in the order in which they were measured.
    measured = dict.fromkeys(r.build_name for r in old.records if r.engine_version)
    builds = sorted(measured, key=lambda build: release_order(build.version))
    if len(builds) < 2:
        raise InputError(f"{base} has fewer than two engine versions. Give NEW as well.")
    before, after = ([r for r in old.records if r.build_name == b] for b in builds[-2:])
    return before, after, old.damage
