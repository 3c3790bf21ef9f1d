"""The HTML page: its summary, its text panels, and the template that joins all panels."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from profiler.analysis.compare.capacity import capacity_of
from profiler.analysis.compare.history import History, histories
from profiler.analysis.compare.pairing import did_start, figure_of, lists_workloads
from profiler.core.figures import LABELS, Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.core.units import format_bytes
from profiler.core.version import VERSION
from profiler.report.engine_pools import engine_pools_section
from profiler.report.frame import baseline_errors, relative_error
from profiler.report.history import describe_step, stepped_first
from profiler.report.html.accuracy import ESTIMATORS, accuracy_panel, errors_of
from profiler.report.html.memory import device_total, memory_panel, sources_panel, timeline_panel
from profiler.report.html.parts import Panel, Run, number_runs
from profiler.report.html.sweeps import Line, axes_panel, graphs_panel, history_panel, swept_axes
from profiler.report.html.workloads import load_panel, preemption_findings, series_panel
from profiler.report.labels import device_label
from profiler.report.layout import Section, with_content
from profiler.report.sections import (
    burst_section,
    diagnosis_sections,
    limits_found,
    remark_sections,
    watch_section,
)
from profiler.report.simulation import about_simulations, simulated_section
from profiler.report.text import UNKNOWN, printable, show_error, show_figure, show_ranges
from profiler.store import Found

_ASSETS = Path(__file__).parent / "assets"
_MOST_MODELS_NAMED = 2
_NOT_SETTINGS = ("model", "gpu", "engine", "engine_version")
_LEAST_EFFECT = 0.001
_SIZES = (
    "weights_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "kv_cache_bytes",
    "device_peak_bytes",
)
_LONGEST_RANGES = 40


def html_report(found: Sequence[Found], history_order: str | None, damage: Sequence[str]) -> str:
    runs, common = number_runs(found)
    axes, past = swept_axes(runs), stepped_first(histories(found, history_order))
    has_lists = any(lists_workloads(run.record) for run in runs)
    has_series = any(each.timeline for run in runs for each in run.record.workload_results)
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
        graphs_panel(runs),
        timeline_panel(runs),
        sources_panel(runs),
        failures_panel(runs),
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
        findings=findings(runs, axes, past),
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


def findings(
    runs: Sequence[Run], axes: dict[str, list[Line]], histories: Sequence[History]
) -> list[str]:
    started = [run for run in runs if did_start(run.record)]
    paragraphs = (
        about_simulations([(run.number, run.record) for run in runs]),
        preemption_findings(runs),
        _outcomes(runs, started),
        _capacity(started, axes),
        _steps(histories),
        _accuracy(started),
    )
    return list(filter(None, map(" ".join, paragraphs)))


def _outcomes(runs: Sequence[Run], started: Sequence[Run]) -> Iterator[str]:
    failed = Counter(run.record.outcome for run in runs if not did_start(run.record))
    if len(runs) == 1:
        record = runs[0].record
        yield f"The run ended as {record.outcome}." if failed else "The engine started."
        if record.diagnosis:
            yield record.diagnosis.summary
    elif failed:
        kinds = ", ".join(f"{outcome} ({count:,})" for outcome, count in failed.most_common(3))
        rest = "The others mostly" if len(failed) > 3 else "The others" if started else "They"
        yield f"{len(started):,} of {len(runs):,} runs started. {rest} ended as {kinds}."
    else:
        yield f"All {len(runs):,} runs started."
    if len(runs) > 1 and (broken := sum(r.record.outcome is not Outcome.OK for r in started)):
        yield f"A workload failed in {broken:,} of the runs."
    if on_cpu := sum(run.record.on_cpu for run in runs):
        which = "" if on_cpu == len(runs) else f" of {on_cpu:,} of the runs"
        yield f"The figures{which} are host memory, measured on a CPU."
    if warned := sum(bool(run.record.warnings) for run in runs):
        yield f"There are warnings on {warned:,} of the runs."


def _capacity(started: Sequence[Run], axes: dict[str, list[Line]]) -> Iterator[str]:
    tokens = [capacity.tokens for run in started if (capacity := capacity_of(run.record))]
    if len(tokens) < 2:
        return
    if min(tokens) == max(tokens):
        yield f"KV capacity is {tokens[0]:,} tokens in each."
    else:
        yield f"KV capacity is from {min(tokens):,} to {max(tokens):,} tokens."
    spans = {name: lines[0].span for name, lines in axes.items() if name not in _NOT_SETTINGS}
    if spans:
        name, (low, high) = min(spans.items(), key=lambda each: each[1][0] / each[1][1])
        if 1 - low / high > _LEAST_EFFECT:
            yield f"Of the settings, {name} changes it most: from {low:,} to {high:,}."
    used = [
        (figures.kv_cache_used_peak_bytes, figures.kv_cache_bytes)
        for figures in (run.record.observed for run in started)
        if figures.kv_cache_used_peak_bytes and figures.kv_cache_bytes
    ]
    if used:
        most, pool = max(used, key=lambda each: each[0] / each[1])
        yield f"At the peak, requests used {most / pool:.1%} of a {format_bytes(pool)} pool."


def _steps(histories: Sequence[History]) -> Iterator[str]:
    steps = [(each, point) for each in histories for point in each.points if point.stepped]
    if not steps:
        if histories:
            yield "No figure changed significantly between versions or result sets."
        return

    def weight(step: int) -> tuple[bool, float]:
        point = steps[step][1]
        capacity = point.change.capacity if point.change else None
        share = (capacity.change or 0) / (capacity.base or 1) if capacity else 0
        return "outcome" in point.stepped, abs(share)

    history, point = steps[max(range(len(steps)), key=weight)]
    which = "The only change" if len(steps) == 1 else f"The largest of {len(steps):,} changes"
    model = history.asked["model"]
    yield f"{which} in the history is {model} at {point.label}: {describe_step(point)}."


def _accuracy(started: Sequence[Run]) -> Iterator[str]:
    if errors := [abs(error) for _, error in errors_of(started, "kv_cache_tokens")]:
        if not any(errors):
            yield "The model predicts the KV tokens exactly."
        elif len(errors) == 1:
            yield f"In the one run with a prediction, its KV tokens are off by {errors[0]:.2%}."
        else:
            typical = f"{median(errors):.2%} at the median and {max(errors):.2%} at worst"
            yield f"The model's KV tokens are off by {typical}."
    if needs := list(filter(None, (baseline_errors(run.record) for run in started))):
        first, second, ours = (
            f"{median(abs(each[name] or 0) for each in needs):.1%} for {label}"
            for name, (label, _) in ESTIMATORS.items()
        )
        yield f"For one request's memory, the median error is {ours}, {first} and {second}."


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
    failed = [run for run in runs if run.record.outcome is not Outcome.OK]
    found = []
    for run in failed:
        diagnosed = diagnosis_sections([(run.number, run.record)])
        title = diagnosed[0].title if diagnosed else f"Run {run.number}: {run.record.outcome}"
        found.append(Section(title, lines=[run.label, *(diagnosed[0].lines if diagnosed else ())]))
    lead = "Each is shown with its cause and suggested fixes." if failed else "There were none."
    only_starts = not any(did_start(run.record) for run in failed)
    return Panel("failures", "Failed starts" if only_starts else "Failures", lead, sections=found)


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
    return Panel("runs", "Runs", lead, sections=[table, *others])


def _row(run: Run, sizes: Sequence[str]) -> list[str]:
    record = run.record
    predicted = record.predicted.kv_cache_tokens if record.predicted else None
    return [
        str(run.number),
        run.label,
        record.outcome,
        show_figure(CAPACITY, figure_of(record, CAPACITY)),
        show_error(relative_error(record.observed.kv_cache_tokens, predicted)),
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
