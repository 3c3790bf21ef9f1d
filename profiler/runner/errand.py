"""One point of a sweep: its records, from the folder if they are there, or else measured."""

from contextlib import suppress
from dataclasses import dataclass

from profiler.core.errors import InputError
from profiler.core.record import Record
from profiler.core.search import SearchStep
from profiler.records.interpret import interpret
from profiler.runner.limit import search_limit
from profiler.runner.measure import Supervision, measure
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun
from profiler.store import ResultsFolder, RunFolder, read_record


def finished_record(results: ResultsFolder, run: PlannedRun) -> Record | None:
    try:
        record = read_record(results.finished(run.id).record)
    except InputError:  # absent or damaged
        return None
    return record if record.is_final else None


@dataclass(frozen=True)
class Errand:
    plan: Plan
    position: int
    results: ResultsFolder
    force: bool
    supervision: Supervision

    def carry_out(self, run: PlannedRun) -> list[Record]:
        """Empty if another kvscope is measuring it."""
        if self.plan.search is None:
            return list(filter(None, [self._obtain(run)]))
        steps = search_limit(run, self.plan.search, self._obtain)
        for record, step in steps:
            self._note_step(record.id, step)
            if step.conclusion:
                self.supervision.progress.message(step.conclusion)
                point = run.with_setting(step.setting, None).id
                if superseded := self.results.swap_answer(point, record.id):
                    self._note_step(superseded, SearchStep(setting=step.setting))
        return [record.model_copy(update={"search": step}) for record, step in steps]

    def _note_step(self, run_id: str, step: SearchStep) -> None:
        folder = self.results.finished(run_id)
        with self.results.claim(run_id) as draft, suppress(InputError):
            if draft and (stored := read_record(folder.record)).search != step:
                folder.write_record(stored.model_copy(update={"search": step}))

    def _obtain(self, run: PlannedRun) -> Record | None:
        progress = self.supervision.progress
        self.supervision.check()
        with self.results.claim(run.id) as draft:
            if draft is None:
                progress.message(f"Run {run.id} is left to the other kvscope that is measuring it.")
                return None
            earlier = finished_record(self.results, run)
            if earlier is not None and not self.force:
                record = self._brought_up_to_date(earlier, run)
            else:
                progress.run_started(run, self.position, len(self.plan.runs))
                record = self._as_the_scenario_has_it(self._measure(run, draft))
                if earlier is None or record.is_final:
                    draft.write_record(record)
                    self.results.publish(draft)
                else:
                    progress.message(f"The earlier result stays. This try is in {draft.path}")
        progress.run_finished(record, was_measured_now=earlier is None or self.force)
        return record

    def _measure(self, run: PlannedRun, draft: RunFolder) -> Record:
        measure(run, draft, self.supervision)
        record = interpret(draft, run.calibration)
        if run.spec.compile_cache == "warm" and record.compile_cache == "cold":
            self.supervision.progress.message(f"{run.id} filled the compile cache; starting warm.")
            measure(run, draft, self.supervision)
            record = interpret(draft, run.calibration)
        return record

    def _as_the_scenario_has_it(self, record: Record, step: SearchStep | None = None) -> Record:
        search = self.plan.search
        step = (step or SearchStep(setting=search.largest)) if search else None
        return record.model_copy(update={"thresholds": dict(self.plan.thresholds), "search": step})

    def _brought_up_to_date(self, stored: Record, run: PlannedRun) -> Record:
        """A new calibration or threshold needs no new start."""
        folder = self.results.finished(run.id)
        record = interpret(folder, run.calibration) if run.calibration else stored
        record = self._as_the_scenario_has_it(record, stored.search)
        if record != stored:
            folder.write_record(record)
        if self.plan.search and record.reason and record.failure is None:
            # The next try depends on the failure's numbers, which an older record lacks.
            with suppress(InputError):
                return record.model_copy(update={"failure": interpret(folder).failure})
        return record
