"""Results that were stored in a released format must open, whole, for good."""

import json

import pytest

from profiler.records.interpret import interpret
from profiler.store import RunFolder, read_evidence, read_record
from tests.support.cli import ROOT

FOLDERS = [RunFolder(path.parent) for path in sorted(ROOT.glob("results/*/*/record.json"))]


def cut_to(stored, read):
    """`read` without the fields, at any depth, that were added after `stored` was written."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return {name: cut_to(stored[name], value) for name, value in read.items() if name in stored}
    if isinstance(stored, list) and isinstance(read, list):
        return [cut_to(*pair) for pair in zip(stored, read, strict=True)]
    return read


def test_there_are_stored_results():
    assert len(FOLDERS) >= 4


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.path.name)
def test_every_stored_field_is_read(folder):
    for path, read in ((folder.record, read_record), (folder.evidence, read_evidence)):
        stored = json.loads(path.read_text())
        assert cut_to(stored, read(path).model_dump(mode="json")) == stored


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.path.name)
def test_real_evidence_gives_the_stored_figures(folder):
    stored, rebuilt = read_record(folder.record), interpret(folder)
    for name in ("outcome", "observed", "predicted", "sources", "phases"):
        assert getattr(rebuilt, name) == getattr(stored, name)
    for now, then in zip(rebuilt.workload_results, stored.workload_results, strict=True):
        known = then.model_fields_set  # the release stored no timeline, for one
        assert now.model_dump(include=known) == then.model_dump(include=known)
