"""Where each run's memory went."""

from collections.abc import Mapping, Sequence

from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.report.html.parts import GREY, PALETTE, Panel, Run, Unit
from profiler.report.text import LABELS, printable

COLOURS = {
    "weights_bytes": PALETTE[0],
    "activation_bytes": PALETTE[1],
    "non_torch_bytes": PALETTE[3],
    "cuda_graph_bytes": PALETTE[4],
    "kv_cache_bytes": PALETTE[2],
    "other": GREY,
}


def device_total(record: Record) -> int | None:
    listed = record.prediction.gpu_total_bytes if record.prediction else None
    return None if record.on_cpu else record.gpu_total_bytes or listed


def _parts(record: Record) -> Mapping[str, float | None]:
    known = record.observed.known()
    parts = {name: size if (size := known.get(name, 0)) > 0 else None for name in COLOURS}
    if record.unexplained_bytes is not None:  # torch has cached some of the activation by then
        parts["other"] = max(record.unexplained_bytes - known.get("activation_bytes", 0), 0)
    elif record.outcome is Outcome.OK and (peak := record.observed.device_peak_bytes):
        parts["other"] = max(peak - sum(filter(None, parts.values())), 0)
    return parts


def memory_panel(runs: Sequence[Run]) -> Panel:
    title = "Where the memory went"
    rows = [(run, parts) for run in runs if any((parts := _parts(run.record)).values())]
    if not rows:
        return Panel("memory", title, "No run states a size in bytes.")
    totals = [device_total(run.record) for run, _ in rows]
    sums = [sum(filter(None, parts.values())) for _, parts in rows]
    unit = Unit.fitting([*totals, *sums])
    lead = ["On the device that limits capacity. A part that a run does not state is not drawn."]
    if any(parts["other"] for _, parts in rows):
        lead.append("Other is the rest of the sampled peak.")
    if any(run.record.on_cpu for run, _ in rows):
        lead.append("On a CPU this is host memory, with no device total.")
    if len(rows) < len(runs):
        lead.append(f"{len(runs) - len(rows):,} of the runs state no size.")
    bars = {
        "unit": unit.name,
        "labels": [_label(run) for run, _ in rows],
        "totals": list(map(unit.of, totals)),
        "parts": [
            {"name": LABELS.get(name, name), "colour": colour, "sizes": sizes}
            for name, colour in COLOURS.items()
            if any(sizes := [unit.of(parts[name]) for _, parts in rows])
        ],
    }
    return Panel("memory", title, " ".join(lead), bars=bars)


def _label(run: Run) -> list[str]:
    """In parts, so that the page can say once what all its bars share."""
    outcome = "" if run.record.outcome is Outcome.OK else f" [{run.record.outcome}]"
    return [f"#{run.number}{outcome}", *map(printable, run.marks)]
