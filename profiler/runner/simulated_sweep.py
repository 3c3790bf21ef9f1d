"""Simulates the points of a plan, and reuses those that are already finished."""

import tempfile
import time
from collections.abc import Generator, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from profiler.capture.install import ensure_installable
from profiler.core.build import digest_of
from profiler.core.errors import SimulationError
from profiler.core.figures import Outcome
from profiler.core.files import write_atomically
from profiler.core.readings import Failure
from profiler.core.record import Record
from profiler.core.redaction import Redactor
from profiler.core.version import VERSION
from profiler.engines.base.simulation import Simulation
from profiler.estimate.calibration_file import shipped_calibration
from profiler.records.simulation import record_of_simulation
from profiler.runner.builds import Builds, key_of
from profiler.runner.measure import Progress
from profiler.runner.plan import Plan
from profiler.runner.planned_run import PlannedRun
from profiler.runner.point import finished_record, records_of_point, with_scenario_options
from profiler.runner.simulate import Simulations
from profiler.store import ResultsFolder, RunFolder, hide_kept_result, keep_earlier


def simulate_sweep(
    plan: Plan, results: ResultsFolder, progress: Progress, force: bool, builds: Builds
) -> Generator[Record, None, None]:
    """Yield the records in the plan's order. Points that share an import are simulated together."""
    groups: dict[Hashable, list[int]] = {}
    for index, run in enumerate(plan.runs):
        groups.setdefault(key_of(run), []).append(index)
    for run in plan.runs:
        if not (run.skip_reason or finished_record(results, run)):
            ensure_installable(run.choice)
    results.create()
    done: dict[int, list[Record]] = {}
    following = 0
    with Simulations(progress.message) as simulations:
        sweep = _SimulatedSweep(plan, results, progress, force, builds, simulations)
        for position, index in enumerate((i for group in groups.values() for i in group), start=1):
            obtain = partial(sweep.reuse_or_simulate, position)
            done[index] = records_of_point(plan, plan.runs[index], obtain, results, progress)
            while following in done:
                yield from done.pop(following)
                following += 1


@dataclass(frozen=True)
class _SimulatedSweep:
    plan: Plan
    results: ResultsFolder
    progress: Progress
    force: bool
    builds: Builds
    simulations: Simulations

    def reuse_or_simulate(self, position: int, run: PlannedRun) -> Record | None:
        run = self.builds.identified(run)
        with self.results.claim(run.id) as draft:
            if draft is None:
                self.progress.message(f"Skipping run {run.id}: another kvscope is simulating it.")
                return None
            earlier = finished_record(self.results, run)
            if earlier and _is_current(earlier, run) and not self.force:
                record = with_scenario_options(self.plan, earlier, earlier.search)
                if record != earlier:
                    self.results.finished(run.id).write_record(record)
                self.progress.run_finished(record, was_measured_now=False)
                return record
            self.progress.run_started(run, position, len(self.plan.runs))
            run = run if run.skip_reason else self.builds.ready(run)
            record = with_scenario_options(self.plan, self._simulate(run, draft))
            self._store(run, record, draft, earlier)
        self.progress.run_finished(record, was_measured_now=True)
        return record

    def _store(
        self, run: PlannedRun, record: Record, draft: RunFolder, earlier: Record | None
    ) -> None:
        """Even an error replaces an outdated result, or the gate would pass on that."""
        say = self.progress.message
        if earlier and _is_current(earlier, run) and not record.is_final:
            say(f"Keeping the earlier result. The failed attempt is in {draft.path}")
            return
        if earlier and earlier.engine_build != record.engine_build:
            kept = keep_earlier(self.results, earlier, record)
            say(f"The result of {run.id} on {earlier.build_name} is now in {kept}")
        hide_kept_result(self.results, record)
        draft.write_record(record)
        self.results.publish(draft)

    def _simulate(self, run: PlannedRun, draft: RunFolder) -> Record:
        draft.empty()
        started_at, began = datetime.now(UTC), time.monotonic()
        redactor = Redactor(run.spec.env, run.launch.args)
        if run.skip_reason:
            found: Simulation | Failure = Failure(Outcome.SKIPPED, run.skip_reason)
        else:
            found = self._start(run, draft, redactor)
        return record_of_simulation(
            run.shown_spec,
            run.request().replace(env=run.shown_spec.env),
            run.config,
            found,
            run.calibration,
            _inputs_of(run),
            redactor,
            id=run.id,
            made_by="simulation",
            started_at=started_at,
            duration_s=round(time.monotonic() - began, 4),
            engine_build=run.build,
        )

    def _start(self, run: PlannedRun, draft: RunFolder, redactor: Redactor) -> Simulation | Failure:
        request = run.request().replace(model=run.spec.model_source)
        with tempfile.NamedTemporaryFile(prefix="kvscope-") as file:
            log = Path(file.name)  # only a copy without secrets goes into the results
            try:
                return self.simulations.simulate(request, run.calibration, log, run.choice)
            except SimulationError as error:
                return Failure(Outcome.ERROR, str(error))
            finally:
                write_atomically(draft.log, redactor.text(log.read_text("utf-8", "replace")))


def _inputs_of(run: PlannedRun) -> str:
    constants = (run.calibration or shipped_calibration()).constants
    return digest_of(VERSION, repr(constants))


def _is_current(stored: Record, run: PlannedRun) -> bool:
    inputs = stored.simulation and stored.simulation.inputs
    return inputs == _inputs_of(run) and stored.engine_build == run.build
