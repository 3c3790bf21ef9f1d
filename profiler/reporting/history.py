"""Each figure over versions or dates, with significant changes marked."""

from collections.abc import Iterator, Sequence

from profiler.analysis.compare.history import FIGURES, History, Point, histories
from profiler.core.figures import LABELS
from profiler.core.thresholds import CAPACITY
from profiler.reporting.comparison import (
    capacity_change,
    configuration_name,
    show_difference,
    signed,
)
from profiler.reporting.layout import Section
from profiler.reporting.text import show_figure
from profiler.store import Found

_MARK = "*"
_MOST_SHOWN = 50


def history_sections(found: Sequence[Found], order: str | None = None) -> list[Section]:
    every = stepped_first(histories(found, order))
    sections = list(map(history_section, every[:_MOST_SHOWN]))
    if hidden := every[_MOST_SHOWN:]:
        stepped = sum(map(has_stepped, hidden))
        note = f"{len(hidden):,} more are not shown, of which {stepped:,} changed."
        sections.append(Section("Other histories", lines=[f"{note} `kvscope compare` lists all."]))
    return sections


def has_stepped(history: History) -> bool:
    return any(point.stepped for point in history.points)


def stepped_first(every: Sequence[History]) -> list[History]:
    return sorted(every, key=lambda each: not has_stepped(each))


def shown_figures(history: History) -> list[str]:
    return [
        name
        for name in FIGURES
        if any(point.repeats.started and point.repeats.values(name) for point in history.points)
    ]


def history_section(history: History) -> Section:
    figures = shown_figures(history)
    return Section(
        f"History of {configuration_name(history.asked)}",
        header=["at", *("capacity" if name == CAPACITY else LABELS[name] for name in figures)],
        rows=[[point.label, *(_cell(point, name) for name in figures)] for point in history.points],
        lines=[f"{_MARK} {step}" for step in steps_of(history)]
        or ["No figure changed significantly."],
        text_columns=frozenset({0}),
    )


def _cell(point: Point, figure: str) -> str:
    value = point.repeats.median(figure) if point.repeats.started else None
    return _MARK * (figure in point.stepped) + show_figure(figure, value)


def steps_of(history: History) -> Iterator[str]:
    for point in history.points:
        if point.stepped and point.change:
            others = (each for each in point.change.differences if each.new != point.label)
            aside = "; ".join(map(show_difference, others))
            yield f"At {point.label}: {describe_step(point)}" + (f" ({aside})" if aside else "")


def describe_step(point: Point) -> str:
    change = point.change
    assert change is not None
    if "outcome" in point.stepped and change.base:
        return f"{change.base.typical.outcome} → {point.repeats.typical.outcome}"
    if CAPACITY in point.stepped:
        return capacity_change(change)
    sizes = ((name, change.changes[name].change or 0) for name in point.stepped)
    return ", ".join(
        f"{LABELS[name]} {signed(show_figure(name, abs(size)), size)}" for name, size in sizes
    )
