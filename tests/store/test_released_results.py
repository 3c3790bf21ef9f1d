"""Results that were stored in a released format must open, whole, for good."""

import json

import pytest

from profiler.runner.interpret import interpret
from profiler.store import RunFolder, read_evidence, read_record
from tests.support.cli import ROOT

FOLDERS = [RunFolder(path.parent) for path in sorted(ROOT.glob("results/*/*/record.json"))]


def test_there_are_stored_results():
    assert len(FOLDERS) >= 4


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.path.name)
def test_every_stored_field_is_read(folder):
    for path, read in ((folder.record, read_record), (folder.evidence, read_evidence)):
        assert read(path).model_dump(mode="json").items() >= json.loads(path.read_text()).items()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.path.name)
def test_real_evidence_gives_the_stored_figures(folder):
    stored, rebuilt = read_record(folder.record), interpret(folder)
    for name in ("outcome", "observed", "predicted", "sources", "phases", "workload_result"):
        assert getattr(rebuilt, name) == getattr(stored, name)
