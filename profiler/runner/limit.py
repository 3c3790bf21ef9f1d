"""Finds the largest value of a setting with which a run works, in few starts."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import sqrt

from profiler.analysis.compare.capacity import capacity_of
from profiler.analysis.diagnose.facts import facts_of
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.spec import Search, SearchStep
from profiler.core.units import counted
from profiler.engines.registry import accounting_of
from profiler.estimate.prediction import architecture_of, gpu_of
from profiler.runner.planned_run import PlannedRun

_CONTEXT = "max_model_len"
_WITHOUT_A_PREDICTION = {_CONTEXT: 4096, "max_num_seqs": 256}
_LARGEST = {_CONTEXT: 2**24, "max_num_seqs": 2**16}
_GUESS_FACTOR = 4
_WHATEVER_THE_VALUE = (Outcome.OOM_LOAD, Outcome.INSUFFICIENT_FREE_MEMORY)


def first_try(run: PlannedRun, search: Search) -> PlannedRun:
    """The largest value that the model expects to start."""
    least, most = _range(run, search)

    def fails(value: int) -> bool:
        prediction, _ = run.with_setting(search.largest, value).predict()
        return prediction is None or prediction.outcome is not Outcome.OK

    values = range(least, most + 1)
    if fails(least):
        return run.with_setting(search.largest, min(max(least, _guess(run, search)), most))
    return run.with_setting(search.largest, values[bisect_left(values, True, key=fails) - 1])


def _guess(run: PlannedRun, search: Search) -> int:
    return 0 if run.predict()[0] else _WITHOUT_A_PREDICTION[search.largest]


def _range(run: PlannedRun, search: Search) -> tuple[int, int]:
    least, most = 1, search.up_to or _LARGEST[search.largest]
    if search.largest == _CONTEXT:
        least = max((burst.longest_request for burst in run.spec.bursts), default=least)
        most = min(most, _model_context_limit(run) or most)
    return least, max(least, most)


def _model_context_limit(run: PlannedRun) -> int | None:
    if run.config is None:
        return None
    with suppress(InputError):
        request = run.request()
        model = architecture_of(request, run.config)
        return run.engine.memory_model.context_limits(request, model).longest
    return None


@dataclass
class _Bracket:
    least: int
    most: int
    works: int = 0
    fails: int | None = None
    fails_at_any_value: bool = False
    guesses: int = 0
    tried: dict[int, Record] = field(default_factory=dict)

    @property
    def open_range(self) -> range:
        end = 0 if self.fails_at_any_value else self.fails or self.most + 1
        return range(max(self.works + 1, self.least), end)

    def note(self, value: int, record: Record) -> None:
        self.tried[value] = record
        if record.outcome is Outcome.OK:
            self.works = value
        elif record.is_final:
            self.fails = value
            self.fails_at_any_value = not self.works and record.outcome in _WHATEVER_THE_VALUE

    def next_value(self, last: int, hint: int | None) -> int:
        untried = self.open_range
        if hint and min(hint, self.most) in untried:
            return min(hint, self.most)
        if last == self.works and not self.guesses and (hint == last or not self.fails):
            self.guesses += 1
            return untried[0]  # one more must fail, or the hint or the prediction was not the limit
        self.guesses += 1
        if self.works and self.fails:
            value = sqrt(self.works * self.fails)
        else:
            value = last * _GUESS_FACTOR if self.works else last / _GUESS_FACTOR
        return min(max(round(value), untried[0]), untried[-1])


def search_limit(
    first: PlannedRun, search: Search, obtain: Callable[[PlannedRun], Record | None]
) -> list[tuple[Record, SearchStep]]:
    """Each try with its part in the search. `obtain` gives None if another kvscope has the try."""
    setting = search.largest
    bracket, run = _Bracket(*_range(first, search)), first
    while record := obtain(run):
        value = getattr(run.spec.settings, setting)
        bracket.note(value, record)
        is_out_of_starts = len(bracket.tried) >= search.max_starts
        if not record.is_final or not bracket.open_range or is_out_of_starts:
            answer = bracket.works or value
            step = SearchStep(setting=setting)
            final_step = SearchStep(
                setting=setting,
                conclusion=_conclusion(bracket, search, value),
                limit=bracket.works or None,
                least_failing=bracket.fails,
                is_exact=not bracket.open_range,
            )
            return [(r, final_step if v == answer else step) for v, r in bracket.tried.items()]
        run = run.with_setting(setting, bracket.next_value(value, _hint(run, record, setting)))
    return []


def _hint(run: PlannedRun, record: Record, setting: str) -> int | None:
    """The limit by the engine's own message, or by the pool that it made."""
    if record.outcome is not Outcome.OK:
        facts = facts_of(record)
        if setting == _CONTEXT:
            return facts.longest or facts.details.model_limit_tokens
        return facts.details.state_blocks
    if setting != _CONTEXT or not accounting_of(record).reserves_pool:
        return None
    if longest := _longest_in_pool(run, record):
        return longest
    return capacity.tokens // record.engine_count if (capacity := capacity_of(record)) else None


def _longest_in_pool(run: PlannedRun, record: Record) -> int | None:
    blocks, memory_model = record.figures.kv_cache_blocks, run.engine.memory_model
    if not (blocks and run.config):
        return None
    with suppress(InputError):
        request = memory_model.prepare(run.request())
        if size := record.effective_settings.get("block_size"):
            request = request.replace(settings=request.settings.replace(block_size=size))
        model = architecture_of(request, run.config)
        return memory_model.longest_context(request, model, gpu_of(request), blocks)
    return None


def _conclusion(bracket: _Bracket, search: Search, last: int) -> str:
    setting, works, fails = search.largest, bracket.works, bracket.fails
    starts = counted(len(bracket.tried), "start")
    failure = f"{fails:,} gives {bracket.tried[fails].outcome}" if fails else ""
    if not bracket.open_range:
        if not works:
            return f"No {setting} works: {failure} ({starts})."
        ceilings = {_LARGEST[setting]: "the most that is tried", search.up_to: "find.up_to"}
        why = failure or "that is " + ceilings.get(works, "the model's own limit")
        return f"The largest {setting} is {works:,}: {why} ({starts})."
    facts = filter(None, [f"{works:,} works" if works else None, failure])
    known = " and ".join(facts) or "nothing is known"
    if bracket.tried[last].is_final:
        return f"The search for {setting} stopped after {starts}: {known}. Raise find.max_starts."
    return (
        f"The search for {setting} broke off, as the try of {last:,} says nothing about the "
        f"settings: {known}. The same command resumes it."
    )
