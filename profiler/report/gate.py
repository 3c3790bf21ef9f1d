"""A gate's result, for a terminal or a pull request."""

from collections import Counter
from collections.abc import Sequence

from profiler.analysis.compare import Comparison, Gate, Status
from profiler.core.thresholds import CAPACITY
from profiler.report.axes import runs_section
from profiler.report.change import CAUSE_LABELS, headline, remarks_on
from profiler.report.layout import Section, with_content
from profiler.report.text import numbered_remarks, show_figure


def verdict_of(gate: Gate) -> str:
    counts = Counter(each.status for each in gate.comparisons)
    parts = [f"{counts[status]:,} {status}" for status in Status if counts[status]]
    parts += [f"{len(gate.damage):,} damaged"] if gate.damage else []
    return f"{'Passed' if gate.passes else 'Failed'}: {', '.join(parts)}"


def gate_sections(gate: Gate, most: int | None = None) -> list[Section]:
    """The worst come first, and `most` of them are shown."""
    ranks = list(Status)
    ordered = sorted(gate.comparisons, key=lambda each: ranks.index(each.status))[:most]
    numbered = list(enumerate(ordered, start=1))
    lines = numbered_remarks((number, headline(each)) for number, each in numbered)
    if hidden := len(gate.comparisons) - len(ordered):
        lines.append(f"{hidden:,} more are not shown; --json has them all.")
    if any(each.status is Status.REMOVED and gate.fails_on(each) for each in ordered):
        lines.append("A missing run fails the gate, unless you give --allow-missing.")
    remarks = ((number, text) for number, each in numbered for text in remarks_on(each))
    sections = [
        Section(verdict_of(gate), lines=[*gate.damage[:most], *lines]),
        *([_runs(ordered)] if ordered else []),
        _causes(numbered),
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
    facts = [{**each.subject.asked, "version": each.subject.version} for each in comparisons]
    section = runs_section("KV capacity, in tokens", facts, trailing)
    last = len(section.header) - 1
    return section._replace(text_columns=section.text_columns - {last - 2, last - 1})


def _causes(numbered: Sequence[tuple[int, Comparison]]) -> Section:
    splits = {number: each.split.tokens for number, each in numbered if each.token_change}
    causes = [cause for cause in CAUSE_LABELS if any(each[cause] for each in splits.values())]
    return Section(
        "Causes, in tokens",
        header=["#", *(CAUSE_LABELS[cause].removeprefix("peak ") for cause in causes), "change"],
        rows=[
            [str(number), *(f"{n:+,}" if n else "0" for n in (*map(each.get, causes), total))]
            for number, each in splits.items()
            for total in [sum(each.values())]
        ],
    )
