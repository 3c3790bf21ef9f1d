"""kvscope from Python. `import profiler` offers these functions."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler import estimate
from profiler.core.constants import Calibration
from profiler.core.errors import InputError
from profiler.core.prediction import Prediction

if TYPE_CHECKING:
    import pandas as pd

    from profiler.core.record import Record
    from profiler.store import ResultsFolder

_Place = str | Path


def load_records(*sources: _Place | Iterable[_Place]) -> "list[Record]":
    """The records in results folders. A damaged one is skipped with a warning."""
    from profiler.store import read_records

    records, problems = read_records(Path(place).expanduser() for place in _flat(sources))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return records


def load_results(*sources: _Place | Iterable[_Place]) -> "pd.DataFrame":
    """One row per run, with observed, predicted and error for every figure."""
    from profiler.report.frame import run_frame

    return run_frame(load_records(*sources))


def run(
    scenario: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    gpus: int | str | Iterable[int | str] | None = None,
    jobs: int | None = None,
    force: bool = False,
    calibration: str | Path | None = None,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Measure a scenario, given as a file or a mapping, as `kvscope run` does."""
    from profiler.capture.devices import find_machine
    from profiler.report.frame import run_frame
    from profiler.report.live import live_progress
    from profiler.runner.plan import plan_sweep
    from profiler.runner.sweep import default_results_path, run_sweep
    from profiler.scenario import load_scenario, scenario_from_dict
    from profiler.store import ResultsFolder

    if isinstance(scenario, Mapping):
        loaded = scenario_from_dict(scenario, Path.cwd())
    else:
        loaded = load_scenario(Path(scenario).expanduser())
    plan = plan_sweep(loaded, find_machine(_gpu_list(gpus)), _calibration(calibration))
    results = ResultsFolder(Path(out).expanduser() if out else default_results_path(loaded))
    with live_progress(quiet) as progress:
        return run_frame(list(run_sweep(plan, results, progress, force, jobs)))


def import_logs(
    *logs: _Place | Iterable[_Place], out: _Place | None = None, **hints: Any
) -> "list[Record]":
    """A record for each start-up, as from `kvscope import`.

    The hints are `gpu`, `model`, `engine`, `engine_version`, `settings` and `calibration`. Of
    several files, one that gives nothing is skipped with a warning.
    """
    from profiler.runner.importing import find_logs, import_log
    from profiler.runner.subject import Hints

    files = find_logs(Path(place).expanduser() for place in _flat(logs))
    given, results = Hints.parse(**hints), _results(out)
    records: list[Record] = []
    for log in files:
        try:
            records += (each.record for each in import_log(log, results, given))
        except InputError as error:
            if len(files) == 1:
                raise
            warnings.warn(str(error), stacklevel=2)
    return records


def attach(
    url: str,
    out: _Place | None = None,
    *,
    duration_s: float = 30,
    interval_s: float = 1,
    gpus: int | str | Iterable[int | str] | None = None,
    api_key_env: str | None = None,
    **hints: Any,
) -> "Record":
    """Watch a running server, as `kvscope attach` does. The hints are those of `import_logs`."""
    from profiler.runner import attach as attaching
    from profiler.runner.subject import Hints

    vigil = attaching.Vigil(url, duration_s, interval_s, _gpu_list(gpus), api_key_env)
    record, was_interrupted = attaching.attach(vigil, Hints.parse(**hints), _results(out))
    if was_interrupted:
        raise KeyboardInterrupt
    return record


def predict(
    model: str | Path,
    gpu: str,
    *,
    engine: str | None = None,
    engine_version: str | None = None,
    gpu_total_bytes: int | str | None = None,
    compile_cache: str | None = None,
    env: Mapping[str, str] | None = None,
    workload: Mapping[str, Any] | None = None,
    calibration: str | Path | None = None,
    **settings: Any,
) -> Prediction:
    """Predict one configuration. `gpu` may be `cpu`; settings have vLLM's argument names."""
    request = {
        "model": str(model),
        "gpu": gpu,
        "gpu_total_bytes": gpu_total_bytes,
        "engine": engine,
        "engine_version": engine_version,
        "compile_cache": compile_cache,
        "env": env or {},
        "workload": workload,
        "settings": settings,
    }
    return estimate.predict(estimate.read_request(request), calibration=_calibration(calibration))


def _calibration(path: _Place | None) -> Calibration | None:
    return estimate.load_calibration(Path(path).expanduser()) if path else None


def _results(out: _Place | None) -> "ResultsFolder | None":
    from profiler.store import ResultsFolder

    return ResultsFolder(Path(out).expanduser()) if out else None


def _gpu_list(gpus: int | str | Iterable[int | str] | None) -> str | None:
    return None if gpus is None else ",".join(map(str, _flat([gpus])))


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        yield from value if is_several else [value]
