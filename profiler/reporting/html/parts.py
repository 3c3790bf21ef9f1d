"""The building blocks of the HTML page. A chart is the JSON that plotly.js takes."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from profiler.analysis.compare.pairing import in_effect
from profiler.core.record import Record
from profiler.core.units import GIB, MIB
from profiler.reporting.labels import run_attributes
from profiler.reporting.layout import Section, flattened, names_to_show, split_attributes
from profiler.reporting.text import printable, show_value
from profiler.store import Found, RunFolder

Trace = dict[str, Any]
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7a5195", "#8c6d31")
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
GREY, RED = "#8b949e", "#cf222e"
RING = {"symbol": "circle-open", "size": 17, "color": RED, "line": {"width": 2}}
_SHOWN_WITHOUT_NAME = ("model", "engine", "device", "from")


class Run(NamedTuple):
    number: int
    record: Record
    differences: Sequence[str]
    """The attributes in which it differs from the other runs."""
    folder: RunFolder | None
    keywords: str = ""
    """What else a filter finds it by: its file, and the settings that it left at the default."""

    @property
    def label(self) -> str:
        return " ".join(self.differences) or self.record.model

    @property
    def title(self) -> str:
        return f"#{self.number} {self.label}"


class Unit(NamedTuple):
    name: str
    size: int

    @classmethod
    def fitting(cls, sizes: Iterable[float | None]) -> "Unit":
        return cls("GiB", GIB) if max(filter(None, sizes), default=0) >= GIB else cls("MiB", MIB)

    def of(self, size: float | None) -> float | None:
        return None if size is None else round(size / self.size, 3)


@dataclass(frozen=True)
class Chart:
    title: str
    data: Sequence[Trace]
    layout: dict[str, Any]


@dataclass(frozen=True)
class View:
    """A group of charts that the reader picks from a list."""

    name: str
    charts: Sequence[Chart]
    lines: Sequence[str] = ()
    opens_first: bool = False


@dataclass(frozen=True)
class Panel:
    key: str
    title: str
    lead: str
    """How to read it, or why it is empty."""
    charts: Sequence[Chart] = ()
    views: Sequence[View] = ()
    sections: Sequence[Section] = ()
    bars: dict[str, Any] | None = None
    """The data of the bar chart that is split into pages."""
    keywords: Sequence[str] = ()
    """For each row of the first section."""

    @property
    def is_empty(self) -> bool:
        return not (self.charts or self.views or self.sections or self.bars)


def number_runs(found: Sequence[Found]) -> tuple[list[Run], list[str]]:
    """Return the runs, and the attributes that they all share."""
    has_sets = len({each.group for each in found if each.folder}) > 1
    attributes = [
        flattened(run_attributes(each.record))
        | ({"set": each.group} if has_sets and each.folder else {})
        for each in found
    ]
    varying, common = split_attributes(attributes)
    settings = [name for name in varying if name != "from"]
    labels = [attribute_labels(own, settings) for own in attributes]
    uses = Counter(map(tuple, labels))
    runs = []
    for number, (each, own, label) in enumerate(zip(found, attributes, labels, strict=True), 1):
        needs_file = uses[tuple(label)] > 1 and "from" in varying and "from" in own
        defaults = ((name, in_effect(each.record, name)) for name in settings if name not in own)
        keywords = [f"{name}={show_value(value)}" for name, value in defaults if value is not None]
        keywords += [each.record.outcome, str(own.get("from", ""))]
        label = [*label, str(own["from"])] if needs_file else label
        runs.append(Run(number, each.record, label, each.folder, " ".join(keywords)))
    return runs, common


def attribute_labels(attributes: dict[str, object], varying: Sequence[str]) -> list[str]:
    return [_label(name, attributes.get(name)) for name in names_to_show(attributes, varying)]


def _label(name: str, value: object) -> str:
    text = show_value(value)
    if name not in _SHOWN_WITHOUT_NAME or value is None:
        return f"{name}={text}"
    return f"{name}={text}" if text == "unknown" else text.removesuffix("-unknown")


def chart_label(text: str, width: int = 44) -> str:
    """Escape and wrap a label: plotly.js interprets tags and does not wrap."""
    lines = [""]
    for word in printable(text).split():
        if lines[-1] and len(lines[-1]) + len(word) >= width:
            lines.append("")
        lines[-1] += f"{word} "
    return "<br>".join(html.escape(line.strip(), quote=False) for line in lines)


def axis(title: str, **options: object) -> dict[str, Any]:
    return {"title": {"text": chart_label(title)}, **options}


def scale_for(values: Iterable[float]) -> dict[str, Any]:
    """Use a log scale if the values span too much for a linear one."""
    known = list(values)
    if known and min(known) > 0 and max(known) / min(known) > 30:
        step = 1 if max(known) / min(known) > 300 else "D2"
        return {"type": "log", "dtick": step, "tickformat": "~s" if min(known) > 1000 else ",~f"}
    return {"rangemode": "tozero"}


def points(name: str, colour: str, rows: Sequence[tuple[Any, Any, str]], **options: Any) -> Trace:
    """Each row has x, y and the hover text."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": chart_label(name),
        "x": [row[0] for row in rows],
        "y": [row[1] for row in rows],
        "hovertext": [chart_label(row[2]) for row in rows],
        "hoverinfo": "text",
        "marker": {"color": colour, "size": 8 if len(rows) < 200 else 5, "opacity": 0.8},
        "line": {"color": colour, "width": 1.5},
    } | options


def distinct_points(
    name: str, colour: str, rows: Sequence[tuple[float | None, float, str]]
) -> Trace:
    """Draw only the first of several points that would overlap."""
    spots: dict[str, tuple[float | None, float, str]] = {}
    for row in rows:
        spots.setdefault(f"{row[0] or 0:.3g} {row[1]:.2g}", row)
    return points(name, colour, list(spots.values()))
