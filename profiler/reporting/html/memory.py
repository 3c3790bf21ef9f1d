"""The panels on where memory went: by part, over time and by source."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from profiler.core.errors import InputError
from profiler.core.figures import LABELS, PART_OF, RESIDENT, Outcome
from profiler.core.record import Record
from profiler.core.samples import read_samples
from profiler.core.units import format_bytes
from profiler.reporting.html.parts import GREY, PALETTE, Chart, Panel, Run, Trace, Unit, View, axis
from profiler.reporting.labels import OUTCOME_WORDS
from profiler.reporting.layout import Section
from profiler.reporting.text import printable, show_figure
from profiler.store import read_evidence

COLOURS = {
    "weights_bytes": PALETTE[0],
    "drafter_weights_bytes": PALETTE[5],
    "lora_bytes": PALETTE[6],
    "activation_bytes": PALETTE[1],
    "non_torch_bytes": PALETTE[3],
    "cuda_graph_bytes": PALETTE[4],
    "kv_cache_bytes": PALETTE[2],
    "drafter_kv_cache_bytes": PALETTE[7],
    "other": GREY,
}
MOST_VIEWS = 100
_MOST_BUCKETS = 200
_LEAST_NAMED_SHARE = 0.025
_HEADROOM_FOR_PHASE_NAMES = 1.35
_Curve = list[tuple[float, float | None]]
_KINDS = {"probe": ("probe",), "log": ("metrics", "info", "log"), "sampler": ("nvml", "host")}
_PEAK = "device_peak_bytes"
_OTHER_ON_A_GPU = "the CUDA context and torch's cache"
_OTHER_ON_A_CPU = "Python and its libraries"


def device_total(record: Record) -> int | None:
    listed = record.prediction.gpu_total_bytes if record.prediction else None
    return None if record.on_cpu else record.gpu_total_bytes or listed


def _parts(record: Record) -> Mapping[str, float | None]:
    known = {name: record.figures.less_its_parts(name) or 0 for name in record.figures.known()}
    parts = {name: size if (size := known.get(name, 0)) > 0 else None for name in COLOURS}
    if record.unexplained_bytes is not None:  # torch has cached some of the activation by then
        parts["other"] = max(record.unexplained_bytes - known.get("activation_bytes", 0), 0)
    elif record.outcome is Outcome.OK and (peak := record.figures.device_peak_bytes):
        parts["other"] = max(peak - sum(filter(None, parts.values())), 0)
    return parts


def where_it_went(started: Sequence[Run]) -> Iterator[str]:
    """For the first run that reports its parts."""
    run = next((run for run in started if _parts(run.record)["weights_bytes"]), None)
    if run is None:
        return
    parts = sorted(
        ((size, name) for name, size in _parts(run.record).items() if size), reverse=True
    )
    names = LABELS | {"other": _OTHER_ON_A_CPU if run.record.on_cpu else _OTHER_ON_A_GPU}
    total = device_total(run.record)
    where = f"In run {run.number}, the" if len(started) > 1 else "The"
    device = f"{format_bytes(total)} device" if total else "memory"
    sizes = ", ".join(f"{names[name]} {format_bytes(size)}" for size, name in parts)
    yield f"{where} {device} holds: {sizes}."


def memory_panel(runs: Sequence[Run]) -> Panel:
    title = "Where the memory went"
    rows = [(run, parts) for run in runs if any((parts := _parts(run.record)).values())]
    if not rows:
        return Panel("memory", title, "No run reports a size in bytes.")
    totals = [device_total(run.record) for run, _ in rows]
    sums = [sum(filter(None, parts.values())) for _, parts in rows]
    unit = Unit.fitting([*totals, *sums])
    lead = ["Each bar is the device that limits capacity. Unreported parts are not drawn."]
    if any(parts["other"] for _, parts in rows):
        lead.append(
            f"Other is the rest of the sampled peak: {_OTHER_ON_A_GPU} on a GPU, and "
            f"{_OTHER_ON_A_CPU} on a CPU."
        )
    if any(parts[name] for _, parts in rows for name in PART_OF):
        lead.append("The drafter and LoRA buffers are drawn apart from the weights and the pool.")
    if any(run.record.on_cpu for run, _ in rows):
        lead.append("On a CPU this is host memory, with no device total.")
    if len(rows) < len(runs):
        lead.append(f"{len(runs) - len(rows):,} of the runs report no size.")
    bars = {
        "unit": unit.name,
        "labels": [_label(run) for run, _ in rows],
        "keywords": [run.keywords for run, _ in rows],
        "totals": list(map(unit.of, totals)),
        "parts": [
            {"name": LABELS.get(name, name), "colour": colour, "sizes": sizes}
            for name, colour in COLOURS.items()
            if any(sizes := [unit.of(parts[name]) for _, parts in rows])
        ],
    }
    return Panel("memory", title, " ".join(lead), bars=bars)


def _label(run: Run) -> list[str]:
    """Return the label in parts, so that the page can show the shared parts once."""
    outcome = "" if run.record.outcome is Outcome.OK else f" [{OUTCOME_WORDS[run.record.outcome]}]"
    return [f"#{run.number}{outcome}", *map(printable, run.differences)]


def _sample_runs(runs: Sequence[Run]) -> tuple[Sequence[Run], str]:
    """Return the runs that get their own view, and a note if some are left out."""
    shown = runs[:: ceil(len(runs) / MOST_VIEWS) or 1]
    note = f" {len(shown)} of {len(runs):,} runs are shown. For another, report on its own folder."
    return shown, note if len(shown) < len(runs) else ""


def timeline_panel(runs: Sequence[Run]) -> Panel:
    title = "Memory over time"
    shown, note = _sample_runs([run for run in runs if run.record.phases or run.record.watch])
    views = [View(run.title, [chart]) for run in shown if (chart := _timeline_chart(run))]
    if not views:
        return Panel("timeline", title, "No run has samples. Imported logs contain none.")
    lead = "Sampled use above the baseline, by phase, and how much of the KV pool requests used."
    return Panel("timeline", title, lead + note, views=views)


def _timeline_chart(run: Run) -> Chart | None:
    record = run.record
    memory, usage = _watched(run) if record.watch else (_sampled(run), _kv_usage(run))
    pool = record.observed.kv_cache_bytes
    unit = Unit.fitting([*(size for _, size in memory), pool])
    traces = [_curve("in use", PALETTE[0], memory, unit)] if any(y for _, y in memory) else []
    headroom = unit.of(
        _HEADROOM_FOR_PHASE_NAMES * max((size or 0 for _, size in memory), default=0)
    )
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
    """If the file of samples is missing, use the start and end of each phase."""
    record = run.record
    with suppress(InputError, LookupError):
        if run.folder and record.sampling:
            device = record.sampling.devices[0 if record.on_cpu else record.limiting_rank or 0]
            series, baseline = read_samples(run.folder.samples)[device.id], device.baseline_bytes
            if baseline is not None:
                sizes = (None if size is None else size - baseline for size in series.used_bytes)
                return _downsampled(list(zip(series.times_s, sizes, strict=True)))
    return [
        end
        for each in record.phases
        for end in ((each.start_s, each.start_bytes), (each.end_s, each.end_bytes))
    ]


def _downsampled(curve: _Curve) -> _Curve:
    """Keep each bucket's first and last points, its peak and its first gap."""
    stride = len(curve) // _MOST_BUCKETS + 1
    kept = set()
    for start in range(0, len(curve), stride):
        bucket = range(start, min(start + stride, len(curve)))
        gaps = [index for index in bucket if curve[index][1] is None]
        kept |= {start, bucket[-1], max(bucket, key=lambda i: curve[i][1] or 0), *gaps[:1]}
    return [curve[index] for index in sorted(kept)]


def _kv_usage(run: Run) -> _Curve:
    with suppress(InputError):
        if run.folder and (load := read_evidence(run.folder.evidence).load):
            known = ((t, each.kv_usage) for t, each in load.readings if each.kv_usage is not None)
            return _downsampled(list(known))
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


def _sizes_by_source(record: Record) -> dict[str, dict[str, float]]:
    return {
        kind: {
            name: size
            for source in sources
            for name, size in record.witnesses.get(source, {}).items()
            if name in (*RESIDENT, _PEAK)
        }
        for kind, sources in _KINDS.items()
    }


def sources_panel(runs: Sequence[Run]) -> Panel:
    title = "Figures by source"
    comparable = [run for run in runs if sum(map(bool, _sizes_by_source(run.record).values())) > 1]
    if not comparable:
        return Panel("witnesses", title, "No run has figures from more than one source.")
    shown, note = _sample_runs(comparable)
    lead = (
        "The probe reads sizes inside the engine, the log is what the engine reports, and the "
        "sampler measures from outside. Unexplained is the sampled peak minus weights, non-torch "
        "memory, graphs and KV pool: the activation and the other part in the bars above."
    )
    views = [View(run.title, [_sources_chart(run.record)]) for run in shown]
    return Panel("witnesses", title, lead + note, views=views, sections=[_table(comparable)])


def _sources_chart(record: Record) -> Chart:
    by_source = _sizes_by_source(record)
    sizes = {
        name: {kind: reported.get(name) for kind, reported in by_source.items()}
        for name in RESIDENT
    }
    peak, rest = by_source["sampler"].get(_PEAK), record.unexplained_bytes
    unit = Unit.fitting([peak, *(size for each in sizes.values() for size in each.values())])
    traces = [_bar(LABELS[name], COLOURS[name], sizes[name], unit) for name in RESIDENT]
    if peak and rest is not None:
        seen = sum(by_source["sampler"].get(name, 0) for name in RESIDENT)
        others = {"sampler": max(peak - rest - seen, 0)}
        traces.append(_bar("reported by the engine", "#9ec5e0", others, unit))
        traces.append(_bar("unexplained", GREY, {"sampler": max(rest, 0)}, unit))
    layout = {
        "barmode": "stack",
        "height": 230,
        "xaxis": axis(unit.name),
        "yaxis": {"autorange": "reversed", "type": "category"},
    }
    return Chart("", [each for each in traces if any(each["x"])], layout)


def _bar(name: str, colour: str, sizes: Mapping[str, float | None], unit: Unit) -> Trace:
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": list(_KINDS),
        "x": [unit.of(sizes.get(kind)) for kind in _KINDS],
        "marker": {"color": colour},
    }


def _table(runs: Sequence[Run]) -> Section:
    by_source = [_sizes_by_source(run.record) for run in runs]
    columns = [
        (name, kind)
        for name in (*RESIDENT, _PEAK)
        for kind in _KINDS
        if any(name in each[kind] for each in by_source)
    ]
    return Section(
        "",
        header=["#", *(f"{LABELS[name]}, {kind}" for name, kind in columns), "unexplained"],
        rows=[
            [
                str(run.number),
                *(show_figure(name, reported[kind].get(name)) for name, kind in columns),
                show_figure(_PEAK, run.record.unexplained_bytes),
            ]
            for run, reported in zip(runs, by_source, strict=True)
        ],
    )
