"""What a dry run shows: the runs, their commands and their predictions."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from profiler.core.figures import LABELS, Figures, Outcome
from profiler.core.requirement import without_credentials
from profiler.core.units import counted
from profiler.core.workload import Workload
from profiler.reporting.labels import spec_attributes, workload_labels
from profiler.reporting.layout import Section, runs_section, with_content
from profiler.reporting.text import UNKNOWN, numbered_remarks, show_figure, show_ranges, show_size
from profiler.reporting.workloads import NOTATION
from profiler.runner.host_checks import obstacles
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun

_SHOWN_FIGURES = ("weights_bytes", "kv_cache_bytes", "kv_cache_tokens", "max_concurrency")


def describe_run(run: PlannedRun) -> dict[str, Any]:
    spec = run.shown_spec.model_dump(mode="json", exclude={"engine", "timeouts"})
    prediction, no_prediction = run.predict()
    engine, loads = run.spec.engine, prediction.workloads if prediction else ()
    return {
        "id": run.id,
        "engine": run.spec.engine.name,
        "engine_version": run.choice.version,
        "image": engine.image,
        "install": engine.install and without_credentials(engine.install),
        "gpu": run.machine.devices[0].name if run.machine.devices else None,
        **spec,
        "command": run.shown_command,
        "predicted_outcome": prediction and prediction.outcome,
        "predicted": prediction and vars(prediction.predicted),
        "predicted_workloads": [each and vars(each) for each in loads],
        "is_skipped": run.skip_reason is not None,
        "notes": [
            *filter(None, (run.skip_reason, no_prediction, prediction and prediction.reason)),
            *(prediction.warnings if prediction else ()),
        ],
    }


def dry_run_notes(plan: Plan) -> list[str]:
    managed = filter(None, (each.choice.environment for each in plan.runs))
    missing = sorted({each.title for each in managed if not each.ready})
    notes = [*plan.notes, *(f"{each} would be installed first." for each in missing)]
    if plan.is_here:
        notes += (f"Warning: the real run would stop. {each}" for each in obstacles(plan.runs))
    if plan.is_here and not plan.machine.devices:
        notes.append(
            "This machine has no GPU to use, so these are CPU runs. To list and predict the runs "
            "of a GPU host, name its GPU, as in --gpu h100."
        )
    return [*notes, *search_notes(plan)]


def search_notes(plan: Plan) -> list[str]:
    if plan.search is None:
        return []
    return [
        f"Each run is the first try of a search for the largest {plan.search.largest}, "
        f"which stops after {plan.search.max_starts} starts at most."
    ]


def command_lines(runs: Sequence[PlannedRun]) -> list[str]:
    """Each run's command on one line, so that it can be pasted."""
    return [shlex.join(run.shown_command) for run in runs]


def _verdict(runs: Sequence[dict[str, Any]]) -> Section:
    outcomes = [run["predicted_outcome"] for run in runs]
    started, unknown = outcomes.count(Outcome.OK), outcomes.count(None)
    counts = {
        "predicted to start": started,
        "predicted to fail": len(runs) - started - unknown,
        "with no prediction": unknown,
    }
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return Section(f"The scenario has {counted(len(runs), 'run')}: {parts}.")


def dry_run_sections(planned: Sequence[PlannedRun]) -> list[Section]:
    runs = [describe_run(run) for run in planned]
    attributes = [
        {
            "model": run["model"],
            "engine": f"{run['engine']}-{run['engine_version'] or 'unknown'}",
            "device": run["gpu"] or "CPU",
            **spec_attributes(each.shown_spec),
        }
        for run, each in zip(runs, planned, strict=True)
    ]
    predictions = Section(
        "Predicted",
        header=["#", *(LABELS[name] for name in _SHOWN_FIGURES), "outcome"],
        rows=[_predicted_row(number, run) for number, run in enumerate(runs, start=1)],
        lines=numbered_remarks(
            (number, note) for number, run in enumerate(runs, start=1) for note in run["notes"]
        ),
        text_columns=frozenset({len(_SHOWN_FIGURES) + 1}),
    )
    listing = runs_section("Runs", attributes, {"id": [run["id"] for run in runs]})
    return [
        _verdict(runs),
        *with_content([listing, predictions, _workloads_section(planned, runs)]),
    ]


def _predicted_row(number: int, run: dict[str, Any]) -> list[str]:
    figures = Figures.of(run["predicted"] or {})
    shown = (show_figure(name, getattr(figures, name)) for name in _SHOWN_FIGURES)
    outcome = Outcome.SKIPPED if run["is_skipped"] else run["predicted_outcome"]
    return [str(number), *shown, outcome or UNKNOWN]


def _workloads_section(planned: Sequence[PlannedRun], runs: Sequence[dict[str, Any]]) -> Section:
    """Runs share a row where their figures are the same."""
    labels = workload_labels(each for run in planned for each in run.shown_spec.workloads)
    runs_by_row: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, (each, run) in enumerate(zip(planned, runs, strict=True), start=1):
        pool = (run["predicted"] or {}).get("kv_cache_bytes")
        for workload, load in zip_longest(each.shown_spec.workloads, run["predicted_workloads"]):
            runs_by_row[labels[workload], *_load_cells(load, pool)].append(number)
    lines = [NOTATION] if any(isinstance(each, Workload) for each in labels) else []
    if any(row[-1] == "no" for row in runs_by_row):
        lines.append("Where a workload does not fit the pool, requests wait or are preempted.")
    if not all(isinstance(each, Workload) for each in labels):
        lines.append("A command's traffic is not known in advance, so it has no prediction.")
    return Section(
        "Predicted KV in use under each workload (the peak, per device)",
        header=["runs", "workload", "KV used", "of pool", "needs", "fits"],
        rows=[[show_ranges(numbers), *row] for row, numbers in runs_by_row.items()],
        lines=lines,
        text_columns=frozenset({0, 1, 5}),
    )


def _load_cells(load: dict[str, Any] | None, pool: int | None) -> list[str]:
    if load is None or not pool:
        return [UNKNOWN] * 4
    used = load["kv_cache_used_peak_bytes"]
    return [
        show_size(used),
        f"{used / pool:.1%}",
        show_size(load["kv_cache_needed_bytes"]),
        "no" if load["exceeds_pool"] else "yes",
    ]
