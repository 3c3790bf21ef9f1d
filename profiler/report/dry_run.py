"""What a dry run shows: the runs, their commands and their predictions."""

import shlex
from collections.abc import Sequence
from typing import Any

from profiler.core.figures import LABELS, Figures
from profiler.report.layout import Section, runs_section
from profiler.report.text import UNKNOWN, numbered_remarks, show_figure
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun

_SHOWN_FIGURES = ("weights_bytes", "kv_cache_bytes", "kv_cache_tokens", "max_concurrency")


def describe_run(run: PlannedRun) -> dict[str, Any]:
    spec = run.shown_spec.model_dump(mode="json", exclude={"engine", "timeouts"})
    prediction, no_prediction = run.predict()
    return {
        "id": run.id,
        "engine": run.spec.engine.name,
        "engine_version": run.choice.version,
        "gpu": run.machine.devices[0].name if run.machine.devices else None,
        **spec,
        "command": run.shown_command,
        "predicted_outcome": prediction and prediction.outcome,
        "predicted": prediction and vars(prediction.predicted),
        "notes": [
            *filter(None, (run.skip_reason, no_prediction, prediction and prediction.reason)),
            *(prediction.warnings if prediction else ()),
        ],
    }


def dry_run_notes(plan: Plan) -> list[str]:
    managed = filter(None, (each.choice.environment for each in plan.runs))
    missing = sorted({each.title for each in managed if not each.ready})
    notes = [*plan.notes, *(f"{each} would be installed first." for each in missing)]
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


def dry_run_sections(planned: Sequence[PlannedRun]) -> list[Section]:
    runs = [describe_run(run) for run in planned]
    attributes = [
        {
            "model": run["model"],
            "engine": f"{run['engine']}-{run['engine_version'] or 'unknown'}",
            "device": run["gpu"] or "CPU",
            **run["settings"],
            **({} if run["compile_cache"] == "shared" else {"compile_cache": run["compile_cache"]}),
        }
        for run in runs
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
    return [listing, predictions]


def _predicted_row(number: int, run: dict[str, Any]) -> list[str]:
    figures = Figures.of(run["predicted"] or {})
    shown = (show_figure(name, getattr(figures, name)) for name in _SHOWN_FIGURES)
    return [str(number), *shown, run["predicted_outcome"] or UNKNOWN]
