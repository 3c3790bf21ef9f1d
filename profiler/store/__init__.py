"""The results folder: one folder of evidence and one record per run."""

from profiler.store.reading import (
    read_evidence,
    read_record,
    read_records,
    read_stored_request,
    record_files,
)
from profiler.store.results import ResultsFolder, RunFolder, is_stored_file

__all__ = [
    "ResultsFolder",
    "RunFolder",
    "is_stored_file",
    "read_evidence",
    "read_record",
    "read_records",
    "read_stored_request",
    "record_files",
]
