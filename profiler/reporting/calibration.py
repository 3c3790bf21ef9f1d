"""What `kvscope calibrate` prints."""

from profiler.analysis.calibrate import Calibrated, Error
from profiler.core.figures import LABELS
from profiler.reporting.layout import Section
from profiler.reporting.text import UNKNOWN

_STAGES = {"before": "before", "after": "after", "held_out": "held out"}
_MOST_SETUPS_NAMED = 3


def calibration_sections(result: Calibrated) -> list[Section]:
    explanation = "held out: each model is predicted with constants fitted to the other models."
    if not result.held_out:
        explanation = "`after` is optimistic. Add runs of a second model to get a held-out error."
    errors = Section(
        "Error: median / 90th percentile",
        header=["figure", "runs", *_STAGES.values()],
        rows=[
            [
                LABELS[figure],
                str(stages["after"].runs),
                *(_show(stages.get(name)) for name in _STAGES),
            ]
            for figure, stages in result.errors.items()
        ],
        lines=[explanation],
        text_columns=frozenset({0}),
    )
    undetermined = Section(
        "These runs cannot determine these constants, so the nearest calibrated value is kept",
        header=["constant", "for", "runs needed"],
        rows=[[each.name, _some(each.setups), each.needs] for each in result.undetermined],
        text_columns=frozenset({0, 1, 2}),
    )
    return [errors, undetermined] if result.undetermined else [errors]


def _show(error: Error | None) -> str:
    return UNKNOWN if error is None else f"{error.median:.2%} / {error.p90:.2%}"


def _some(setups: tuple[str, ...]) -> str:
    more = len(setups) - _MOST_SETUPS_NAMED
    return ", ".join(setups[:_MOST_SETUPS_NAMED]) + (f" and {more} more" if more > 0 else "")
