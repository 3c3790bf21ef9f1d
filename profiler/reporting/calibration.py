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
    return [Section(_verdict(result)), errors, *([undetermined] if result.undetermined else [])]


def _verdict(result: Calibrated) -> str:
    figure = (
        "kv_cache_tokens" if "kv_cache_tokens" in result.errors else next(iter(result.errors), "")
    )
    stages = result.errors.get(figure, {})
    before, held_out = stages.get("before"), stages.get("held_out")
    if not (after := held_out or stages.get("after")):
        return "The constants are fitted, but these runs have no figure to check them with."
    change = f"from {before.median:.2%} to" if before else "to"
    where = "on models that were held out" if held_out else "on the runs that were fitted"
    return f"The median error of the {LABELS[figure]} goes {change} {after.median:.2%}, {where}."


def _show(error: Error | None) -> str:
    return UNKNOWN if error is None else f"{error.median:.2%} / {error.p90:.2%}"


def _some(setups: tuple[str, ...]) -> str:
    more = len(setups) - _MOST_SETUPS_NAMED
    return ", ".join(setups[:_MOST_SETUPS_NAMED]) + (f" and {more} more" if more > 0 else "")
