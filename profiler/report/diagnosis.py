"""Why each failed start failed and what would mend it, and what the healthy ones reserved."""

from collections import defaultdict
from collections.abc import Sequence

from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.report.layout import Section
from profiler.report.text import numbered_remarks, show_ranges

_CHECKS = {"model": " [checked with the model]", "figures": " [from the engine's figures]"}


def diagnosis_sections(numbered: Sequence[tuple[int, Record]]) -> list[Section]:
    pools = []
    failures: dict[tuple[str, ...], list[tuple[int, Record]]] = defaultdict(list)
    for number, record in numbered:
        if record.outcome is not Outcome.OK:
            failures[_heading(record), *_findings(record)].append((number, record))
        elif record.diagnosis:
            pools.append((number, record.diagnosis.summary))
    sections = [Section("What the pool holds", lines=numbered_remarks(pools))] if pools else []
    for (heading, *findings), runs in failures.items():
        reasons = dict.fromkeys(f"Reason: {each.reason}" for _, each in runs if each.reason)
        title = f"Run{'s' * (len(runs) > 1)} {show_ranges(n for n, _ in runs)}: {heading}"
        if lines := [*findings[:1], *reasons, *findings[1:]]:
            sections.append(Section(title, lines=lines))
    return sections


def _heading(record: Record) -> str:
    stage = record.diagnosis.stage if record.diagnosis else record.last_phase
    return f"{record.outcome}{f', in phase {stage}' if stage else ''}"


def _findings(record: Record) -> list[str]:
    if record.diagnosis is None:
        return []
    changes = (
        f"{'Or' if index else 'Try'}: {each.text}{_CHECKS.get(each.checked_by or '', '')}"
        for index, each in enumerate(record.diagnosis.remedies)
    )
    return [record.diagnosis.summary, *changes]
