"""One run's memory over time."""

from collections.abc import Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from profiler.core.errors import InputError
from profiler.core.samples import read_samples
from profiler.report.html.parts import PALETTE, Chart, Panel, Run, Trace, Unit, View, axis
from profiler.store import read_evidence

MOST_VIEWS = 100
_MOST_STRETCHES = 200
_LEAST_NAMED_SHARE = 0.025
_ROOM_FOR_NAMES = 1.35
_Curve = list[tuple[float, float | None]]


def evenly(runs: Sequence[Run]) -> tuple[Sequence[Run], str]:
    """The runs that get a view of their own, and a sentence if that is not all of them."""
    shown = runs[:: ceil(len(runs) / MOST_VIEWS) or 1]
    note = (
        f" {len(shown)} of {len(runs):,} runs are here; a report on one run's folder has its own."
    )
    return shown, note if len(shown) < len(runs) else ""


def timeline_panel(runs: Sequence[Run]) -> Panel:
    title = "Memory over time"
    shown, note = evenly([run for run in runs if run.record.phases or run.record.watch])
    views = [View(run.title, [chart]) for run in shown if (chart := _chart(run))]
    if not views:
        return Panel("timeline", title, "No run has samples; a log holds none.")
    lead = "Sampled use above the baseline, by phase, and how much of the KV pool requests used."
    return Panel("timeline", title, lead + note, views=views)


def _chart(run: Run) -> Chart | None:
    record = run.record
    memory, usage = _watched(run) if record.watch else (_sampled(run), _kv_usage(run))
    pool = record.observed.kv_cache_bytes
    unit = Unit.fitting([*(size for _, size in memory), pool])
    traces = [_curve("in use", PALETTE[0], memory, unit)] if any(y for _, y in memory) else []
    headroom = unit.of(_ROOM_FOR_NAMES * max((size or 0 for _, size in memory), default=0))
    layout: dict[str, Any] = {
        "xaxis": axis("seconds", showgrid=False),
        "yaxis": axis(unit.name, rangemode="tozero", autorangeoptions={"include": headroom}),
        "height": 400,
        "hovermode": "x unified",
        "showlegend": True,
        **_phase_bands(run),
    }
    if usage and pool:
        used = [(time_s, share and share * pool) for time_s, share in usage]
        whole: _Curve = [(usage[0][0], pool), (usage[-1][0], pool)]
        traces.append(_curve("KV pool", PALETTE[2], whole, unit, dash="dot"))
        traces.append(_curve("KV in use", PALETTE[2], used, unit, shape="hv") | {"fill": "tozeroy"})
    elif usage:
        traces.append(_curve("KV in use", PALETTE[2], usage, Unit("", 1)) | {"yaxis": "y2"})
        layout["yaxis2"] = axis("of the pool", overlaying="y", side="right", tickformat=".0%")
    return Chart("", traces, layout) if traces else None


def _curve(name: str, colour: str, curve: _Curve, unit: Unit, **line: str) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines" if len(curve) > 1 else "markers",
        "name": name,
        "x": [round(time_s, 2) for time_s, _ in curve],
        "y": [unit.of(size) for _, size in curve],
        "line": {"color": colour, "width": 2, **line},
    }


def _watched(run: Run) -> tuple[_Curve, _Curve]:
    moments = run.record.watch.timeline if run.record.watch else ()
    return (
        [(each.time_s, max(filter(None, each.gpu_bytes), default=None)) for each in moments],
        [(each.time_s, each.kv_usage) for each in moments if each.kv_usage is not None],
    )


def _sampled(run: Run) -> _Curve:
    """Without its file of samples, a run still has the ends of its phases."""
    record = run.record
    with suppress(InputError, LookupError):
        if run.folder and record.sampling:
            device = record.sampling.devices[0 if record.on_cpu else record.limiting_rank or 0]
            series, baseline = read_samples(run.folder.samples)[device.id], device.baseline_bytes
            if baseline is not None:
                sizes = (None if size is None else size - baseline for size in series.used_bytes)
                return _thinned(list(zip(series.times_s, sizes, strict=True)))
    return [
        end
        for each in record.phases
        for end in ((each.start_s, each.start_bytes), (each.end_s, each.end_bytes))
    ]


def _thinned(curve: _Curve) -> _Curve:
    """Each stretch keeps its ends, its peak and any gap."""
    stride = len(curve) // _MOST_STRETCHES + 1
    kept = set()
    for start in range(0, len(curve), stride):
        stretch = range(start, min(start + stride, len(curve)))
        gaps = [index for index in stretch if curve[index][1] is None]
        kept |= {start, stretch[-1], max(stretch, key=lambda i: curve[i][1] or 0), *gaps[:1]}
    return [curve[index] for index in sorted(kept)]


def _kv_usage(run: Run) -> _Curve:
    with suppress(InputError):
        if run.folder and (load := read_evidence(run.folder.evidence).load):
            known = ((t, each.kv_usage) for t, each in load.readings if each.kv_usage is not None)
            return _thinned(list(known))
    return []


def _phase_bands(run: Run) -> dict[str, Any]:
    phases = run.record.phases
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    name = {"yref": "paper", "y": 1, "yanchor": "top", "textangle": -90, "showarrow": False}
    named = [p for p in phases if p.end_s - p.start_s >= _LEAST_NAMED_SHARE * phases[-1].end_s]
    return {
        "shapes": [
            band | {"x0": p.start_s, "x1": p.end_s, "fillcolor": "#8b949e28", "line": {"width": 0}}
            for p in named[1::2]
        ],
        "annotations": [
            name | {"x": (each.start_s + each.end_s) / 2, "text": each.phase, "font": {"size": 11}}
            for each in named
        ],
    }
