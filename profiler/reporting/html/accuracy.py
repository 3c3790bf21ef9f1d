"""Observed against predicted, and against the two rules of thumb."""

from collections.abc import Sequence
from statistics import median

from profiler.analysis.compare.pairing import did_start
from profiler.core.figures import FIGURE_NAMES, LABELS
from profiler.core.units import format_bytes
from profiler.reporting.frame import baseline_errors, observed_need_bytes, relative_error
from profiler.reporting.html.parts import (
    PALETTE,
    Chart,
    Panel,
    Run,
    Unit,
    axis,
    distinct_points,
    scale_for,
)
from profiler.reporting.layout import Section
from profiler.reporting.text import show_error

ESTIMATORS = {
    "parameter_rule_bytes": ("parameters × 1.2", PALETTE[1]),
    "kv_rule_bytes": ("(weights + KV) × 1.05", PALETTE[3]),
    "model_bytes": ("our model", PALETTE[0]),
}
_ERROR_AXIS = axis("error", ticksuffix="%", autorangeoptions={"include": [-1, 1]}, zerolinewidth=2)


def errors_of(runs: Sequence[Run], figure: str) -> list[tuple[Run, float]]:
    return [
        (run, error)
        for run in runs
        if (predicted := run.record.predicted) and did_start(run.record)
        if (observed := getattr(run.record.observed, figure))
        if (error := relative_error(observed, getattr(predicted, figure))) is not None
    ]


def accuracy_panel(runs: Sequence[Run]) -> Panel:
    title = "Observed against predicted"
    errors = {LABELS[name]: [error for _, error in errors_of(runs, name)] for name in FIGURE_NAMES}
    if not any(errors.values()):
        why = "No run that started has a prediction. A log may need --gpu and --model on import."
        if all(run.record.is_simulated for run in runs):
            why = "Every run was simulated, so nothing was observed."
        return Panel("accuracy", title, why)
    started = (run for run in runs if did_start(run.record))
    needs = [(run, found) for run in started if (found := baseline_errors(run.record))]
    errors |= {
        f"one request, by {label}": [found[name] or 0 for _, found in needs]
        for name, (label, _) in reversed(ESTIMATORS.items())
    }
    table = Section(
        "",
        header=["figure", "runs", "median error", "worst"],
        rows=[
            [label, f"{len(found):,}", show_size(median(map(abs, found))), show_error(worst)]
            for label, found in errors.items()
            if found
            for worst in [max(found, key=abs)]
        ],
        text_columns=frozenset({0}),
    )
    charts = [chart for chart in (_tokens(runs), _needs(needs)) if chart.data[0]["x"]]
    lead = (
        "The error is (predicted − observed) ÷ observed. The rules of thumb give the memory for "
        "one request of full length, on all devices together; below zero, they underestimate it."
    )
    return Panel("accuracy", title, lead, charts, sections=[table])


def show_size(error: float) -> str:
    return show_error(error).removeprefix("+")


def _tokens(runs: Sequence[Run]) -> Chart:
    rows = [
        (tokens, round(100 * error, 4), f"{run.title}: {tokens:,} tokens, {show_error(error)}")
        for run, error in errors_of(runs, "kv_cache_tokens")
        for tokens in [run.record.observed.kv_cache_tokens or 0]
    ]
    layout = {
        "xaxis": axis("observed KV tokens", **scale_for(row[0] for row in rows)),
        "yaxis": _ERROR_AXIS,
        "showlegend": True,
    }
    return Chart("KV tokens", [distinct_points("our model", PALETTE[0], rows)], layout)


def _needs(needs: Sequence[tuple[Run, dict[str, float | None]]]) -> Chart:
    sizes = [observed_need_bytes(run.record) or 0 for run, _ in needs]
    unit = Unit.fitting(sizes)
    traces = [
        distinct_points(
            label,
            colour,
            [
                (
                    unit.of(size),
                    round(100 * (found[name] or 0), 3),
                    f"{run.title}: {format_bytes(size)}; {label} {show_error(found[name])}",
                )
                for (run, found), size in zip(needs, sizes, strict=True)
            ],
        )
        for name, (label, colour) in ESTIMATORS.items()
    ]
    layout = {
        "xaxis": axis(f"observed {unit.name}", **scale_for(sizes)),
        "yaxis": _ERROR_AXIS,
    }
    return Chart("Memory for one full-length request", traces, layout)
