"""Turns logs that already exist into records. It needs no engine, GPU or network."""

from profiler.runner.logs.files import LogFile, find_logs
from profiler.runner.logs.importer import import_log

__all__ = ["LogFile", "find_logs", "import_log"]
