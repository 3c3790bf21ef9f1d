"""The result of `kvscope compare`: its verdict and its tables, in each format."""

import json
from collections import Counter
from collections.abc import Sequence

from profiler.analysis.compare import Comparison, Gate, Status
from profiler.analysis.compare.workloads import (
    KV_USED,
    WorkloadSide,
)
from profiler.core.thresholds import CAPACITY
from profiler.core.units import counted
from profiler.reporting.ci_formats import bencher_metrics, github_benchmarks, junit_report
from profiler.reporting.comparison import CAUSE_LABELS, as_json, as_shown, headline, remarks_on
from profiler.reporting.export import GateFormat
from profiler.reporting.labels import workload_labels
from profiler.reporting.layout import Section, runs_section, to_markdown, to_text, with_content
from profiler.reporting.text import numbered_remarks, show_figure

_MOST_IN_MARKDOWN = 100
"""A comment on GitHub holds 65,536 characters."""


def verdict_line(gate: Gate) -> str:
    counts = Counter(each.status for each in gate.comparisons)
    parts = [f"{counts[status]:,} {status}" for status in Status if counts[status]]
    parts += [f"{len(gate.damage):,} damaged"] if gate.damage else []
    simulated = [each.subject.typical.is_simulated for each in gate.comparisons]
    how = (" (simulated)" if all(simulated) else " (partly simulated)") * any(simulated)
    return f"{'Passed' if gate.passes else 'Failed'}{how}: {', '.join(parts)}"


def conclusion(gate: Gate) -> str:
    """The reason for the verdict, in a sentence."""
    failing = list(filter(gate.fails_on, gate.comparisons))
    stopped = [
        each
        for each in failing
        if each.status is Status.REGRESSED and each.base and each.base.started
        if each.new and not (each.new.started or each.new.with_capacity)
    ]
    if stopped:
        return f"{counted(len(stopped), 'run')} that started before no longer started."
    changes = [each.capacity for each in gate.comparisons if each.capacity]
    lost = [each for each in changes if each.status is Status.REGRESSED and each.change]
    if failing and not lost:
        if all(each.status is Status.REMOVED for each in failing):
            return f"{counted(len(failing), 'run')} of the base could not be checked in full."
        return f"{counted(len(failing), 'run')} became worse, though no loss of capacity shows."
    if gate.damage and not lost:
        return "Some results could not be read, so a loss cannot be ruled out."
    measured = [each for each in lost or changes if each.change is not None]
    if not measured:
        return "No start that worked before fails now."
    worst = min(measured, key=lambda each: each.share)
    if not any(each.change for each in measured):
        return "KV capacity did not change."
    if worst.share >= 0:
        most, ending = max(each.share for each in measured), " at most" * (len(measured) > 1)
        return f"KV capacity did not fall, and rose by {most:.1%}{ending}."
    amount = f"{-(worst.change or 0):,.0f} tokens ({-worst.share:.1%})"
    where = " in the worst run" * (len(gate.comparisons) > 1)
    allowed = f"the {worst.threshold.text} allowed"
    is_noise = -(worst.change or 0) > worst.threshold.allowance(worst.base or 0)
    verdict = (
        f"more than {allowed}" if lost else "within noise" if is_noise else f"within {allowed}"
    )
    return f"KV capacity fell by {amount}{where}, which is {verdict}."


def gate_sections(gate: Gate, most: int | None = None) -> list[Section]:
    """Show at most `most` comparisons, the worst first."""
    ranks = list(Status)
    ordered = sorted(gate.comparisons, key=lambda each: ranks.index(each.status))[:most]
    numbered = list(enumerate(ordered, start=1))
    lines = numbered_remarks((number, headline(each)) for number, each in numbered)
    if hidden := len(gate.comparisons) - len(ordered):
        lines.append(f"{hidden:,} more are not shown; --json has them all.")
    if removed := [e for e in ordered if e.status is Status.REMOVED and gate.fails_on(e)]:
        missing = "run or workload" if any(each.workloads for each in removed) else "run"
        lines.append(f"A missing {missing} fails the gate, unless you give --allow-missing.")
    remarks = ((number, text) for number, each in numbered for text in remarks_on(each))
    sections = [
        Section(verdict_line(gate), lines=[conclusion(gate), *gate.damage[:most], *lines]),
        *([_runs(ordered)] if ordered else []),
        _causes(numbered),
        _workloads(numbered, most),
        Section("Details", lines=numbered_remarks(remarks)),
    ]
    return with_content(sections)


def _runs(comparisons: Sequence[Comparison]) -> Section:
    def tokens(each: Comparison, side: str) -> str:
        repeats = getattr(each, side)
        capacity = getattr(each.capacity, side, None)
        if capacity is None and repeats and repeats.started:
            capacity = repeats.median(CAPACITY)
        return show_figure(CAPACITY, capacity)

    trailing = {side: [tokens(each, side) for each in comparisons] for side in ("base", "new")}
    trailing["status"] = [each.status for each in comparisons]
    attributes = [
        {**as_shown(each.subject.asked), "version": each.subject.version}
        | ({"build": source} if (source := each.subject.build.source) else {})
        for each in comparisons
    ]
    section = runs_section("KV capacity, in tokens", attributes, trailing)
    last = len(section.header) - 1
    return section._replace(text_columns=section.text_columns - {last - 2, last - 1})


def _causes(numbered: Sequence[tuple[int, Comparison]]) -> Section:
    splits = {number: each.split.tokens for number, each in numbered if each.token_change}
    causes = [cause for cause in CAUSE_LABELS if any(each.get(cause) for each in splits.values())]
    return Section(
        "Causes, in tokens",
        header=["#", *(CAUSE_LABELS[cause].removeprefix("peak ") for cause in causes), "change"],
        rows=[
            [str(number), *(f"{n:+,}" if n else "0" for n in (*map(each.get, causes), total))]
            for number, each in splits.items()
            for total in [sum(each.values())]
        ],
    )


def _workloads(numbered: Sequence[tuple[int, Comparison]], most: int | None) -> Section:
    changes = [(number, each) for number, pair in numbered for each in pair.workloads]
    labels = workload_labels(each.workload for _, each in changes)

    def kv_used(side: WorkloadSide | None) -> str:
        if side and not side.served:
            return side.outcome
        return show_figure(KV_USED, side.kv_used_bytes if side else None)

    def preemptions(side: WorkloadSide | None) -> str:
        return show_figure("preemptions", side.preemptions if side else None)

    rows = [
        [
            str(number),
            labels[each.workload],
            kv_used(each.base),
            kv_used(each.new),
            f"{preemptions(each.base)} → {preemptions(each.new)}",
            each.status,
        ]
        for number, each in changes[:most]
    ]
    lines = []
    if hidden := len(changes) - len(rows):
        lines.append(f"{hidden:,} more are not shown; --json has them all.")
    if not any(KV_USED in pair.changes for _, pair in numbered):
        lines.append("To gate KV used and new preemptions, add --threshold kv_cache_used_peak=1%.")
    return Section(
        "KV used under each workload",
        header=["#", "workload", "base", "new", "preempted", "status"],
        rows=rows,
        lines=lines,
        text_columns=frozenset({1, 5}),
    )


def render_gate(gate: Gate, form: GateFormat, width: int = 80) -> bytes:
    match form:
        case GateFormat.TABLE:
            text = to_text(gate_sections(gate), width)
        case GateFormat.MARKDOWN:
            text = to_markdown(gate_sections(gate, _MOST_IN_MARKDOWN))
        case GateFormat.JSON:
            rows = (as_json(each, gate.fails_on(each)) for each in gate.comparisons)
            text = "".join(f"{json.dumps(row)}\n" for row in rows)
        case GateFormat.JUNIT:
            text = junit_report(gate)
        case GateFormat.BENCHER:
            text = json.dumps(bencher_metrics(gate), indent=2) + "\n"
        case GateFormat.GITHUB_ACTION_BENCHMARK:
            text = json.dumps(github_benchmarks(gate), indent=2) + "\n"
    return text.encode()
