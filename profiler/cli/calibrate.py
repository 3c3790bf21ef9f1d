"""`kvscope calibrate`."""

from dataclasses import asdict
from pathlib import Path

import click

from profiler.cli.output import PATH, json_option, print_json, say, terminal_width
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.core.units import counted


@click.command()
@click.argument("sources", type=PATH, nargs=-1, required=True, metavar="SOURCE...")
@click.option("--out", type=PATH, required=True, metavar="FILE", help="Where the constants go.")
@click.option("--from-scratch", is_flag=True, help="Lean on none of the shipped constants.")
@json_option
def calibrate(sources: tuple[Path, ...], out: Path, from_scratch: bool, as_json: bool) -> None:
    """Fit the model's constants to results folders or measurement files."""
    from profiler.analysis.calibrate import calibrate as fit_and_check
    from profiler.analysis.sources import read_sources
    from profiler.core.constants import Calibration
    from profiler.estimate.calibration_file import (
        calibration_text,
        is_calibration,
        load_calibration,
    )
    from profiler.report.calibration import calibration_sections
    from profiler.report.layout import to_text

    if not out.parent.is_dir() or (out.exists() and not is_calibration(out)):
        raise InputError(
            f"Cannot write the calibration to {out}. Give --out a new file, or an earlier "
            "calibration, in a folder that exists."
        )
    found = read_sources(sources)
    for reason, count in found.left_out.items():
        say(f"Left out {counted(count, 'run')}: {reason}")
    result = fit_and_check(
        found.observations, Calibration() if from_scratch else load_calibration()
    )
    summary = {
        "runs": len(found.observations),
        "models": len({each.shape for each in found.observations}),
        "errors": {
            figure: {stage: asdict(error) for stage, error in stages.items()}
            for figure, stages in result.errors.items()
        },
    }
    write_atomically(out, calibration_text(result.calibration, summary))
    if as_json:
        print_json(summary | {"undetermined": [asdict(each) for each in result.undetermined]})
    else:
        print(to_text(calibration_sections(result), terminal_width()))
    say(f"Wrote {out}. Use it with --calibration {out}")
