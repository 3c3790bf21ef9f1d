"""The panels that are text and tables: failures, runs, remarks and the environment."""

from collections import defaultdict
from collections.abc import Sequence

from profiler.analysis.compare.repeats import figure_of
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.report.diagnosis import diagnosis_sections
from profiler.report.frame import relative_error
from profiler.report.html.memory import device_total
from profiler.report.html.parts import Panel, Run
from profiler.report.layout import Section, with_content
from profiler.report.sections import limits_found, remark_sections, workload_section
from profiler.report.text import LABELS, UNKNOWN, show_error, show_figure, show_ranges
from profiler.report.watch import watch_section

_SIZES = (
    "weights_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "kv_cache_bytes",
    "device_peak_bytes",
)
_LONGEST_RANGES = 40


def limits_panel(runs: Sequence[Run]) -> Panel:
    found = limits_found([(run.number, run.record) for run in runs])
    lines = [f"{runs[number - 1].title}: {text}" for number, text in found]
    lead = "The largest values that worked." if found else "The scenario has no `find`."
    return Panel("limits", "Limits", lead, sections=with_content([Section("", lines=lines)]))


def failures_panel(runs: Sequence[Run]) -> Panel:
    failed = [run for run in runs if run.record.outcome is not Outcome.OK]
    found = []
    for run in failed:
        told = diagnosis_sections([(run.number, run.record)])
        title = told[0].title if told else f"Run {run.number}: {run.record.outcome}"
        found.append(Section(title, lines=[run.label, *(told[0].lines if told else ())]))
    lead = "Each with its cause, and changes that would mend it." if failed else "There were none."
    return Panel("failures", "Failed starts", lead, sections=found)


def runs_panel(runs: Sequence[Run], common: Sequence[str]) -> Panel:
    sizes = [name for name in _SIZES if any(getattr(run.record.observed, name) for run in runs)]
    header = ["#", "run", "outcome", "KV capacity", "error", "requests"]
    table = Section(
        "",
        header=[*header, *map(LABELS.__getitem__, sizes), "id"],
        rows=[_row(run, sizes) for run in runs],
        lines=[f"All runs: {' '.join(common)}"] if common else [],
        text_columns=frozenset({1, 2, len(header) + len(sizes)}),
    )
    numbered = [(run.number, run.record) for run in runs]
    others = with_content([workload_section(numbered), watch_section(numbered)])
    lead = "A heading sorts by its column. The error is the model's, and a dash is unknown."
    return Panel("runs", "Runs", lead, sections=[table, *others])


def _row(run: Run, sizes: Sequence[str]) -> list[str]:
    record, observed = run.record, run.record.observed
    predicted = record.predicted.kv_cache_tokens if record.predicted else None
    return [
        str(run.number),
        run.label,
        record.outcome,
        show_figure(CAPACITY, figure_of(record, CAPACITY)),
        show_error(relative_error(observed.kv_cache_tokens, predicted)),
        show_figure("max_concurrency", observed.max_concurrency),
        *(show_figure(name, getattr(observed, name)) for name in sizes),
        record.id,
    ]


def remarks_panel(runs: Sequence[Run]) -> Panel:
    sections = with_content(remark_sections([(run.number, run.record) for run in runs]))
    return Panel("remarks", "Warnings and notes", "" if sections else "None.", sections=sections)


def environment_panel(runs: Sequence[Run]) -> Panel:
    numbers = defaultdict(list)
    for run in runs:
        numbers[_environment(run.record)].append(run.number)
    rows = [[_few(found), *environment] for environment, found in numbers.items()]
    header = ["runs", "engine", "device", "total", "driver", "software", "date"]
    kept = [i for i in range(len(header)) if any(row[i] != UNKNOWN for row in rows)]
    table = Section(
        "",
        header=[header[i] for i in kept],
        rows=[[row[i] for i in kept] for row in rows],
        text_columns=frozenset(range(len(kept))),
    )
    return Panel("environment", "Environment", "", sections=[table])


def _few(numbers: Sequence[int]) -> str:
    ranges = show_ranges(numbers)
    return ranges if len(ranges) <= _LONGEST_RANGES else f"{len(numbers):,} runs"


def _environment(record: Record) -> tuple[str, ...]:
    machine = record.machine
    others = (f"{name} {text}" for name, text in record.versions.items() if name != record.engine)
    is_host = machine and record.on_cpu
    cells = (
        f"{record.engine} {record.engine_version or 'unknown'}",
        f"{machine.cpu_count} cores of {machine.cpu}" if machine and is_host else record.device,
        show_figure(
            "_bytes", machine.host_memory_bytes if machine and is_host else device_total(record)
        ),
        machine and machine.driver_version,
        ", ".join(others),
        record.started_at and f"{record.started_at:%Y-%m-%d}",
    )
    return tuple(str(cell or UNKNOWN) for cell in cells)
