"""Finds out which build each run starts, and whether a stored result is that build's."""

import time
from collections.abc import Callable, Hashable
from functools import cache
from math import isclose

from profiler.analysis.compare.capacity import like_capacities
from profiler.capture.fingerprint import identify_build
from profiler.capture.image import ensure_pulled
from profiler.capture.install import EngineChoice, ensure_installed, pin_engine
from profiler.core.build import EngineBuild
from profiler.core.record import Record
from profiler.runner.planned_run import PlannedRun
from profiler.store import are_other_builds

_CAPACITY_NOISE = 0.01
_CAPACITY_NOISE_BETWEEN_CACHE_STATES = 0.1
"""A start that compiles gets a smaller pool than one that does not."""


class Builds:
    """Each build is looked at once in a sweep, so that a nightly cannot change half way."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._began = time.time()
        self._pin = cache(self._pin_once)
        self._install = cache(self._install_once)
        self._identify = cache(self._identify_once)
        self._started: dict[Hashable, Record] = {}
        self._confirmed: set[Hashable] = set()
        self._changed: set[Hashable] = set()

    def pinned(self, run: PlannedRun) -> PlannedRun:
        return run.with_choice(self._pin(run.choice))

    def identified(self, run: PlannedRun) -> PlannedRun:
        """It pulls a missing image, and installs nothing."""
        return run.with_build(self._identify(run.choice, _import_path(run)))

    def ready(self, run: PlannedRun) -> PlannedRun:
        return self.identified(run.with_choice(self._install(run.choice)))

    def _pin_once(self, choice: EngineChoice) -> EngineChoice:
        pinned = pin_engine(choice)
        if pinned.environment and choice.environment and choice.environment.source:
            source, asked = pinned.environment.source, choice.environment.source.install
            if source is None or source.install != asked:
                self._say(f"{asked.shown} is now {pinned.environment.title}.")
        return pinned

    def _install_once(self, choice: EngineChoice) -> EngineChoice:
        ensure_installed(choice, self._say)
        return pin_engine(choice)  # a commit's version is known only now

    def _identify_once(self, choice: EngineChoice, import_path: str | None) -> EngineBuild:
        if choice.image:
            ensure_pulled(choice.image, self._say)
        return identify_build(choice, {"PYTHONPATH": import_path} if import_path else {})

    def is_current(self, run: PlannedRun, stored: Record) -> bool | None:
        """Whether the build that `run` would start made `stored`. None if it takes a start."""
        now, then = run.build, stored.engine_build
        if now and then and now.fingerprint != then.fingerprint:
            return False
        environment = run.choice.environment
        if (now and then and now.is_complete) or (environment and not environment.source):
            return True
        started = self._started.get(key_of(run))
        if started and (self.has_changed_unnoticed(run) or are_other_builds(stored, started)):
            return False
        # An equal version proves nothing, since a patch or another commit may keep it.
        return True if key_of(run) in self._confirmed or self._is_fresh(stored) else None

    def _is_fresh(self, record: Record) -> bool:
        """Whether it was finished while this kvscope was running."""
        return bool(
            record.started_at
            and record.started_at.timestamp() + (record.duration_s or 0) > self._began
        )

    def has_changed_unnoticed(self, run: PlannedRun) -> bool:
        """Whether only its figures showed that the build has changed."""
        return key_of(run) in self._changed

    def note_start(self, run: PlannedRun, record: Record, stored: Record | None) -> None:
        """`stored` is the same run's result, if it was started again to check the build."""
        if stored and record.is_final and not are_other_builds(stored, record):
            (self._confirmed if _agree(stored, record) else self._changed).add(key_of(run))
        if record.is_final or record.engine in record.versions:
            self._started[key_of(run)] = record


def key_of(run: PlannedRun) -> Hashable:
    """Equal for runs that are sure to start one build. A wrapper may choose by a variable."""
    return run.choice, frozenset(run.spec.env.items())


def _import_path(run: PlannedRun) -> str | None:
    return run.spec.env.get("PYTHONPATH")


def _agree(stored: Record, record: Record) -> bool:
    before, after = like_capacities(stored, record)
    is_like = stored.compile_cache == record.compile_cache
    noise = _CAPACITY_NOISE if is_like else _CAPACITY_NOISE_BETWEEN_CACHE_STATES
    has_moved = before and after and not isclose(before.tokens, after.tokens, rel_tol=noise)
    return stored.outcome is record.outcome and not has_moved
