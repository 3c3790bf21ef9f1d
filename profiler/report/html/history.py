"""Each figure over versions or dates."""

from collections.abc import Sequence

from profiler.analysis.compare.history import History
from profiler.core.thresholds import CAPACITY
from profiler.report.change import name_of
from profiler.report.history import has_stepped, shown_figures, steps_of
from profiler.report.html.memory import COLOURS
from profiler.report.html.parts import GREY, PALETTE, Chart, Panel, Unit, View, axis, plain, points
from profiler.report.html.timeline import MOST_VIEWS
from profiler.report.text import LABELS, show_figure

_RING = {"symbol": "circle-open", "size": 17, "color": "#cf222e", "line": {"width": 2}}


def history_panel(histories: Sequence[History]) -> Panel:
    """Those that stepped come first."""
    if not histories:
        why = "It needs the same run on several engine versions, or in several result sets."
        return Panel("history", "History", why)
    views = [
        View(
            name_of(each.asked) + (" (stepped)" if has_stepped(each) else ""),
            [_chart(each, name) for name in shown_figures(each)],
            list(steps_of(each)) or ["No figure stepped."],
        )
        for each in histories[:MOST_VIEWS]
    ]
    lead = "A ring marks where a figure stepped by more than noise and rounding."
    if len(views) < len(histories):
        lead += f" {len(views)} of {len(histories):,} are here; `kvscope compare` lists all."
    return Panel("history", "History", lead, views=views)


def _chart(history: History, figure: str) -> Chart:
    values = [p.repeats.median(figure) if p.repeats.started else None for p in history.points]
    unit = Unit("tokens", 1) if figure == CAPACITY else Unit.fitting(values)
    rows = [
        (plain(point.label), unit.of(value), f"{point.label}: {show_figure(figure, value)}")
        for point, value in zip(history.points, values, strict=True)
    ]
    steps = [
        row for row, point in zip(rows, history.points, strict=True) if figure in point.stepped
    ]
    colour = PALETTE[2] if figure == CAPACITY else COLOURS.get(figure, GREY)
    traces = [
        points("", colour, rows, mode="lines+markers"),
        points("step", colour, steps, marker=_RING),
    ]
    layout = {
        "height": 220,
        "showlegend": False,
        "xaxis": {"type": "category"},
        "yaxis": axis(unit.name, rangemode="tozero"),
    }
    return Chart("KV capacity" if figure == CAPACITY else LABELS[figure], traces, layout)
