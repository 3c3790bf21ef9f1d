"""Load records, report on them and compare them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler.analysis.compare import Gate, GateRules, run_gate
from profiler.analysis.compare.pairing import parse_ignored
from profiler.api.arguments import OnMessage, check_writable, ignore, path_list
from profiler.core.errors import InputError, sentence
from profiler.core.files import write_atomically
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY, Threshold, parse_thresholds
from profiler.records.infer import Overrides
from profiler.reporting.export import Format, GateFormat, render_sets, table_sections
from profiler.reporting.gate import render_gate
from profiler.reporting.layout import to_html
from profiler.runner.sources import Loaded, load_sides, load_sources
from profiler.store import Found, read_records

if TYPE_CHECKING:
    import pandas as pd


class Records(list[Record]):
    """A list that a notebook shows as a report."""

    def _repr_html_(self) -> str | None:
        found = [Found(each, "") for each in self]
        return to_html(table_sections(found, None, False, False)[:-1]) if found else None


def load_records(*sources: str | Path | Iterable[str | Path]) -> list[Record]:
    """Return the records in results folders. A damaged record is skipped with a warning."""
    records, problems = read_records(path_list(sources))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return Records(records)


def load_results(*sources: str | Path | Iterable[str | Path]) -> "pd.DataFrame":
    """Return one row per run, with the observed value, prediction and error of every figure."""
    from profiler.reporting.frame import run_frame  # compare does not need pandas

    return run_frame(load_records(*sources))


def load_workloads(*sources: str | Path | Iterable[str | Path]) -> "pd.DataFrame":
    """Return one row per workload of each run, with its KV in use, prediction and preemptions."""
    from profiler.reporting.frame import workload_frame

    return workload_frame(load_records(*sources))


def load_found(sources: Sequence[Path], on_skip: OnMessage) -> Loaded:
    loaded = load_sources(sources)
    if not loaded.found:
        raise InputError("\n".join([*loaded.damage, "No record could be read."]))
    for problem in loaded.damage:
        on_skip(problem)
    return loaded


def report(
    sources: Sequence[Path],
    form: Format | None,
    out: Path | None = None,
    *,
    width: int = 80,
    history: str | None = None,
    by_workload: bool = False,
    details: bool = False,
    rules: bool = False,
    on_skip: OnMessage = ignore,
) -> bytes:
    """Return the report, and write it to `out`. With no format, it is the records as JSON lines."""
    check_writable(out, *sources)
    loaded = load_found(sources, on_skip)
    if by_workload and not any(record.workloads for record in loaded.records):
        raise InputError("None of these runs has a workload. Leave out --by-workload.")
    if form is None:
        content = "".join(record.model_dump_json() + "\n" for record in loaded.records).encode()
    else:
        content = render_sets(
            loaded.found, form, width, history, loaded.damage, by_workload, details, rules
        )
    if out:
        write_atomically(out, content)
    return content


def compare(
    base: Path,
    new: Path | None,
    overrides: Mapping[str, Any],
    *,
    max_loss: str | None = None,
    thresholds: Mapping[str, str] | None = None,
    ignored: Sequence[str] = (),
    allow_missing: bool = False,
    out: Path | None = None,
    out_format: GateFormat = GateFormat.TABLE,
) -> Gate:
    """Compare two sets of records, or the last two versions in `base`, and write `out`."""
    check_writable(out, base, new)
    rules = GateRules(read_thresholds(max_loss, thresholds), parse_ignored(ignored), allow_missing)
    before, after, problems = load_sides(base, new, Overrides.parse(**overrides))
    gate = run_gate(before, after, rules, problems)
    if out:
        write_atomically(out, render_gate(gate, out_format))
    return gate


def read_thresholds(max_loss: str | None, others: Mapping[str, str] | None) -> dict[str, Threshold]:
    capacity = {} if max_loss is None else {CAPACITY: max_loss}
    try:
        return parse_thresholds({**(others or {}), **capacity})
    except ValueError as error:
        raise InputError(sentence(str(error))) from error
