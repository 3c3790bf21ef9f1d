"""Make records of servers that kvscope did not start: from their logs, or while they run."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from profiler.api.arguments import OnMessage, gpu_list, ignore, optional_path, path_list
from profiler.core.errors import InputError
from profiler.core.record import Moment, Record
from profiler.records.infer import Overrides
from profiler.runner.logs import find_logs, import_log
from profiler.store import ResultsFolder


@dataclass
class ImportCounts:
    files: int
    failed_files: int = 0
    """Files that were given by name, not found in a folder, and gave no record."""
    records: int = 0
    new_records: int = 0


def import_logs(
    *logs: str | Path | Iterable[str | Path], out: str | Path | None = None, **hints: Any
) -> list[Record]:
    """Return a record for each start-up in the logs, as `kvscope import` does.

    The hints supply what a log does not show: `gpu`, `model`, `engine`, `engine_version`,
    `settings` and `calibration`. Among several files, one with no start-up gives a warning.
    """
    from profiler.api.reports import Records

    records = Records()
    skipped: list[str] = []
    import_files(path_list(logs), optional_path(out), hints, records.append, skipped.append)
    for reason in skipped:
        warnings.warn(reason, stacklevel=2)
    return records


def import_files(
    logs: Iterable[Path],
    out: Path | None,
    overrides: Mapping[str, Any],
    on_record: Callable[[Record], None],
    on_skip: OnMessage,
) -> ImportCounts:
    """Pass on each record as soon as it is read, so that a huge log needs little memory."""
    files, given = find_logs(logs), Overrides.parse(**overrides)
    results = ResultsFolder(out) if out else None
    counts = ImportCounts(len(files))
    for log in files:
        try:
            for record, is_new in import_log(log, results, given):
                counts.records += 1
                counts.new_records += is_new
                on_record(record)
        except InputError as error:
            if len(files) == 1:
                raise
            counts.failed_files += log.was_named
            on_skip(str(error))
    return counts


def attach(
    url: str,
    out: str | Path | None = None,
    *,
    duration_s: float = 30,
    interval_s: float = 1,
    gpus: int | str | Iterable[int | str] | None = None,
    api_key_env: str | None = None,
    **hints: Any,
) -> Record:
    """Watch a running server, as `kvscope attach` does. The hints are those of `import_logs`."""
    record, was_interrupted = watch_server(
        url,
        optional_path(out),
        hints,
        duration_s=duration_s,
        interval_s=interval_s,
        gpus=gpu_list(gpus),
        api_key_env=api_key_env,
    )
    if was_interrupted:
        raise KeyboardInterrupt
    return record


def watch_server(
    url: str,
    out: Path | None,
    overrides: Mapping[str, Any],
    *,
    duration_s: float,
    interval_s: float,
    gpus: str | None,
    api_key_env: str | None,
    on_reading: Callable[[Moment], None] = ignore,
) -> tuple[Record, bool]:
    """Return the record, and whether Ctrl-C ended the watch early."""
    from profiler.runner import attach as attaching  # importing a log does not need httpx

    options = attaching.AttachOptions(url, duration_s, interval_s, gpus, api_key_env)
    results = ResultsFolder(out) if out else None
    return attaching.attach(options, Overrides.parse(**overrides), results, on_reading)
