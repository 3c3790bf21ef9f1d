"""Fit the memory model's constants to measurements."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from profiler.analysis.calibrate import Calibrated
from profiler.analysis.calibrate import calibrate as fit_and_check
from profiler.analysis.calibrate.dataset import build_dataset
from profiler.api.arguments import OnMessage, ignore
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.core.units import counted
from profiler.estimate.calibration_file import calibration_text, is_calibration, load_calibration
from profiler.records.load import load_measured_starts


class CalibrationResult(NamedTuple):
    fit: Calibrated
    summary: dict[str, Any]
    """The numbers of runs and models, and the errors, as the calibration file states them."""


def calibrate(
    sources: Sequence[Path],
    out: Path,
    *,
    from_scratch: bool = False,
    on_message: OnMessage = ignore,
) -> CalibrationResult:
    """Fit the constants to results folders or measurement files, and write them to `out`."""
    if not out.parent.is_dir() or (out.exists() and not is_calibration(out)):
        raise InputError(
            f"Cannot write the calibration to {out}. Give --out a new file, or an earlier "
            "calibration, in a folder that exists."
        )
    found = build_dataset(load_measured_starts(sources))
    for reason, count in found.left_out.items():
        on_message(f"Left out {counted(count, 'run')}: {reason}")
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
    return CalibrationResult(fit, summary)
