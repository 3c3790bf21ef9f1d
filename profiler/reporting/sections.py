"""The sections of the report on a set of records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from profiler.analysis.compare.pairing import lists_workloads
from profiler.core.figures import FIGURE_NAMES, LABELS, PART_OF, RESIDENT, Outcome
from profiler.core.record import Record, Watch
from profiler.core.units import GIB, MIB
from profiler.reporting.engine_pools import engine_pools_section
from profiler.reporting.frame import (
    baseline_errors,
    figure_frame,
    observed_need_bytes,
    relative_error,
)
from profiler.reporting.graph_overhead import graph_overheads
from profiler.reporting.labels import labels_in, run_attributes, run_number
from profiler.reporting.layout import Section, runs_section, with_content
from profiler.reporting.simulation import about_simulations, simulated_section
from profiler.reporting.text import (
    numbered_remarks,
    show_error,
    show_figure,
    show_number,
    show_ranges,
    show_seconds,
    show_size,
)
from profiler.reporting.workloads import preemption_section, workload_sections

Numbered = Sequence[tuple[int, Record]]
_MOST_REMEDIES = 3
_CHECKS = {"model": " [checked with the model]", "figures": " [from the engine's figures]"}
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 40


def report_sections(records: Sequence[Record], rules: bool = True) -> list[Section]:
    numbered = list(enumerate(records, start=1))
    labels = labels_in(records) if any(map(lists_workloads, records)) else None
    sections = [
        Section("Simulated, not measured", lines=about_simulations(numbered)),
        *([preemption_section(numbered, labels)] if labels else []),
        _runs(records),
        limits_section(numbered),
        engine_pools_section(numbered),
        memory_section(numbered),
        _drafter_and_lora(numbered),
        _against_prediction(records),
        simulated_section(numbered),
        _pool_by_source(numbered),
        *(workload_sections(numbered, labels) if labels else [burst_section(numbered)]),
        watch_section(numbered),
        graphs_section(records),
        *([baselines_section(numbered)] if rules else []),
        *diagnosis_sections(numbered),
        *remark_sections(numbered),
    ]
    return with_content(sections)


def _runs(records: Sequence[Record]) -> Section:
    trailing = {
        "outcome": [record.outcome.value for record in records],
        "id": [record.id for record in records],
    }
    return runs_section("Runs", list(map(run_attributes, records)), trailing)


def token_error(record: Record) -> str:
    predicted = record.predicted.kv_cache_tokens if record.predicted else None
    return show_error(relative_error(record.observed.kv_cache_tokens, predicted))


def memory_section(numbered: Numbered) -> Section:
    sizes = {
        number: [
            *(getattr(record.figures, name) for name in RESIDENT),
            record.unexplained_bytes,
            record.figures.device_peak_bytes,
            record.figures.activation_bytes,
        ]
        for number, record in numbered
        if record.figures.known().keys() & {*RESIDENT, "device_peak_bytes"}
    }
    records = dict(numbered)
    largest = max((size or 0 for row in sizes.values() for size in row), default=0)
    unit, scale, pattern = ("GiB", GIB, ",.2f") if largest >= 8 * GIB else ("MiB", MIB, ",.1f")
    on_host = [n for n, r in numbered if n in sizes and r.sampling and r.sampling.kind == "host"]
    lines = [
        "other: the rest of the sampled peak. activation: the headroom that the engine keeps for a "
        "full step. A dash is unknown, not zero."
    ]
    if on_host:
        lines.append(f"Runs {show_ranges(on_host)}: the peak is host memory, not GPU memory.")
    return Section(
        f"Where the memory went ({unit} per device)",
        header=["#", *(LABELS[name] for name in RESIDENT), "other", "peak", "activation"],
        rows=[
            [
                run_number(number, records[number]),
                *(show_number(size and size / scale, pattern) for size in row),
            ]
            for number, row in sizes.items()
        ],
        lines=lines,
    )


def _drafter_and_lora(numbered: Numbered) -> Section:
    if not any(getattr(record.figures, name) for _, record in numbered for name in PART_OF):
        return Section("")
    columns = {
        "weights_bytes": "model weights",
        "drafter_weights_bytes": "drafter weights",
        "lora_bytes": "LoRA buffers",
        "kv_cache_bytes": "model KV",
        "drafter_kv_cache_bytes": "drafter KV",
    }
    return Section(
        "The weights and the KV pool, by owner (per device)",
        header=["#", *columns.values()],
        rows=[
            [
                run_number(number, record),
                *(show_size(record.figures.less_its_parts(name)) for name in columns),
            ]
            for number, record in numbered
            if record.figures.known().keys() & PART_OF.keys()
        ],
    )


def _against_prediction(records: Sequence[Record]) -> Section:
    frame = figure_frame(records).dropna(subset=["observed", "predicted"])
    frame["order"] = frame["figure"].map(FIGURE_NAMES.index)
    runs_by_row = defaultdict(list)
    for row in frame.sort_values(["order", "run"]).to_dict("records"):
        name = row["figure"]
        error = None if pd.isna(row["error"]) else row["error"]
        shown = show_figure(name, row["observed"]), show_figure(name, row["predicted"])
        runs_by_row[LABELS[name], *shown, show_error(error), row["source"]].append(row["run"] + 1)
    return Section(
        "Observed against predicted",
        header=["figure", "runs", "observed", "predicted", "error", "source"],
        rows=[[label, show_ranges(runs), *rest] for (label, *rest), runs in runs_by_row.items()],
        text_columns=frozenset({0, 1, 5}),
    )


def _pool_by_source(numbered: Numbered) -> Section:
    rows = []
    for number, record in numbered:
        reported = {
            name: figures.get("kv_cache_bytes") for name, figures in record.witnesses.items()
        }
        sampled = reported.get("nvml", reported.get("host"))
        if record.outcome is Outcome.OK and len(list(filter(None, reported.values()))) > 1:
            gap = relative_error(record.observed.kv_cache_bytes, sampled)
            sizes = reported.get("probe"), reported.get("log"), sampled
            rows.append([str(number), *map(show_size, sizes), show_error(gap)])
    return Section(
        "The KV pool, by source", ["#", "probe", "log", "sampled increase", "sampling error"], rows
    )


def burst_section(numbered: Numbered) -> Section:
    """For runs of one burst each."""
    return Section(
        "Under the workload",
        header=[
            "#",
            "KV reserved",
            "KV used",
            "running",
            "preempted",
            "median latency",
            "tokens/s",
        ],
        rows=[
            [
                str(number),
                show_size(record.observed.kv_cache_bytes),
                show_size(record.observed.kv_cache_used_peak_bytes),
                show_number(load.peak_running),
                show_number(load.preemptions),
                show_seconds(load.median_latency_s),
                show_number(load.output_tokens_per_s, ",.1f"),
            ]
            for number, record in numbered
            if (load := record.workload_result)
        ],
    )


def graphs_section(records: Sequence[Record]) -> Section:
    overheads = graph_overheads(records)
    sizes = [(each.engine_bytes, each.sampled_bytes, each.difference_bytes) for each in overheads]
    reasons = [(n, why) for n, each in enumerate(overheads, 1) if (why := each.why_no_difference)]
    return Section(
        "CUDA-graph overhead",
        header=["#", "engine's figure", "NVML increase", "against graphs off"],
        rows=[[str(n), *map(show_size, row)] for n, row in enumerate(sizes, start=1) if any(row)],
        lines=[
            "'Against graphs off' needs the same run with cudagraph_mode NONE.",
            *numbered_remarks(reasons),
        ],
    )


def baselines_section(numbered: Numbered) -> Section:
    runs_by_row = defaultdict(list)
    for number, record in numbered:
        if errors := baseline_errors(record):
            need = show_size(observed_need_bytes(record))
            runs_by_row[need, *map(show_error, errors.values())].append(number)
    return Section(
        "Memory for one full-length request, against the rules of thumb",
        header=["runs", "observed", "our model", "parameters × 1.2", "(weights + KV) × 1.05"],
        rows=[[show_ranges(runs), *row] for row, runs in runs_by_row.items()],
        text_columns=frozenset({0}),
    )


def limits_section(numbered: Numbered) -> Section:
    return _remarks("Limits", limits_found(numbered))


def limits_found(numbered: Numbered) -> list[tuple[int, str]]:
    return [(n, r.search.conclusion) for n, r in numbered if r.search and r.search.conclusion]


def remark_sections(numbered: Numbered) -> list[Section]:
    return [
        _remarks("Warnings", ((n, text) for n, r in numbered for text in r.warnings)),
        _remarks("Notes", ((n, text) for n, r in numbered for text in _notes(r))),
    ]


def _notes(record: Record) -> tuple[str, ...]:
    of_prediction = record.prediction.warnings if record.prediction else ()
    if record.is_simulated:  # they do not hold for the simulated figures
        of_prediction = tuple(
            f"Of the prediction only: {text}"
            for text in of_prediction
            if text not in record.warnings
        )
    return (*record.notes, *of_prediction)


def _remarks(title: str, remarks: Iterable[tuple[int, str]]) -> Section:
    return Section(title, lines=numbered_remarks(remarks))


def diagnosis_sections(numbered: Sequence[tuple[int, Record]]) -> list[Section]:
    pools = []
    failures: dict[tuple[str, ...], list[tuple[int, Record]]] = defaultdict(list)
    for number, record in numbered:
        if record.outcome is not Outcome.OK:
            failures[_heading(record), *findings_of(record)].append((number, record))
        elif record.diagnosis:
            text = " ".join(findings_of(record))
            pools.append((number, "Simulated. " * record.is_simulated + text))
    sections = [Section("What fits in the KV pool", lines=numbered_remarks(pools))] if pools else []
    for (heading, *findings), runs in failures.items():
        reasons = dict.fromkeys(f"Reason: {each.reason}" for _, each in runs if each.reason)
        title = f"Run{'s' * (len(runs) > 1)} {show_ranges(n for n, _ in runs)}: {heading}"
        if lines := [*findings[:1], *reasons, *findings[1:]]:
            sections.append(Section(title, lines=lines))
    return sections


def _heading(record: Record) -> str:
    stage = record.diagnosis.stage if record.diagnosis else record.last_phase
    mark = " (simulated)" * record.is_simulated
    return f"{record.outcome}{f', in phase {stage}' if stage else ''}{mark}"


def findings_of(record: Record) -> list[str]:
    if record.diagnosis is None:
        return []
    if record.outcome is Outcome.OK and not (record.watch or record.diagnosis.is_limited):
        return [record.diagnosis.summary]  # a scenario's light workload is no reason to shrink
    changes = (
        f"{'Or' if index else 'Try'}: {each.text}{_CHECKS.get(each.checked_by or '', '')}"
        for index, each in enumerate(record.diagnosis.remedies[:_MOST_REMEDIES])
    )
    return [record.diagnosis.summary, *changes]


def watch_section(numbered: Sequence[tuple[int, Record]]) -> Section:
    watched = [(number, record, record.watch) for number, record in numbered if record.watch]
    lines = [
        f"#{number}: KV in use, 0 to {record.peak_kv_usage:.1%}: {_bars(watch)}"
        for number, record, watch in watched
        if record.peak_kv_usage
    ]
    lines += [
        f"#{number}: {total:,} preemptions since the server started. Its KV pool is sometimes "
        "full, and requests are then recomputed."
        for number, _, watch in watched
        if (total := (watch.preemptions_before or 0) + (watch.preemptions or 0))
    ]
    return Section(
        "While it was watched",
        header=["#", "time", "KV median", "KV peak", "most running", "preempted"],
        rows=[
            [
                str(number),
                f"{watch.duration_s:,.0f} s",
                *(
                    show_number(share, ".1%")
                    for share in (watch.median_kv_usage, record.peak_kv_usage)
                ),
                *(show_number(count, ",") for count in (watch.peak_running, watch.preemptions)),
            ]
            for number, record, watch in watched
        ],
        lines=lines,
    )


def _bars(watch: Watch) -> str:
    """Draw KV usage over time. A dot marks a period with no reading."""
    count = min(len(watch.timeline), _MOST_BARS)
    buckets: list[list[float]] = [[] for _ in range(count)]
    for index, moment in enumerate(watch.timeline):
        if moment.kv_usage is not None:
            buckets[index * count // len(watch.timeline)].append(moment.kv_usage)
    peak = max(max(each, default=0) for each in buckets) or 1
    top = len(_BARS) - 1
    return "".join(_BARS[round(max(each) / peak * top)] if each else "." for each in buckets)
