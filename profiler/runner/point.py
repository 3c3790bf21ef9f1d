"""What a measured and a simulated sweep share: stored results, and the search of one point."""

from collections.abc import Callable
from contextlib import suppress

from profiler.core.errors import InputError
from profiler.core.record import Record
from profiler.core.spec import SearchStep
from profiler.runner.limit import search_limit
from profiler.runner.measure import Progress
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun
from profiler.store import ResultsFolder, read_record


def finished_record(results: ResultsFolder, run: PlannedRun) -> Record | None:
    try:
        record = read_record(results.finished(run.id).record)
    except InputError:  # absent or damaged
        return None
    return record if record.is_final else None


def records_of_point(
    plan: Plan,
    run: PlannedRun,
    obtain: Callable[[PlannedRun], Record | None],
    results: ResultsFolder,
    progress: Progress,
) -> list[Record]:
    """One record, or those of a search. `obtain` gives None if another kvscope has the run."""
    if plan.search is None:
        return list(filter(None, [obtain(run)]))
    steps = search_limit(run, plan.search, obtain)
    for record, step in steps:
        _save_step(results, record.id, step, record)
        if step.conclusion:
            progress.message(step.conclusion)
            point = run.with_setting(step.setting, None).id
            if superseded := results.swap_answer(point, record.id):
                _save_step(results, superseded, SearchStep(setting=step.setting), record)
    return [record.model_copy(update={"search": step}) for record, step in steps]


def _save_step(results: ResultsFolder, run_id: str, step: SearchStep, like: Record) -> None:
    """Another build's search keeps its own conclusion."""
    folder = results.finished(run_id)
    with results.claim(run_id) as draft, suppress(InputError):
        stored = read_record(folder.record)
        if draft and stored.search != step and stored.build_name == like.build_name:
            folder.write_record(stored.model_copy(update={"search": step}))


def with_scenario_options(plan: Plan, record: Record, step: SearchStep | None = None) -> Record:
    step = (step or SearchStep(setting=plan.search.largest)) if plan.search else None
    return record.model_copy(update={"thresholds": dict(plan.thresholds), "search": step})
