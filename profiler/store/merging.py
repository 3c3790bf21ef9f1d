"""Moves runs from one results folder into another."""

from contextlib import suppress
from pathlib import Path

from profiler.core.errors import InputError
from profiler.core.record import Record
from profiler.store.earlier_builds import are_other_builds, keep_earlier
from profiler.store.reading import read_record
from profiler.store.results import RECORD_FILE, ResultsFolder


def merge_runs(source: Path, results: ResultsFolder) -> int:
    """Return how many were moved. A run that ended in an error does not replace a result."""
    moved = 0
    for path in sorted(source.glob(f"*/{RECORD_FILE}")):
        with results.claim(path.parent.name) as draft:
            new, old = _read(path), _read(results.finished(path.parent.name).record)
            if draft and new and old and old.is_final and are_other_builds(new, old):
                keep_earlier(results, old, new)
                old = None
            if draft and _replaces(new, old):
                draft.empty()
                path.parent.replace(draft.path)
                results.publish(draft)
                moved += 1
    return moved


def _read(path: Path) -> Record | None:
    with suppress(InputError):
        return read_record(path)
    return None


def _replaces(new: Record | None, old: Record | None) -> bool:
    """A damaged record is moved if there is no other, so that reports name it."""
    return old is None or (new is not None and new != old and new.is_final >= old.is_final)
