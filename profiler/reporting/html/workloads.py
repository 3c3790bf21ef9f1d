"""The panels on workloads: KV used against load, and each workload over time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

from profiler.analysis.compare.pairing import lists_workloads
from profiler.core.figures import Outcome
from profiler.core.record import Moment
from profiler.core.workload import Workload
from profiler.reporting.html.memory import MOST_VIEWS
from profiler.reporting.html.parts import (
    GREY,
    PALETTE,
    RED,
    RING,
    Chart,
    Panel,
    Run,
    Trace,
    Unit,
    View,
    axis,
    chart_label,
    points,
)
from profiler.reporting.html.sweeps import numeric_scale
from profiler.reporting.labels import labels_in
from profiler.reporting.layout import with_content
from profiler.reporting.text import show_number, show_size
from profiler.reporting.workloads import (
    Load,
    first_preempted,
    lightest_first,
    loads_of,
    preemption_section,
    preemption_summary,
    workload_sections,
)

_MOST_SERIES = 200
_PREDICTED = {"symbol": "x-thin", "size": 9, "line": {"width": 1.5}}
_POOL_LINE = {"color": GREY, "width": 1.5, "dash": "dash"}
_BAR_PIXELS, _LABEL_LINE_PIXELS, _LABEL_WIDTH = 26, 16, 40
_BEGINS = "preemption begins"


def _runs_with_loads(runs: Sequence[Run]) -> list[tuple[Run, list[Load]]]:
    labels = labels_in(run.record for run in runs)
    return [(run, loads) for run in runs if (loads := loads_of(run.record, labels))]


def preemption_findings(runs: Sequence[Run]) -> Iterator[str]:
    if not any(lists_workloads(run.record) for run in runs):
        return
    loaded = _runs_with_loads(runs)
    summaries = [preemption_summary(run.record, loads) for run, loads in loaded]
    if len(set(summaries)) == 1:
        yield summaries[0] if len(runs) == 1 else f"In every run with a workload: {summaries[0]}"
    elif loaded:
        firsts = {
            n: first for n, (_, loads) in enumerate(loaded) if (first := first_preempted(loads))
        }
        if firsts:
            lightest = lightest_first(list(firsts.values()))[0]
            index = next(n for n, load in firsts.items() if load is lightest)
            yield f"Requests were preempted in {len(firsts):,} of {len(loaded):,} runs, soonest in"
        else:
            peaks = [run.record.peak_kv_usage or 0 for run, _ in loaded]
            index = peaks.index(max(peaks))
            yield "No run counted a preemption. The pool was fullest in"
        yield f"{loaded[index][0].title}. {summaries[index]}"


def load_panel(runs: Sequence[Run]) -> Panel:
    title, loaded = "KV cache against load", _runs_with_loads(runs)
    if not loaded:
        return Panel("load", title, "No server became ready for its workloads.")
    shown = loaded[:: ceil(len(loaded) / MOST_VIEWS)]
    views = [
        View(
            run.title,
            _load_charts(run, loads),
            [preemption_summary(run.record, loads)],
            opens_first=first_preempted(loads) is not None,
        )
        for run, loads in shown
    ]
    lead = "The peak of each workload, per device. A prediction is never above the predicted pool."
    if len(shown) < len(loaded):
        lead += f" {len(shown)} of {len(loaded):,} runs are drawn; the tables have them all."
    numbered, labels = [(run.number, run.record) for run in runs], labels_in(r.record for r in runs)
    summaries = [preemption_section(numbered, labels)] if len(loaded) > 1 else []
    sections = with_content([*summaries, *workload_sections(numbered, labels)])
    return Panel("load", title, lead, views=views, sections=sections)


def _load_charts(run: Run, loads: Sequence[Load]) -> list[Chart]:
    """Lines for the workloads that form ramps, and bars for the rest."""
    pool, first = run.record.observed.kv_cache_bytes, first_preempted(loads)
    unit = Unit.fitting([pool, *(each.result.kv_cache_used_peak_bytes for each in loads)])
    ramps = _ramps(loads)
    in_a_ramp = {load.position for ramp in ramps.values() for load in ramp.values()}
    others = [load for load in loads if load.position not in in_a_ramp]
    return [
        *([_ramp_chart(ramps, first, pool, unit)] if ramps else []),
        *([_bar_chart(others, first, pool, unit)] if others else []),
    ]


def _ramps(loads: Sequence[Load]) -> dict[str, dict[int, Load]]:
    """Bursts that differ only in concurrency, by their requests' lengths and then by that."""
    by_lengths: dict[str, dict[int, Load]] = defaultdict(dict)
    for load in lightest_first(loads):
        if isinstance(load.workload, Workload):
            lengths = load.label.partition("×")[2]
            by_lengths[lengths].setdefault(load.workload.concurrency, load)
    ramps = [(lengths, ramp) for lengths, ramp in by_lengths.items() if len(ramp) > 1]
    return dict(ramps[: len(PALETTE)])


def _hover_text(load: Load) -> str:
    result = load.result
    return (
        f"{load.label}: {show_size(result.kv_cache_used_peak_bytes)} used, "
        f"{show_size(result.predicted_kv_cache_used_peak_bytes)} predicted, "
        f"{show_number(result.preemptions)} preemptions, {result.outcome}"
    )


def _ramp_chart(
    ramps: dict[str, dict[int, Load]], first: Load | None, pool: int | None, unit: Unit
) -> Chart:
    def rows(ramp: dict[int, Load], figure: str) -> list[tuple[int, float | None, str]]:
        return [(x, unit.of(getattr(at.result, figure)), _hover_text(at)) for x, at in ramp.items()]

    traces: list[Trace] = []
    marks: list[tuple[Load, tuple[int, float | None, str]]] = []
    for (shape, ramp), colour in zip(ramps.items(), PALETTE, strict=False):
        name = f" {shape}" if len(ramps) > 1 else ""
        used = rows(ramp, "kv_cache_used_peak_bytes")
        traces.append(points(f"KV used{name}", colour, used, mode="lines+markers"))
        predicted = points(
            "predicted",
            colour,
            rows(ramp, "predicted_kv_cache_used_peak_bytes"),
            mode="lines+markers",
            marker=_PREDICTED | {"line": {"width": 1.5, "color": colour}, "size": 12},
            line={"color": colour, "width": 1, "dash": "dot"},
            showlegend=len(traces) == 1,
        )
        traces.append(predicted)
        marks += zip(ramp.values(), used, strict=True)
    steps = sorted({x for ramp in ramps.values() for x in ramp})
    if pool:
        ends = [(x, unit.of(pool), f"KV pool: {show_size(pool)}") for x in (steps[0], steps[-1])]
        traces.append(points("KV pool", GREY, ends, mode="lines", line=_POOL_LINE))
    layout = {
        "height": 380,
        "showlegend": True,
        "xaxis": axis("concurrent requests, N", **numeric_scale(steps)),
        "yaxis": axis(unit.name, rangemode="tozero"),
    }
    title = f"N×{next(iter(ramps))}" if len(ramps) == 1 else "By concurrency"
    return Chart(title, [*traces, *_marks(marks, first)], layout)


def _marks(placed: Sequence[tuple[Load, tuple[Any, Any, str]]], first: Load | None) -> list[Trace]:
    """A workload whose KV in use is unknown has its mark on the axis."""
    placed = [(load, (x or 0, y or 0, text)) for load, (x, y, text) in placed]
    begins = [row for load, row in placed if load is first]
    failed = [row for load, row in placed if load.result.outcome is not Outcome.OK]
    cross = {"symbol": "x", "size": 12, "color": RED}
    traces = [
        points(_BEGINS, RED, begins, marker=RING),
        points("failed", RED, failed, marker=cross),
    ]
    return [each for each in traces if each["x"]]


def _bar_chart(loads: Sequence[Load], first: Load | None, pool: int | None, unit: Unit) -> Chart:
    """Each label goes above its bar, so that it also fits on a phone."""
    depth, used, predicted, annotations = 0, [], [], []
    for load in loads:
        result, label = load.result, chart_label(load.label, _LABEL_WIDTH)
        depth += _BAR_PIXELS + _LABEL_LINE_PIXELS * (1 + label.count("<br>"))
        used.append((unit.of(result.kv_cache_used_peak_bytes), depth, _hover_text(load)))
        predicted.append((unit.of(result.predicted_kv_cache_used_peak_bytes), *used[-1][1:]))
        above = {"xref": "paper", "x": 0, "xanchor": "left", "y": depth - 7, "yanchor": "bottom"}
        annotations.append(above | {"text": label, "align": "left", "showarrow": False})
    bars = {"type": "bar", "orientation": "h", "width": 14, "marker": {"color": PALETTE[0]}}
    tick = {"symbol": "line-ns", "size": 14, "line": {"width": 2.5, "color": PALETTE[1]}}
    traces = [
        points("KV used", PALETTE[0], used, **bars),
        points("predicted", PALETTE[1], predicted, marker=tick),
    ]
    if pool:
        ends = [(unit.of(pool), y, f"KV pool: {show_size(pool)}") for y in (0, depth + 14)]
        traces.append(points("KV pool", GREY, ends, mode="lines", line=_POOL_LINE))
    layout = {
        "height": depth + 120,
        "showlegend": True,
        "xaxis": axis(unit.name, rangemode="nonnegative", showgrid=False),
        "yaxis": {"visible": False, "range": [depth + 14, 8], "fixedrange": True},
        "annotations": annotations,
    }
    marks = _marks(list(zip(loads, used, strict=True)), first)
    return Chart("By workload", [*traces, *marks], layout)


def series_panel(runs: Sequence[Run]) -> Panel:
    """Of a large sweep, whole runs are left out, so that each ramp that is shown is complete."""
    timed = [
        (run, series)
        for run, loads in _runs_with_loads(runs)
        if (series := [each for each in loads if each.result.timeline])
    ]
    total = sum(len(series) for _, series in timed)
    views = [
        View(
            f"#{run.number} {load.label} {' '.join(run.differences)}".rstrip(),
            _series_charts(load.result.timeline),
            [] if load.result.reason is None else [f"{load.result.outcome}: {load.result.reason}"],
            opens_first=load is first,
        )
        for run, series in timed[:: ceil(total / _MOST_SERIES) or 1]
        for first in [first_preempted(series)]
        for load in series
    ]
    lead = "The server's own metrics. The hit rate is that of all the workload's prompts so far."
    if len(views) < total:
        lead += f" {len(views)} of {total:,} are shown. For another, report on its run's folder."
    return Panel("series", "Each workload over time", lead, views=views)


def _series_charts(timeline: Sequence[Moment]) -> list[Chart]:
    times = [round(each.time_s, 3) for each in timeline]

    def curve(name: str, field: str, colour: str) -> Trace:
        values = (getattr(each, field) for each in timeline)
        return {
            "type": "scatter",
            "mode": "lines" if len(times) > 1 else "markers",
            "name": name,
            "x": times,
            "y": [value and round(value, 4) for value in values],
            "line": {"color": colour, "width": 2, "shape": "hv"},
        }

    def chart(title: str, *curves: Trace, is_share: bool = False) -> Chart:
        known = [each for each in curves if any(value is not None for value in each["y"])]
        most = max((value or 0 for each in known for value in each["y"]), default=0)
        count = {"range": [-0.03 * max(most, 1), 1.05 * max(most, 1)], "tickformat": ",d"}
        share = {"range": [-0.03, 1.05], "tickformat": ".0%", "hoverformat": ".1%"}
        layout = {
            "height": 210,
            "hovermode": "x unified",
            "showlegend": len(curves) > 1,
            "xaxis": axis("seconds", rangemode="tozero", showgrid=False),
            "yaxis": share if is_share else count | ({"dtick": 1} if most < 5 else {}),
        }
        return Chart(title, known, layout)

    running, waiting = (
        curve("running", "running", PALETTE[0]),
        curve("waiting", "waiting", PALETTE[1]),
    )
    charts = [
        chart("KV in use, of the pool", curve("KV in use", "kv_usage", PALETTE[2]), is_share=True),
        chart("Requests", running, waiting),
        chart("Preemptions so far", curve("preemptions", "preemptions", RED)),
        chart("Prefix hit rate", curve("hit rate", "prefix_hit_rate", PALETTE[3]), is_share=True),
    ]
    return [each for each in charts if each.data]
