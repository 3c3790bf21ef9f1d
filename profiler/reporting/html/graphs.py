"""What CUDA graphs took, beside the prediction and the settings that shape them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
from statistics import median
from typing import NamedTuple

from profiler.analysis.compare.pairing import in_effect
from profiler.core.units import MIB, format_bytes
from profiler.reporting.frame import relative_error
from profiler.reporting.graph_overhead import GraphOverhead, graph_overheads
from profiler.reporting.html.parts import PALETTE, Chart, Panel, Run, axis, distinct_points
from profiler.reporting.layout import Section
from profiler.reporting.sections import graphs_section
from profiler.reporting.text import UNKNOWN, show_error, show_size, show_value

_TITLE = "CUDA-graph overhead"
_PREDICTED = {"symbol": "diamond-open", "size": 10, "line": {"width": 1.5}}


class Graphs(NamedTuple):
    run: Run
    overhead: GraphOverhead
    size: int
    predicted: int | None
    mode: str | None
    capture_sizes: Sequence[int]


def graphs_of(runs: Sequence[Run]) -> list[Graphs]:
    found = []
    for run, cost in zip(runs, graph_overheads([run.record for run in runs]), strict=True):
        if size := cost.engine_bytes or cost.difference_bytes or cost.sampled_bytes:
            record = run.record
            mode, sizes = (in_effect(record, f"cudagraph_{n}") for n in ("mode", "capture_sizes"))
            predicted = record.predicted.cuda_graph_bytes if record.predicted else None
            sizes = sorted(sizes) if isinstance(sizes, list | tuple) else []
            found.append(Graphs(run, cost, size, predicted, str(mode) if mode else None, sizes))
    return found


def graph_findings(found: Sequence[Graphs]) -> Iterator[str]:
    found = [each for each in found if each.size > 0]  # a capture can free more than it takes
    if len(found) < 2:
        return
    least, most = (format_bytes(pick(each.size for each in found)) for pick in (min, max))
    yield f"CUDA graphs take {least if least == most else f'from {least} to {most}'}."
    errors = [abs(each.predicted / each.size - 1) for each in found if each.predicted]
    if len(errors) > 1:
        yield f"Their prediction is off by {median(errors):.1%} at the median."


def graphs_panel(runs: Sequence[Run], found: Sequence[Graphs]) -> Panel:
    if not found:
        on_cpu = all(run.record.on_cpu for run in runs)
        why = "A CPU has no CUDA graphs." if on_cpu else "No run reports the size of its graphs."
        return Panel("graphs", _TITLE, why)
    lead = (
        "The size is the engine's own figure, or else the sampler's. If a run does not show the "
        "mode or the capture sizes, the release's defaults are assumed."
    )
    chart = _chart([each for each in found if each.capture_sizes])
    return Panel(
        "graphs", _TITLE, lead, [chart] if chart.data else [], sections=[_table(runs, found)]
    )


def _chart(found: Sequence[Graphs]) -> Chart:
    by_mode = defaultdict(list)
    for each in found:
        by_mode[each.mode or "mode unknown"].append(each)

    def row(each: Graphs, size: int, kind: str) -> tuple[int, float, str]:
        text = f"{each.run.title}: {format_bytes(size)} {kind}"
        return len(each.capture_sizes), round(size / MIB, 1), text

    traces = []
    for (mode, own), colour in zip(by_mode.items(), cycle(PALETTE), strict=False):
        observed = [row(each, each.size, "observed") for each in own]
        traces.append(distinct_points(f"{mode}, observed", colour, observed))
        if predicted := [row(each, each.predicted, "predicted") for each in own if each.predicted]:
            trace = distinct_points(f"{mode}, predicted", colour, predicted)
            traces.append(trace | {"marker": _PREDICTED | {"color": colour}})
    layout = {
        "xaxis": axis("number of capture sizes", rangemode="tozero"),
        "yaxis": axis("MiB", rangemode="tozero"),
        "showlegend": True,
    }
    return Chart("By mode and number of capture sizes", traces, layout)


def _table(runs: Sequence[Run], found: Sequence[Graphs]) -> Section:
    columns = {
        "#": [str(each.run.number) for each in found],
        "run": [each.run.label for each in found],
        "engine's figure": [show_size(each.overhead.engine_bytes) for each in found],
        "NVML increase": [show_size(each.overhead.sampled_bytes) for each in found],
        "against graphs off": [show_size(each.overhead.difference_bytes) for each in found],
        "predicted": [show_size(each.predicted) for each in found],
        "error": [show_error(relative_error(each.size, each.predicted)) for each in found],
        "mode": [each.mode or UNKNOWN for each in found],
        "capture sizes": [show_value(each.capture_sizes or UNKNOWN) for each in found],
    }
    known = {name: cells for name, cells in columns.items() if set(cells) != {UNKNOWN}}
    texts = (n for n, name in enumerate(known) if name in ("run", "mode", "capture sizes"))
    is_sampled = any(run.record.phases for run in runs)
    return Section(
        "",
        header=list(known),
        rows=list(zip(*known.values(), strict=True)),
        lines=graphs_section([run.record for run in runs]).lines if is_sampled else [],
        text_columns=frozenset(texts),
    )
