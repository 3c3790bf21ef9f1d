"""Measures the runs of a plan one after another, and skips those that are already done."""

from collections.abc import Iterator
from pathlib import Path

from profiler.capture.install import ensure_installable, ensure_installed
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.runner.interpret import interpret
from profiler.runner.measure import measure
from profiler.runner.plan import Plan, PlannedRun
from profiler.runner.progress import Progress
from profiler.scenario import Scenario
from profiler.store import ResultsFolder, RunFolder, read_record


def default_results_path(scenario: Scenario) -> Path:
    return Path("kvscope-results", scenario.name)


def run_sweep(
    plan: Plan, results: ResultsFolder, progress: Progress, force: bool = False
) -> Iterator[Record]:
    """Yield each run's record. With `force`, measure again what is already there."""
    for note in plan.notes:
        progress.message(note)
    wanted = [run for run in plan.runs if force or _finished_record(results, run) is None]
    for choice in {run.choice for run in wanted if not run.obstacle}:
        ensure_installable(choice)
    if len(wanted) < len(plan.runs) and any(run.choice.version is None for run in plan.runs):
        progress.message(
            "The engine's version cannot be told before it starts. If it has changed since the "
            "finished runs, give engine.version or --force."
        )
    results.create()
    for position, run in enumerate(plan.runs, start=1):
        with results.claim(run.id) as draft:
            if draft is None:
                progress.message(f"Run {run.id} is left to the other kvscope that is measuring it.")
                continue
            earlier = _finished_record(results, run)
            if earlier is not None and not force:
                record = _brought_up_to_date(earlier, results.finished(run.id), run, plan)
            else:
                if not run.obstacle:
                    ensure_installed(run.choice, progress.message)
                progress.run_started(run, position, len(plan.runs))
                record = _gated(_measure_in_wanted_cache_state(run, draft, progress), plan)
                if earlier is None or _is_final(record):
                    draft.write_record(record)
                    results.publish(draft)
                else:
                    progress.message(f"The earlier result stays. This try is in {draft.path}")
        progress.run_finished(record, was_measured_now=earlier is None or force)
        yield record


def _is_final(record: Record) -> bool:
    """A failure beside another user of the GPU says nothing about the settings."""
    return record.outcome is Outcome.OK or (record.outcome.is_result and not record.was_shared)


def _finished_record(results: ResultsFolder, run: PlannedRun) -> Record | None:
    try:
        record = read_record(results.finished(run.id).record)
    except InputError:  # absent or damaged
        return None
    return record if _is_final(record) else None


def _gated(record: Record, plan: Plan) -> Record:
    return record.model_copy(update={"thresholds": dict(plan.thresholds)})


def _brought_up_to_date(stored: Record, folder: RunFolder, run: PlannedRun, plan: Plan) -> Record:
    """A new calibration or threshold needs no new start."""
    record = _gated(interpret(folder, run.calibration) if run.calibration else stored, plan)
    if record != stored:
        folder.write_record(record)
    return record


def _measure_in_wanted_cache_state(run: PlannedRun, draft: RunFolder, progress: Progress) -> Record:
    measure(run, draft, progress)
    record = interpret(draft, run.calibration)
    if run.spec.compile_cache == "warm" and record.compile_cache == "cold":
        progress.message("That start filled the compile cache; starting again, warm.")
        measure(run, draft, progress)
        record = interpret(draft, run.calibration)
    return record
