"""Reports as titled tables, and their rendering for a terminal or as Markdown."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from profiler.reporting.text import markdown_safe, printable, show_value

_GAP = "  "
_NARROWEST_COLUMN = 12
_TABLE_WIDTH = 78
_MOST_DEFAULTS_NAMED = 3
_SHOWN_WHOLE = ("hf_overrides",)
"""Its keys are the model's own, and may hold dots."""


class Section(NamedTuple):
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    """Sentences under the table."""
    text_columns: frozenset[int] = frozenset()
    """These are aligned left and wrapped if necessary. The other columns hold numbers."""


def with_content(sections: Iterable[Section]) -> list[Section]:
    return [each for each in sections if (each.rows if each.header else each.lines)]


def to_markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"### {markdown_safe(section.title)}")
        if section.rows:
            rule = [
                ":--" if i in section.text_columns else "--:" for i in range(len(section.header))
            ]
            rows = [list(map(markdown_safe, row)) for row in (section.header, *section.rows)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])))
        if section.lines:
            blocks.append("\n".join(f"- {markdown_safe(line)}" for line in section.lines))
    return "\n\n".join(blocks) + "\n"


def to_html(sections: Sequence[Section]) -> str:
    from profiler.core.notebook import html_table  # it loads pydantic, which --help does not need

    return "".join(
        html_table(each.title, each.header, each.rows)
        + "".join(f"<p>{escape(line)}</p>" for line in each.lines)
        for each in sections
    )


def to_text(sections: Sequence[Section], width: int = 80) -> str:
    blocks = []
    for section in sections:
        lines = _wrap(section.title, width, "")
        if section.rows:
            lines += _table(section, width)
        for line in section.lines:
            lines += _wrap(line, width, "  ")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _wrap(text: str, width: int, hanging: str) -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=hanging, break_on_hyphens=False)


def _table(section: Section, width: int) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in (section.header, *section.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    words = [
        max(len(word) for cell in column for word in f"{cell} -".split())
        for column in zip(*rows, strict=True)
    ]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width):
        # Break between words for as long as any column can, and only then within them.
        roomy = [i for i in section.text_columns if widths[i] > max(words[i], _NARROWEST_COLUMN)]
        widest = max(roomy or section.text_columns, key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _NARROWEST_COLUMN:
            break
        widths[widest] -= 1
    header, *body = (_row(row, widths, section.text_columns) for row in rows)
    rule = _GAP.join("-" * column_width for column_width in widths)
    return [*header, rule, *(line for row in body for line in row)]


def _row(cells: Sequence[str], widths: Sequence[int], text_columns: frozenset[int]) -> list[str]:
    wrapped = [
        [cell] if len(cell) <= width else _wrap(cell, width, "")
        for cell, width in zip(cells, widths, strict=True)
    ]
    lines = []
    for line in range(max(map(len, wrapped))):
        parts = (each[line] if line < len(each) else "" for each in wrapped)
        aligned = (
            part.ljust(widths[i]) if i in text_columns else part.rjust(widths[i])
            for i, part in enumerate(parts)
        )
        lines.append(_GAP.join(aligned).rstrip())
    return lines


def flattened(attributes: Mapping[str, object]) -> dict[str, object]:
    """Give each field of a nested setting a dotted name, so that a label holds only what varies."""
    flat: dict[str, object] = {}
    for name, value in attributes.items():
        if isinstance(value, dict) and value and name not in _SHOWN_WHOLE:
            flat |= flattened({f"{name}.{key}": each for key, each in value.items()})
        else:
            flat[name] = value
    return flat


def names_to_show(attributes: Mapping[str, object], varying: Sequence[str]) -> list[str]:
    """A run that sets none of what varies is named by what it leaves at the default."""
    if own := [name for name in varying if name in attributes]:
        return own
    roots = (name if name.startswith("env.") else name.partition(".")[0] for name in varying)
    return list(dict.fromkeys(roots))[:_MOST_DEFAULTS_NAMED]


def split_attributes(attributes: Sequence[Mapping[str, object]]) -> tuple[list[str], list[str]]:
    """Return the names of the attributes that vary, and the others as `name=value`."""
    names = list(dict.fromkeys(name for each in attributes for name in each))
    varying = [
        name for name in names if len({show_value(each.get(name), True) for each in attributes}) > 1
    ]
    common = [
        f"{name}={show_value(attributes[0][name])}"
        for name in names
        if name not in varying and attributes[0].get(name) is not None
    ]
    return varying, common


def runs_section(
    title: str, attributes: Sequence[Mapping[str, object]], trailing: Mapping[str, Sequence[str]]
) -> Section:
    """Make a numbered row per run: the attributes that vary, then the `trailing` columns."""
    attributes = list(map(flattened, attributes))
    varying, common = split_attributes(attributes)
    axes = {name: [show_value(each.get(name)) for each in attributes] for name in varying}
    numbers = {"#": [str(number) for number in range(1, len(attributes) + 1)]}
    columns = numbers | axes | dict(trailing)
    if sum(max(map(len, [name, *cells])) + 2 for name, cells in columns.items()) > _TABLE_WIDTH:
        joined = [
            " ".join(
                f"{name}={show_value(each.get(name))}" for name in names_to_show(each, varying)
            )
            for each in attributes
        ]
        columns = numbers | ({"settings": joined} if axes else {}) | dict(trailing)
    return Section(
        title,
        header=list(columns),
        rows=list(zip(*columns.values(), strict=True)),
        lines=[f"All runs: {' '.join(common)}"] if common else [],
        text_columns=frozenset(range(1, len(columns))),
    )
