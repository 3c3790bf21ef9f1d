"""Tells runs apart by what differs between them, and says the rest once."""

from collections.abc import Mapping, Sequence

from profiler.report.layout import Section
from profiler.report.text import show_value

_TABLE_WIDTH = 78


def runs_section(
    title: str, facts: Sequence[Mapping[str, object]], trailing: Mapping[str, Sequence[str]]
) -> Section:
    """A numbered row per run: the facts that vary, then the `trailing` columns."""
    names = list(dict.fromkeys(name for each in facts for name in each))
    varying = [
        name for name in names if len({show_value(each.get(name), True) for each in facts}) > 1
    ]
    common = [
        f"{name}={show_value(facts[0][name])}"
        for name in names
        if name not in varying and facts[0].get(name) is not None
    ]
    axes = {name: [show_value(each.get(name)) for each in facts] for name in varying}
    numbers = {"#": [str(number) for number in range(1, len(facts) + 1)]}
    columns = numbers | axes | dict(trailing)
    if sum(max(map(len, [name, *cells])) + 2 for name, cells in columns.items()) > _TABLE_WIDTH:
        joined = [
            " ".join(f"{name}={cells[row]}" for name, cells in axes.items() if name in facts[row])
            for row in range(len(facts))
        ]
        columns = numbers | ({"settings": joined} if axes else {}) | dict(trailing)
    return Section(
        title,
        header=list(columns),
        rows=list(zip(*columns.values(), strict=True)),
        lines=[f"All runs: {' '.join(common)}"] if common else [],
        text_columns=frozenset(range(1, len(columns))),
    )
