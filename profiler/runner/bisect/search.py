"""Halves the builds between one that passes the gate and one that fails it.

As any bisection does, it assumes that a point which fails on one build fails on all later ones.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from profiler.analysis.compare import Gate, GateRules, run_gate
from profiler.core.build import is_version
from profiler.core.errors import InputError, KvscopeError, MachineError
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.runner.bisect.releases import Build, points_of
from profiler.runner.builds import Builds
from profiler.runner.measure import Progress
from profiler.runner.plan import Plan
from profiler.runner.sweep import run_sweep
from profiler.scenario import Scenario
from profiler.store import ResultsFolder


class Trial(NamedTuple):
    """One point of the scenario on one build."""

    build: str
    verdict: Literal["base", "good", "bad", "skipped"]
    records: Sequence[Record] = ()
    gate: Gate | None = None
    """Against the same point on the base."""
    reason: str | None = None
    """Why it was skipped."""


@dataclass(frozen=True)
class Bisection:
    builds: Sequence[str]
    trials: Sequence[Trial]
    starts: int
    """The runs that were measured now, and not found in the results folder."""
    first_bad: Trial | None = None
    """The earliest that is known to fail. None if the last build passes."""
    last_good: str | None = None
    step: Gate | None = None
    """`first_bad` against the build that passed before it."""

    @property
    def is_simulated(self) -> bool:
        return any(record.is_simulated for trial in self.trials for record in trial.records)

    @property
    def candidates(self) -> Sequence[str]:
        """The builds that may be the first to fail. All but the last were skipped."""
        if self.first_bad is None or self.last_good is None:
            return ()
        before, last = map(self.builds.index, (self.last_good, self.first_bad.build))
        return self.builds[before + 1 : last + 1]


def bisect_builds(
    scenario: Scenario,
    builds: Sequence[Build],
    rules: GateRules,
    plan: Callable[[Scenario], Plan],
    results: ResultsFolder,
    progress: Progress,
) -> Bisection:
    """One point is bisected. Others are tried on the last good build, as they may fail sooner."""
    for end in (builds[0], builds[-1]):  # a fault in the scenario must show before any start
        plan(_on(scenario, end))
    began = datetime.now(UTC)
    search = _Search(builds, rules, plan, results, progress, Builds(progress.message))
    for point in points_of(scenario):
        search.narrow_with(point)
    trials = search.trials
    if not any(each.verdict in ("good", "bad") for each in trials):
        raise InputError(
            f"Nothing works on {builds[0].name}, so nothing can get worse. Correct the scenario, "
            f"or give another --good. The first reason: {trials[0].records[0].reason}"
        )
    times = {record.id: record.started_at for trial in trials for record in trial.records}
    starts = sum(time is not None and time >= began for time in times.values())
    last_good = builds[search.last_good].name
    names = [build.name for build in builds]
    return Bisection(names, trials, starts, search.first_bad, last_good, search.step)


def _on(scenario: Scenario, build: Build) -> Scenario:
    return replace(scenario, runs=tuple(map(build.of, scenario.runs)))


@dataclass
class _Search:
    builds: Sequence[Build]
    rules: GateRules
    plan: Callable[[Scenario], Plan]
    results: ResultsFolder
    progress: Progress
    installed: Builds
    trials: list[Trial] = field(default_factory=list)
    first_bad: Trial | None = None
    step: Gate | None = None
    _said: set[str] = field(default_factory=set)
    _unusable: set[int] = field(default_factory=set)
    """The builds that cannot be installed."""

    def __post_init__(self) -> None:
        self.last_good = len(self.builds) - 1
        self._end = len(self.builds)
        """The position of `first_bad`."""

    def narrow_with(self, point: Scenario) -> None:
        if self._end == 1:
            return
        base = self._try(point, 0, None)
        if not any(each.outcome is Outcome.OK or each.workload_results for each in base.records):
            return
        passed, failed = base, None
        low, high, skipped = 0, self._end, set[int]()
        while untried := sorted(set(range(low + 1, high)) - skipped - self._unusable):
            # Until the point has failed somewhere, the newest build in question settles most.
            target = (low + high) / 2 if failed else high
            index = min(untried, key=lambda each: abs(each - target))
            trial = self._try(point, index, base)
            if trial.verdict == "good":
                low, passed = index, trial
            elif trial.verdict == "bad":
                high, failed = index, trial
            else:
                skipped.add(index)
        self.last_good = min(self.last_good, low)
        if failed:
            self._end, self.first_bad = high, failed
            self.step = run_gate(passed.records, failed.records, self.rules)

    def _try(self, point: Scenario, index: int, base: Trial | None) -> Trial:
        build = self.builds[index]
        is_end = index in (0, len(self.builds) - 1)
        try:
            records = self._measure(point, build)
        except KvscopeError as error:
            if is_end:
                raise
            self._unusable.add(index)
            return self._note(Trial(build.name, "skipped", reason=str(error)))
        _require_version(build, records)
        is_skipped = any(each.outcome is Outcome.SKIPPED for each in records)
        if (reason := _why_no_result(records)) and not (is_skipped and base is None):
            if is_end:
                raise MachineError(
                    f"{build.name} gave no result, and both ends must: {reason}\n"
                    f"See engine.log in {self.results.path}. The same command tries it again."
                )
            return self._note(Trial(build.name, "skipped", records, reason=reason))
        if base is None:
            return self._note(Trial(build.name, "base", records))
        gate = run_gate(base.records, records, self.rules)
        return self._note(Trial(build.name, "good" if gate.passes else "bad", records, gate))

    def _measure(self, point: Scenario, build: Build) -> list[Record]:
        self.progress.message(f"Trying {build.name}")
        plan = self.plan(_on(point, build))
        plan = replace(plan, notes=tuple(note for note in plan.notes if note not in self._said))
        self._said.update(plan.notes)
        with closing(run_sweep(plan, self.results, self.progress, builds=self.installed)) as sweep:
            return list(sweep)

    def _note(self, trial: Trial) -> Trial:
        self.trials.append(trial)
        if trial.verdict == "skipped":
            self.progress.message(f"Skipping {trial.build}.")
            for line in (trial.reason or "").splitlines():
                self.progress.message(f"  {line}")
        elif trial.gate:
            self.progress.message(f"{trial.build} is {trial.verdict}.")
        return trial


def _why_no_result(records: Sequence[Record]) -> str | None:
    """Running out of memory is a result, and a crash is none."""
    if not records:
        return "Another kvscope is measuring it."
    broken = next((each for each in records if not each.is_final), None)
    return f"Run {broken.id} ended as {broken.outcome}. {broken.reason or ''}" if broken else None


def _require_version(build: Build, records: Sequence[Record]) -> None:
    for ran in filter(None, (each.engine_version for each in records)):
        if build.version and not is_version(build.version.partition("+")[0], ran):
            raise InputError(
                f"{build.version} was asked for, but {ran} ran. Check the image's tag, or take "
                "the engine's wrapper off PATH so that kvscope installs each release itself."
            )
