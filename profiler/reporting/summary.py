"""The default report in a terminal: the answer first, and about one screen in all."""

from collections import Counter
from collections.abc import Sequence

from profiler.analysis.compare.history import histories
from profiler.analysis.compare.pairing import figure_of, lists_workloads, was_ready
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.reporting import sections
from profiler.reporting.engine_pools import engine_pools_section
from profiler.reporting.html import findings
from profiler.reporting.html.graphs import graph_findings, graphs_of
from profiler.reporting.html.parts import number_runs
from profiler.reporting.html.sweeps import swept_axes
from profiler.reporting.labels import OUTCOME_WORDS, labels_in, run_attributes
from profiler.reporting.layout import Section, runs_section, with_content
from profiler.reporting.simulation import about_simulations
from profiler.reporting.text import UNKNOWN, show_figure
from profiler.reporting.workloads import preemption_section, workload_sections
from profiler.store import Found

_MOST_RUNS, _MOST_ROWS, _MOST_FAILURES, _MOST_REMARKS = 12, 16, 2, 3
_ABOUT_DETAILS = "--details prints every table, and --rules the rules of thumb."


def summary_sections(
    found: Sequence[Found], history_order: str | None, rules: bool
) -> list[Section]:
    records = [each.record for each in found]
    numbered = list(enumerate(records, start=1))
    is_alone, is_large = len(records) == 1, len(records) > _MOST_RUNS
    tables = [_outcomes(records)] if is_large else _tables(numbered)
    body = [
        *map(_shortened, tables),
        *([] if is_alone else _commonest_failures(numbered)),
        *([] if is_alone else [_advice(numbered)]),
        *([sections.baselines_section(numbered)] if rules else []),
        *map(_shortened, sections.remark_sections(numbered)[: 1 if is_large else None]),
    ]
    return [
        *with_content([Section("Simulated, not measured", lines=about_simulations(numbered))]),
        _about_one(records[0]) if is_alone else _about_several(found, history_order),
        *with_content(body),
        Section(_ABOUT_DETAILS),
    ]


def _about_one(record: Record) -> Section:
    summary, *remedies = sections.findings_of(record) or [""]
    if record.outcome is Outcome.OK:
        return Section(
            summary if record.watch and summary else f"It started. {summary}", lines=remedies
        )
    reason = [f"Reason: {record.reason}"] if record.reason else []
    opening = summary or f"The outcome: {OUTCOME_WORDS[record.outcome]}."
    return Section(opening, lines=[*remedies, *reason])


def _about_several(found: Sequence[Found], history_order: str | None) -> Section:
    runs = number_runs(found)[0]
    started = [run for run in runs if was_ready(run.record)]
    first = list(findings.outcomes(runs, started))
    others = (
        first[2:],
        findings.capacity(started, swept_axes(runs)),
        findings.steps(histories(found, history_order)),
        graph_findings(graphs_of(runs)),
        findings.token_accuracy(started),
    )
    return Section(" ".join(first[:2]), lines=list(filter(None, map(" ".join, others))))


def _tables(numbered: sections.Numbered) -> list[Section]:
    records = [record for _, record in numbered]
    labels = labels_in(records) if any(map(lists_workloads, records)) else None
    return [
        *([preemption_section(numbered, labels)] if labels else []),
        _runs(records),
        sections.limits_section(numbered),
        engine_pools_section(numbered),
        sections.memory_section(numbered),
        workload_sections(numbered, labels)[0] if labels else sections.burst_section(numbered),
        sections.watch_section(numbered),
    ]


def _runs(records: Sequence[Record]) -> Section:
    columns = {
        "outcome": [record.outcome.value for record in records],
        "KV tokens": [show_figure(CAPACITY, figure_of(record, CAPACITY)) for record in records],
        "error": list(map(sections.token_error, records)),
    }
    known = {name: cells for name, cells in columns.items() if set(cells) != {UNKNOWN}}
    section = runs_section("Runs", list(map(run_attributes, records)), known)
    about_error = ["error: how far the predicted KV tokens are from these."] * ("error" in known)
    return section._replace(lines=[*section.lines, *about_error])


def _outcomes(records: Sequence[Record]) -> Section:
    counts = Counter(record.outcome for record in records).most_common()
    rows = [[OUTCOME_WORDS[outcome], f"{count:,}"] for outcome, count in counts]
    return Section(
        "Outcomes", ["outcome", "runs"], rows if len(rows) > 1 else [], (), frozenset({0})
    )


def _commonest_failures(numbered: sections.Numbered) -> list[Section]:
    """One run of each. Of many runs, the reader needs to know which file to look at."""
    failed = [pair for pair in numbered if pair[1].outcome not in (Outcome.OK, Outcome.INCOMPLETE)]
    if len(numbered) <= _MOST_RUNS and len(few := sections.diagnosis_sections(failed)) <= 3:
        return few
    shown = []
    for outcome, count in Counter(r.outcome for _, r in failed).most_common(_MOST_FAILURES):
        number, record = next(pair for pair in failed if pair[1].outcome is outcome)
        name = record.origin_or_id if record.origin else f"Run {number}"
        others = f", like {count - 1:,} more" if count > 1 else ""
        title = f"{name}: {OUTCOME_WORDS[outcome]}{others}"
        shown.append(
            Section(title, lines=sections.findings_of(record)[:2] or [record.reason or ""])
        )
    return shown


def _advice(numbered: sections.Numbered) -> Section:
    """For the first run whose traffic met a limit."""
    limited = (
        (number, record)
        for number, record in numbered
        if record.diagnosis and record.diagnosis.is_limited
    )
    number, record = next(limited, (0, None))
    return Section(
        f"What limits run {number}", lines=sections.findings_of(record) if record else ()
    )


def _shortened(section: Section) -> Section:
    most_lines = _MOST_ROWS if section.header else _MOST_REMARKS
    more = max(len(section.rows) - _MOST_ROWS, 0) + max(len(section.lines) - most_lines, 0)
    lines = [*section.lines[:most_lines], *[f"There are {more:,} more."] * bool(more)]
    return section._replace(rows=section.rows[:_MOST_ROWS], lines=lines)
