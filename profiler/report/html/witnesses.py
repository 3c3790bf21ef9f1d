"""What the probe, the engine's own words and the sampler each say of a run."""

from collections.abc import Mapping, Sequence

from profiler.core.figures import RESIDENT
from profiler.core.record import Record
from profiler.report.html.memory import COLOURS
from profiler.report.html.parts import GREY, Chart, Panel, Run, Trace, Unit, View, axis
from profiler.report.html.timeline import evenly
from profiler.report.layout import Section
from profiler.report.text import LABELS, show_figure

_KINDS = {"probe": ("probe",), "log": ("metrics", "info", "log"), "sampler": ("nvml", "host")}
_PEAK = "device_peak_bytes"


def _accounts(record: Record) -> dict[str, dict[str, float]]:
    return {
        kind: {
            name: size
            for witness in witnesses
            for name, size in record.witnesses.get(witness, {}).items()
            if name in (*RESIDENT, _PEAK)
        }
        for kind, witnesses in _KINDS.items()
    }


def witnesses_panel(runs: Sequence[Run]) -> Panel:
    title = "The three witnesses"
    heard = [run for run in runs if sum(map(bool, _accounts(run.record).values())) > 1]
    if not heard:
        return Panel("witnesses", title, "No run has a second witness; a log is only one.")
    shown, note = evenly(heard)
    lead = (
        "The probe reads bytes inside the engine, the log is what the engine says, and the sampler "
        "sees steps from outside. Unexplained is the sampled peak less weights, non-torch memory, "
        "graphs and pool: the CUDA context and torch's cache, or on a CPU Python and its libraries."
    )
    views = [View(run.title, [_chart(run.record)]) for run in shown]
    return Panel("witnesses", title, lead + note, views=views, sections=[_table(heard)])


def _chart(record: Record) -> Chart:
    accounts = _accounts(record)
    sizes = {name: {kind: said.get(name) for kind, said in accounts.items()} for name in RESIDENT}
    peak, rest = accounts["sampler"].get(_PEAK), record.unexplained_bytes
    unit = Unit.fitting([peak, *(size for each in sizes.values() for size in each.values())])
    traces = [_bar(LABELS[name], COLOURS[name], sizes[name], unit) for name in RESIDENT]
    if peak and rest is not None:
        seen = sum(accounts["sampler"].get(name, 0) for name in RESIDENT)
        others = {"sampler": max(peak - rest - seen, 0)}
        traces.append(_bar("stated by the engine", "#9ec5e0", others, unit))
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
    accounts = [_accounts(run.record) for run in runs]
    columns = [
        (name, kind)
        for name in (*RESIDENT, _PEAK)
        for kind in _KINDS
        if any(name in each[kind] for each in accounts)
    ]
    return Section(
        "",
        header=["#", *(f"{LABELS[name]}, {kind}" for name, kind in columns), "unexplained"],
        rows=[
            [
                str(run.number),
                *(show_figure(name, said[kind].get(name)) for name, kind in columns),
                show_figure(_PEAK, run.record.unexplained_bytes),
            ]
            for run, said in zip(runs, accounts, strict=True)
        ],
    )
