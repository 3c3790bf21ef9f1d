"""Tells runs apart by what differs between them, and says the rest once."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from profiler.core.record import Record
from profiler.report.layout import Section
from profiler.report.text import show_value

_TABLE_WIDTH = 78


def facts_of(record: Record) -> dict[str, object]:
    return {
        "model": record.model,
        "engine": f"{record.engine}-{record.engine_version or 'unknown'}",
        "device": record.device,
        **({"from": _show_origin(record.origin)} if record.origin else {}),
        **record.settings,
        **record.env,
        **({"workload": record.workload.summary} if record.workload else {}),
        **({"extra_args": " ".join(record.extra_args)} if record.extra_args else {}),
        **({"compile_cache": record.compile_cache} if record.compile_cache else {}),
    }


def _show_origin(origin: str) -> str:
    return origin if "://" in origin else PurePath(origin).name.removesuffix("#1")


def split_facts(facts: Sequence[Mapping[str, object]]) -> tuple[list[str], list[str]]:
    """The names of the facts that vary, and the others as `name=value`."""
    names = list(dict.fromkeys(name for each in facts for name in each))
    varying = [
        name for name in names if len({show_value(each.get(name), True) for each in facts}) > 1
    ]
    common = [
        f"{name}={show_value(facts[0][name])}"
        for name in names
        if name not in varying and facts[0].get(name) is not None
    ]
    return varying, common


def runs_section(
    title: str, facts: Sequence[Mapping[str, object]], trailing: Mapping[str, Sequence[str]]
) -> Section:
    """A numbered row per run: the facts that vary, then the `trailing` columns."""
    varying, common = split_facts(facts)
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
