"""Fit the memory model's constants to measurements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from profiler.analysis.calibrate import Calibrated
from profiler.analysis.calibrate import calibrate as fit_and_check
from profiler.analysis.calibrate.dataset import Dataset, build_dataset
from profiler.api.arguments import OnMessage, ignore
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.core.value_types import choose
from profiler.estimate.calibration_file import calibration_text, is_calibration, load_calibration
from profiler.hardware import find_gpu
from profiler.records.infer import Overrides
from profiler.records.measured_starts import AnyStart, Gaps, load_measured_starts, start_of_record
from profiler.runner.sources import is_results_or_measurements, load_sources


class CalibrationResult(NamedTuple):
    fit: Calibrated
    summary: dict[str, Any]
    """The numbers of runs and models, and the errors, as the calibration file states them."""
    dataset: Dataset


def calibrate(
    sources: Sequence[Path],
    out: Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    compile_cache: str | None = None,
    fetch_configs: bool = False,
    from_scratch: bool = False,
    on_message: OnMessage = ignore,
) -> CalibrationResult:
    """Fit the constants to results folders, logs or measurement files, and write them to `out`.

    `overrides` are the hints of `import_logs`. They fill only what a log does not show.
    """
    if not out.parent.is_dir() or (out.exists() and not is_calibration(out)):
        raise InputError(
            f"Cannot write the calibration to {out}. Give --out a new file, or an earlier "
            "calibration, in a folder that exists."
        )
    try:
        cache = None if compile_cache is None else choose(compile_cache, ("cold", "warm"))
    except ValueError as error:
        raise InputError(f"--compile-cache: {error}") from error
    gaps = Gaps(Overrides.parse(**overrides or {}), cache, fetch_configs)
    if gpu := gaps.overrides.gpu:
        try:
            find_gpu(gpu)
        except InputError as error:
            on_message(f"--gpu applies only to logs that show their total memory. {error}")
    found = build_dataset(_starts(sources, gaps, on_message))
    for message in found.messages():
        on_message(message)
    fit = fit_and_check(found.observations, Calibration() if from_scratch else load_calibration())
    summary = {
        "runs": len(found.observations),
        "models": len({each.shape for each in found.observations}),
        "errors": {
            figure: {stage: asdict(error) for stage, error in stages.items()}
            for figure, stages in fit.errors.items()
        },
    }
    write_atomically(out, calibration_text(fit.calibration, summary))
    return CalibrationResult(fit, summary, found)


def _starts(sources: Sequence[Path], gaps: Gaps, on_message: OnMessage) -> Iterator[AnyStart]:
    for source in dict.fromkeys(sources):
        if is_results_or_measurements(source):
            yield from load_measured_starts([source], gaps)
            continue
        try:
            logs = load_sources([source])
        except InputError:
            if source.suffix != ".jsonl" or not source.is_file():
                raise
            yield from load_measured_starts([source], gaps)  # which names the line at fault
            continue
        for problem in logs.damage:
            on_message(problem)
        yield from (start_of_record(record, None, gaps) for record in logs.records)
