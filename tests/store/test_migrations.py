"""Each reader migrates its files. The tests pretend that a later release changed the format."""

import json
import shutil

import pytest

from profiler.core.errors import InputError
from profiler.estimate import load_calibration
from profiler.store import read_evidence, read_record, read_stored_request
from profiler.store.migrations import FileFormat
from tests.support.cli import ROOT

RELEASE = ROOT / "tests/compat/f51d02b"
READERS = {
    "record.json": (read_record, "profiler.store.reading.RECORD", "engine"),
    "evidence.json": (read_evidence, "profiler.store.reading.EVIDENCE", "spec"),
    "request.json": (read_stored_request, "profiler.store.reading.REQUEST", "model"),
    "calibration.json": (
        lambda path: load_calibration(path).constants,
        "profiler.store.migrations.CALIBRATION",
        "constants",
    ),
}


def renaming(old, new):
    def migration(data):
        data[new] = data.pop(old)
        return data

    return migration


@pytest.fixture(params=READERS)
def file(request, tmp_path):
    return shutil.copyfile(min(RELEASE.rglob(request.param)), tmp_path / request.param)


def rewrite(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def test_migrations_run_in_order_from_the_files_version():
    file_format = FileFormat(4, {3: renaming("b", "c"), 1: renaming("a", "b")})
    for stored in ({"schema_version": 1, "a": 7}, {"schema_version": 2, "b": 7}):
        assert file_format.migrate(stored, "file") == {"schema_version": 4, "c": 7}


def test_a_reader_migrates_an_older_file(file, monkeypatch):
    read, file_format, key = READERS[file.name]
    expected = read(file)
    rewrite(file, renaming(key, "old_name"))
    with pytest.raises(InputError):
        read(file)
    monkeypatch.setattr(file_format, FileFormat(2, {1: renaming("old_name", key)}, 1))
    if hasattr(expected, "schema_version"):
        expected = expected.model_copy(update={"schema_version": 2})
    assert read(file) == expected


def test_a_file_that_a_migration_cannot_read_is_damaged(file, monkeypatch):
    read, file_format, key = READERS[file.name]
    monkeypatch.setattr(file_format, FileFormat(2, {1: renaming("absent", key)}, 1))
    with pytest.raises(InputError, match="is damaged: it does not follow format 1"):
        read(file)


@pytest.mark.parametrize(
    ("version", "message"),
    [(99, "has format 99.*Upgrade kvscope"), ("1", "is damaged"), (0, "is damaged")],
)
def test_a_newer_or_impossible_version_is_refused(file, version, message):
    rewrite(file, lambda data: data | {"schema_version": version})
    with pytest.raises(InputError, match=message):
        READERS[file.name][0](file)


def test_a_version_written_with_a_decimal_point_is_read(file):
    read = READERS[file.name][0]
    expected = read(file)
    rewrite(file, lambda data: data | {"schema_version": 1.0})
    assert read(file) == expected
