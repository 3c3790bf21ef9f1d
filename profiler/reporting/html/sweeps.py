"""The panels on how figures vary: with each swept setting, and with engine versions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from statistics import median_low
from typing import Any, NamedTuple

from profiler.analysis.compare.capacity import capacity_of
from profiler.analysis.compare.history import History
from profiler.analysis.compare.likeness import MOST_NOISE_IN_LOGS, disagree
from profiler.analysis.compare.pairing import (
    SIMULATED,
    asked_of,
    in_effect,
    is_ours,
    release_order,
    run_key,
    was_ready,
)
from profiler.core.build import build_labels
from profiler.core.figures import LABELS
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.reporting.comparison import as_shown, configuration_name
from profiler.reporting.history import has_stepped, shown_figures, steps_of
from profiler.reporting.html.memory import COLOURS, MOST_VIEWS
from profiler.reporting.html.parts import (
    GREY,
    PALETTE,
    RING,
    Chart,
    Panel,
    Run,
    Unit,
    View,
    attribute_labels,
    axis,
    chart_label,
    points,
    scale_for,
)
from profiler.reporting.labels import logged_settings
from profiler.reporting.layout import flattened, split_attributes
from profiler.reporting.text import show_figure, show_value

_UNORDERED = ("model", "gpu", "engine")
_MOST_POINTS = 600
_LONGEST_LEGEND = 90
_MOST_TICKS = 12
_TICK_WIDTH = 24
_MOST_HORIZONTAL_LABELS = 6
"""With more, the labels are rotated and the chart needs more height."""


class Line(NamedTuple):
    """Runs that differ in only one axis."""

    others: dict[str, object]
    tokens: dict[str, list[int]]
    """By the axis's value, as text."""
    most_noise: float

    @property
    def span(self) -> tuple[int, int]:
        medians = list(map(median_low, self.tokens.values()))
        return min(medians), max(medians)

    @property
    def is_clear(self) -> bool:
        """Whether the runs at each of its points agree, as repeats do."""
        return not any(disagree(each, self.most_noise) for each in self.tokens.values())


class _Sized(NamedTuple):
    record: Record
    asked: dict[str, object]
    tokens: int


def _sized(runs: Sequence[Run]) -> list[_Sized]:
    builds = build_labels([run.record.build_name for run in runs])
    return [
        _Sized(record, asked_of(record) | _shown(record) | {"engine_version": build}, size.tokens)
        for (_, record, *_), build in zip(runs, builds, strict=True)
        if was_ready(record) and (size := capacity_of(record))
    ]


def _shown(record: Record) -> dict[str, object]:
    logged = logged_settings(record)
    return logged and logged | {"compile_cache": record.compile_cache}


def unlike_repeats(runs: Sequence[Run]) -> tuple[int, int] | None:
    """The widest range of capacity among logs that show the same settings, if beyond noise."""
    alike = defaultdict(list)
    for record, asked, tokens in _sized(runs):
        if not is_ours(record) and record.model != "unknown":
            alike[run_key(asked), record.compile_cache].append(tokens)
    ranges = ((min(each), max(each)) for each in alike.values() if disagree(each))
    return min(ranges, key=lambda each: each[0] / each[1], default=None)


def swept_axes(runs: Sequence[Run]) -> dict[str, list[Line]]:
    sized, axes = _sized(runs), {}
    for name in split_attributes([each.asked for each in sized])[0]:
        if name == SIMULATED:  # it is no setting, and a line must not join the two kinds
            continue
        lines: dict[str, Line] = {}
        for record, asked, tokens in sized:
            others = {key: value for key, value in asked.items() if key != name}
            noise = 1 if is_ours(record) else MOST_NOISE_IN_LOGS
            line = lines.setdefault(run_key(others), Line(others, {}, noise))
            value = asked[name] if name in asked else in_effect(record, name)
            if value is not None or not logged_settings(record):  # a log may only hide it
                text = "not set" if value is None else show_value(value)
                line.tokens.setdefault(text, []).append(tokens)
        if swept := [line for line in lines.values() if len(line.tokens) > 1]:
            axes[name] = sorted(swept, key=lambda line: line.span[0] / line.span[1])
    return axes


def axes_panel(axes: dict[str, list[Line]]) -> Panel:
    title = "Each axis against KV capacity"
    if not axes:
        return Panel("axes", title, "No two runs that started differ in just one setting.")
    lead = (
        "Capacity is the tokens of full-length requests that the pool holds. A line joins runs "
        "that differ only in that axis, and equal lines lie on top of each other."
    )
    if not all(line.is_clear for lines in axes.values() for line in lines):
        lead += " Where runs with the same logged settings disagree, each is a point, with no line."
    return Panel("axes", title, lead, [_axis_chart(*each) for each in axes.items()])


def _axis_chart(name: str, lines: Sequence[Line]) -> Chart:
    shown = lines[:: ceil(sum(len(line.tokens) for line in lines) / _MOST_POINTS)]
    values = sorted({value for line in shown for value in line.tokens}, key=_order(name))
    is_numeric = name != "engine_version" and all(_number(each) is not None for each in values)
    ticks = _tick_labels(values)
    varying = split_attributes([flattened(as_shown(line.others)) for line in lines])[0]
    labels = [
        " ".join(attribute_labels(flattened(as_shown(line.others)), varying)) for line in shown
    ]

    def rows(line: Line, label: str) -> Iterator[tuple[Any, Any, str]]:
        for value in sorted(line.tokens, key=_order(name)):
            x, found = _number(value) if is_numeric else ticks[value], line.tokens[value]
            for tokens in [median_low(found)] if line.is_clear else sorted(set(found)):
                yield x, tokens, f"{label} {name}={value}: {tokens:,} tokens"

    def mode(line: Line) -> str:
        return "lines+markers" if line.is_clear and name not in _UNORDERED else "markers"

    drawn = [list(rows(*each)) for each in zip(shown, labels, strict=True)]
    is_few = len(shown) <= len(PALETTE)
    if is_few:
        traces = [
            points(label, colour, own, mode=mode(line))
            for label, colour, own, line in zip(labels, PALETTE, drawn, shown, strict=False)
        ]
    else:
        joined: dict[str, list[tuple[Any, Any, str]]] = defaultdict(list)
        for line, own in zip(shown, drawn, strict=True):
            joined[mode(line)] += [*own, (None, None, "")]
        faint = {"color": GREY, "width": 0.6}
        traces = [points("", PALETTE[0], own, mode=key, line=faint) for key, own in joined.items()]
    layout = {
        "height": 320 if is_numeric or len(values) <= _MOST_HORIZONTAL_LABELS else 480,
        "xaxis": numeric_scale(values)
        if is_numeric
        else {"type": "category", "categoryarray": list(ticks.values())},
        "yaxis": axis("KV tokens", **scale_for(row[1] for own in drawn for row in own)),
        "showlegend": is_few and len(shown) > 1 and max(map(len, labels)) <= _LONGEST_LEGEND,
    }
    part = f" ({len(shown)} of {len(lines):,} lines)" if len(shown) < len(lines) else ""
    return Chart(f"{name}{part}", traces, layout)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _order(name: str) -> Any:
    if name == "engine_version":
        return lambda text: (release_order(text.partition(" ")[0]), text)
    if name == "cudagraph_capture_sizes":  # by their number, which a long list gives at its end
        return lambda text: _number(text.partition("(")[2][:-1]) or text.count(",") + 1
    return lambda text: (_number(text) is None, _number(text) or 0, text)


def _tick_labels(values: Sequence[str]) -> dict[str, str]:
    """Leave out a model's owner or a path's folder, if the values still differ without it."""
    short = [value if " " in value else value.rpartition("/")[2] for value in values]
    names = short if len(set(short)) == len(values) else values
    return {
        value: chart_label(name, _TICK_WIDTH) for value, name in zip(values, names, strict=True)
    }


def numeric_scale(values: Sequence[str | int]) -> dict[str, object]:
    """For sorted values, with a tick at each."""
    numbers = list(map(float, values))
    middle = numbers[(len(numbers) - 1) // 2]
    is_wide = numbers[0] > 0 and numbers[-1] > 3 * middle
    ticks = numbers[:: ceil(len(numbers) / _MOST_TICKS)]
    return {"type": "log" if is_wide else "linear", "tickvals": ticks, "tickformat": ",~g"}


def history_panel(histories: Sequence[History]) -> Panel:
    if not histories:
        why = "It needs the same run on several engine versions, or in several result sets."
        return Panel("history", "History", why)
    views = [
        View(
            configuration_name(each.asked) + (" (changed)" if has_stepped(each) else ""),
            [_history_chart(each, name) for name in shown_figures(each)],
            list(steps_of(each)) or ["No figure changed significantly."],
        )
        for each in histories[:MOST_VIEWS]
    ]
    lead = "A ring marks where a figure changed by more than noise and rounding."
    if len(views) < len(histories):
        lead += f" {len(views)} of {len(histories):,} are shown; `kvscope compare` lists all."
    return Panel("history", "History", lead, views=views)


def _history_chart(history: History, figure: str) -> Chart:
    values = [p.repeats.median(figure) if p.repeats.started else None for p in history.points]
    unit = Unit("tokens", 1) if figure == CAPACITY else Unit.fitting(values)
    rows = [
        (chart_label(point.label), unit.of(value), f"{point.label}: {show_figure(figure, value)}")
        for point, value in zip(history.points, values, strict=True)
    ]
    steps = [
        row for row, point in zip(rows, history.points, strict=True) if figure in point.stepped
    ]
    colour = PALETTE[2] if figure == CAPACITY else COLOURS.get(figure, GREY)
    traces = [
        points("", colour, rows, mode="lines+markers"),
        points("step", colour, steps, marker=RING),
    ]
    layout = {
        "height": 220,
        "showlegend": False,
        "xaxis": {"type": "category"},
        "yaxis": axis(unit.name, rangemode="tozero"),
    }
    return Chart("KV capacity" if figure == CAPACITY else LABELS[figure], traces, layout)
