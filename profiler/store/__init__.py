"""The results folder: one folder of evidence and one record per run."""

from profiler.store.earlier_builds import are_other_builds, hide, hide_kept_result, keep_earlier
from profiler.store.merging import merge_runs
from profiler.store.reading import (
    Found,
    holds_runs,
    parse_record,
    read_evidence,
    read_files,
    read_record,
    read_records,
    read_stored_request,
    record_files,
)
from profiler.store.results import ResultsFolder, RunFolder, is_stored_file

__all__ = [
    "Found",
    "ResultsFolder",
    "RunFolder",
    "are_other_builds",
    "hide",
    "hide_kept_result",
    "holds_runs",
    "is_stored_file",
    "keep_earlier",
    "merge_runs",
    "parse_record",
    "read_evidence",
    "read_files",
    "read_record",
    "read_records",
    "read_stored_request",
    "record_files",
]
