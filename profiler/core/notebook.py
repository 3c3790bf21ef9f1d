"""The tables that results show in a notebook."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from profiler.core.figures import FIGURE_NAMES, LABELS, Figures
from profiler.core.units import format_bytes


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"
    return f"<p><b>{escape(title)}</b></p>{table if body else ''}"


def figures_table(title: str, columns: Mapping[str, Figures | None]) -> str:
    known = {name: figures.known() for name, figures in columns.items() if figures}
    rows = (
        [LABELS[name], *(_shown(name, each.get(name)) for each in known.values())]
        for name in FIGURE_NAMES
        if any(name in each for each in known.values())
    )
    return html_table(title, ["figure", *known], rows)


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return format_bytes(value) if name.endswith("_bytes") else f"{round(value, 2):,}"
