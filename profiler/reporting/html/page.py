"""The HTML page: its text panels, and the template that joins all panels."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from profiler.analysis.compare.history import histories
from profiler.analysis.compare.pairing import figure_of, lists_workloads, was_ready
from profiler.core.figures import LABELS, Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.core.version import VERSION
from profiler.reporting.engine_pools import engine_pools_section
from profiler.reporting.history import stepped_first
from profiler.reporting.html.accuracy import accuracy_panel
from profiler.reporting.html.findings import findings
from profiler.reporting.html.graphs import graphs_of, graphs_panel
from profiler.reporting.html.memory import device_total, memory_panel, sources_panel, timeline_panel
from profiler.reporting.html.parts import Panel, Run, number_runs
from profiler.reporting.html.sweeps import axes_panel, history_panel, swept_axes
from profiler.reporting.html.workloads import load_panel, series_panel
from profiler.reporting.labels import OUTCOME_WORDS, device_label
from profiler.reporting.layout import Section, with_content
from profiler.reporting.sections import (
    burst_section,
    diagnosis_sections,
    findings_of,
    limits_found,
    remark_sections,
    token_error,
    watch_section,
)
from profiler.reporting.simulation import simulated_section
from profiler.reporting.text import UNKNOWN, printable, show_figure, show_ranges
from profiler.store import Found

_ASSETS = Path(__file__).parent / "assets"
_MOST_MODELS_NAMED = 2
_SIZES = (
    "weights_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "kv_cache_bytes",
    "device_peak_bytes",
)
_LONGEST_RANGES = 40
_MOST_ADVISED = 20


def html_report(found: Sequence[Found], history_order: str | None, damage: Sequence[str]) -> str:
    runs, common = number_runs(found)
    axes, past = swept_axes(runs), stepped_first(histories(found, history_order))
    has_lists = any(lists_workloads(run.record) for run in runs)
    has_series = any(each.timeline for run in runs for each in run.record.workload_results)
    graphs = graphs_of(runs)
    simulated = [run.record.is_simulated for run in runs]
    panels = [
        limits_panel(runs),
        *([load_panel(runs)] if has_lists else []),
        *([series_panel(runs)] if has_series else []),
        memory_panel(runs),
        history_panel(past),
        accuracy_panel(runs),
        *([simulation_panel(runs)] if any(simulated) else []),
        axes_panel(axes),
        graphs_panel(runs, graphs),
        timeline_panel(runs),
        sources_panel(runs),
        failures_panel(runs),
        *advice_panels(runs),
        runs_panel(runs, common, has_lists),
        remarks_panel(runs),
        environment_panel(runs),
    ]
    models = list(dict.fromkeys(run.record.model for run in runs))
    subject = f"{len(models)} models" if len(models) > _MOST_MODELS_NAMED else ", ".join(models)
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["data"] = _as_data
    return templates.get_template("page.html").render(
        subject=f"{subject} (simulated)" if all(simulated) else subject,
        version=VERSION,
        findings=findings(runs, axes, past, graphs),
        damage=damage,
        panels=[each for each in panels if not each.is_empty],
        left_out=[each for each in panels if each.is_empty],
        style=Markup((_ASSETS / "page.css").read_text("utf-8")),
        scripts=[
            Markup(get_plotlyjs()),
            *(Markup((_ASSETS / name).read_text("utf-8")) for name in ("lists.js", "charts.js")),
        ],
    )


def _as_data(value: object) -> Markup:
    """Return JSON that cannot close the script element around it."""
    text = json.dumps(value, default=vars, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))


def limits_panel(runs: Sequence[Run]) -> Panel:
    found = limits_found([(run.number, run.record) for run in runs])
    lines = [f"{runs[number - 1].title}: {text}" for number, text in found]
    lead = "The largest values that worked." if found else "The scenario has no `find`."
    return Panel("limits", "Limits", lead, sections=with_content([Section("", lines=lines)]))


def simulation_panel(runs: Sequence[Run]) -> Panel:
    section = simulated_section([(run.number, run.record) for run in runs])
    lead = "" if section.rows else "No simulated start got as far as a figure."
    return Panel(
        "simulation", section.title, lead, sections=with_content([section._replace(title="")])
    )


def failures_panel(runs: Sequence[Run]) -> Panel:
    failed = [run for run in runs if run.record.outcome not in (Outcome.OK, Outcome.INCOMPLETE)]
    found = []
    for run in failed:
        diagnosed = diagnosis_sections([(run.number, run.record)])
        title = f"Run {run.number}: {OUTCOME_WORDS[run.record.outcome]}"
        title += " (simulated)" * run.record.is_simulated
        found.append(Section(title, lines=[run.label, *(diagnosed[0].lines if diagnosed else ())]))
    lead = "Each is shown with its cause and suggested fixes." if failed else "There were none."
    only_starts = not any(was_ready(run.record) for run in failed)
    return Panel("failures", "Failed starts" if only_starts else "Failures", lead, sections=found)


def advice_panels(runs: Sequence[Run]) -> list[Panel]:
    """A panel for the servers that were watched, or whose workloads met a limit."""
    advised = [
        Section(run.title, lines=findings_of(run.record))
        for run in runs
        if (found := run.record.diagnosis) and (found.is_limited or run.record.watch)
    ]
    return [Panel("advice", "What to change", "", sections=advised[:_MOST_ADVISED])] * bool(advised)


def runs_panel(runs: Sequence[Run], common: Sequence[str], has_lists: bool) -> Panel:
    sizes = [name for name in _SIZES if any(getattr(run.record.figures, name) for run in runs)]
    header = ["#", "run", "outcome", "KV capacity", "error", "requests"]
    table = Section(
        "",
        header=[*header, *map(LABELS.__getitem__, sizes), "id"],
        rows=[_row(run, sizes) for run in runs],
        lines=[f"All runs: {' '.join(common)}"] if common else [],
        text_columns=frozenset({1, 2, len(header) + len(sizes)}),
    )
    numbered = [(run.number, run.record) for run in runs]
    others = with_content(
        [
            engine_pools_section(numbered),
            *([] if has_lists else [burst_section(numbered)]),
            watch_section(numbered),
        ]
    )
    lead = "Click a heading to sort. The error is the prediction's; a dash means unknown."
    return Panel(
        "runs", "Runs", lead, sections=[table, *others], keywords=[run.keywords for run in runs]
    )


def _row(run: Run, sizes: Sequence[str]) -> list[str]:
    record = run.record
    return [
        str(run.number),
        run.label,
        OUTCOME_WORDS[record.outcome],
        show_figure(CAPACITY, figure_of(record, CAPACITY)),
        token_error(record),
        show_figure("max_concurrency", record.pool.max_concurrency),
        *(show_figure(name, getattr(record.figures, name)) for name in sizes),
        record.id,
    ]


def remarks_panel(runs: Sequence[Run]) -> Panel:
    sections = with_content(remark_sections([(run.number, run.record) for run in runs]))
    return Panel("remarks", "Warnings and notes", "" if sections else "None.", sections=sections)


def environment_panel(runs: Sequence[Run]) -> Panel:
    numbers = defaultdict(list)
    for run in runs:
        numbers[_environment(run.record)].append(run.number)
    rows = [[_ranges_or_count(found), *environment] for environment, found in numbers.items()]
    header = ["runs", "engine", "device", "total", "driver", "software", "date"]
    kept = [i for i in range(len(header)) if any(row[i] != UNKNOWN for row in rows)]
    table = Section(
        "",
        header=[header[i] for i in kept],
        rows=[[row[i] for i in kept] for row in rows],
        text_columns=frozenset(range(len(kept))),
    )
    return Panel("environment", "Environment", "", sections=[table])


def _ranges_or_count(numbers: Sequence[int]) -> str:
    ranges = show_ranges(numbers)
    return ranges if len(ranges) <= _LONGEST_RANGES else f"{len(numbers):,} runs"


def _environment(record: Record) -> tuple[str, ...]:
    machine = record.machine
    others = (f"{name} {text}" for name, text in record.versions.items() if name != record.engine)
    is_host = machine and record.on_cpu
    cells = (
        f"{record.engine} {record.engine_version or 'unknown'}",
        f"{machine.cpu_count} cores of {machine.cpu}"
        if machine and is_host
        else device_label(record),
        show_figure(
            "_bytes", machine.host_memory_bytes if machine and is_host else device_total(record)
        ),
        machine and machine.driver_version,
        ", ".join(others),
        record.started_at and f"{record.started_at:%Y-%m-%d}",
    )
    return tuple(str(cell or UNKNOWN) for cell in cells)
