"""Compares each configuration with its base, and decides whether the new runs pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from profiler.analysis.compare.capacity import like_capacities
from profiler.analysis.compare.causes import (
    LOG_STEP_BYTES,
    Shifts,
    Split,
    shifts_between,
    split_change,
)
from profiler.analysis.compare.likeness import (
    MOST_NOISE_IN_LOGS,
    are_repeats,
    pair_unlike,
    refuse_a_log_that_stopped,
    refuse_unpaired_loss,
    replaces,
)
from profiler.analysis.compare.pairing import (
    SIMULATED,
    Difference,
    Repeats,
    differences_between,
    group_repeats,
    in_like_cache_state,
    is_ours,
    lists_workloads,
    release_order,
    run_key,
    start_key,
    without,
)
from profiler.analysis.compare.status import FigureChange, Status
from profiler.analysis.compare.workloads import KV_USED, WorkloadChange, compare_workloads
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.spec import LIMIT
from profiler.core.thresholds import (
    CAPACITY,
    Threshold,
    parse_threshold,
    parse_thresholds,
)

_POOL = "kv_cache_bytes"
DEFAULT_MAX_LOSS = parse_threshold(CAPACITY, "1%")
_MOST_SEARCHED = 200


@dataclass(frozen=True)
class Comparison:
    status: Status
    base: Repeats | None
    new: Repeats | None
    changes: Mapping[str, FigureChange] = field(default_factory=dict)
    split: Split = Split({})  # noqa: RUF009
    shifts: Shifts = Shifts({})  # noqa: RUF009
    differences: tuple[Difference, ...] = ()
    workloads: tuple[WorkloadChange, ...] = ()
    paired_by: str | None = None
    """Given for runs that nothing in their settings tells apart, and that are no repeats."""

    @property
    def subject(self) -> Repeats:
        subject = self.new or self.base
        assert subject is not None
        return subject

    @property
    def capacity(self) -> FigureChange | None:
        return self.changes.get(CAPACITY)

    @property
    def token_change(self) -> int | None:
        change = self.capacity.change if self.capacity else None
        return None if change is None else round(change)


def compare_repeats(base: Repeats, new: Repeats, thresholds: Mapping[str, Threshold]) -> Comparison:
    """`thresholds` has one for capacity."""
    if _was_skipped(new):
        return Comparison(Status.UNCHANGED if _was_skipped(base) else Status.REMOVED, base, new)
    workloads: tuple[WorkloadChange, ...] = ()
    if base.by_workload or new.by_workload:
        base, new = replace(base, by_workload=True), replace(new, by_workload=True)
        workloads = compare_workloads(base, new, thresholds.get(KV_USED))
    by_outcome = _by_outcome(base, new)
    base, new = in_like_cache_state(base, new)
    old, now = base.typical, new.typical
    shifts = shifts_between(old, now)
    changes, split = {}, Split({})
    if _has_figures(base) and _has_figures(new):
        changes = {name: _figure_change(name, base, new, each) for name, each in thresholds.items()}
        if workloads and KV_USED in changes:  # a run's own figure is the peak of another list
            changes[KV_USED] = changes[KV_USED]._replace(base=None, new=None)
        if old.search and now.search:
            limit = _figure_change(LIMIT, base, new, thresholds[CAPACITY])
            gaps = (each.gap for each in (old.search, now.search))
            changes[LIMIT] = limit._replace(noise=max(limit.noise, *gaps))
        before, after = like_capacities(old, now)
        changes[CAPACITY] = changes[CAPACITY]._replace(
            base=before and before.tokens,
            new=after and after.tokens,
            noise=max(changes[CAPACITY].noise, *(c.resolution for c in (before, after) if c), 0),
        )
        if before and after:
            split = split_change(old, now, before, after, shifts)
        elif not before and base.values(_POOL):  # an excerpt may end before the count of tokens
            allowed = thresholds[CAPACITY] if "%" in thresholds[CAPACITY].text else DEFAULT_MAX_LOSS
            changes.setdefault(_POOL, _figure_change(_POOL, base, new, allowed))
    found = {by_outcome, *(each.status for each in changes.values())}
    found |= {each.status for each in workloads} - {Status.ADDED}
    status = next(each for each in Status if each in found)
    differences = tuple(differences_between(base, new))
    return Comparison(status, base, new, changes, split, shifts, differences, workloads)


def _was_skipped(side: Repeats) -> bool:
    return all(each.outcome is Outcome.SKIPPED for each in side.records)


def _has_figures(side: Repeats) -> bool:
    return bool(side.started or side.with_capacity)


def _by_outcome(base: Repeats, new: Repeats) -> Status:
    results = [each for each in base.records if each.outcome.is_result or base.did_start(each)]
    if not results:  # the base broke or was cut short, which says nothing of its settings
        if _has_figures(base):
            return Status.UNCHANGED if _has_figures(new) else Status.REGRESSED
        return Status.ADDED
    if not (base.started or new.started or any(each.outcome.is_result for each in new.records)):
        return Status.REMOVED
    tried = [each for each in new.records if each.outcome is not Outcome.SKIPPED]
    gain = len(new.started) / len(tried) - len(base.started) / len(results)
    return Status.UNCHANGED if not gain else Status.IMPROVED if gain > 0 else Status.REGRESSED


def _figure_change(figure: str, base: Repeats, new: Repeats, threshold: Threshold) -> FigureChange:
    # Only half for the new side, or starts that have turned erratic would excuse themselves.
    noise = max(base.spread(figure), new.spread(figure) / 2)
    if not all(is_ours(side.typical) for side in (base, new)):
        noise = min(noise, MOST_NOISE_IN_LOGS * abs(base.median(figure) or 0))
    sources = {each.typical.sources.get(figure) for each in (base, new)}
    if figure.endswith("_bytes") and "log" in sources and len(sources) > 1:
        noise = max(noise, LOG_STEP_BYTES)
    return FigureChange(figure, base.median(figure), new.median(figure), noise, threshold)


@dataclass(frozen=True)
class GateRules:
    thresholds: Mapping[str, Threshold] = field(default_factory=dict)
    """These win over those that a run has from its scenario."""
    ignored: frozenset[str] = frozenset()
    allows_missing: bool = False


@dataclass(frozen=True)
class Gate:
    comparisons: Sequence[Comparison]
    damage: Sequence[str]
    """What could not be read."""
    allows_missing: bool

    def fails_on(self, comparison: Comparison) -> bool:
        is_missed = comparison.status is Status.REMOVED and not self.allows_missing
        return is_missed or comparison.status is Status.REGRESSED

    @property
    def passes(self) -> bool:
        return not self.damage and not any(map(self.fails_on, self.comparisons))


def run_gate(
    base: Sequence[Record], new: Sequence[Record], rules: GateRules, damage: Sequence[str] = ()
) -> Gate:
    """Raises InputError where passing would mean that nothing was checked."""
    _require_like_kinds(base, new)
    listed = {start_key(each, rules.ignored) for each in (*base, *new) if lists_workloads(each)}

    def is_listed(record: Record) -> bool:
        """A run of one workload also meets a run that has it in a list."""
        return bool(listed) and start_key(record, rules.ignored) in listed

    olds, news = group_repeats(base, is_listed), group_repeats(new, is_listed)
    pairs = list(_pairs(olds, news, rules.ignored))
    comparisons = [
        each
        for old, now in pairs
        for each in (
            _compare(old, now, _thresholds(now, rules))
            if old and now
            else [Comparison(Status.REMOVED if old else Status.ADDED, old, now)]
        )
    ]
    if not damage and not any(each.base and each.new for each in comparisons):
        raise InputError(_why_no_pairs(olds, news, rules.ignored))
    gate = Gate(comparisons, damage, rules.allows_missing)
    if gate.passes:
        _refuse_empty_pass(comparisons)
        refuse_a_log_that_stopped(base, new)
        for old, now in _left_uncompared(olds, pairs):
            refuse_unpaired_loss(old, now, _thresholds(now, rules)[CAPACITY])
    return gate


def _compare(base: Repeats, new: Repeats, thresholds: Mapping[str, Threshold]) -> list[Comparison]:
    if not (are_repeats(base) and are_repeats(new)):
        return [
            replace(compare_repeats(old, now, thresholds), paired_by=paired_by)
            for old, now, paired_by in pair_unlike(base, new, thresholds[CAPACITY])
        ]
    found = compare_repeats(base, new, thresholds)
    states = [{each.compile_cache for each in side.started} for side in (base, new)]
    if found.status is not Status.REGRESSED and all({"warm", "cold"} <= each for each in states):
        cold = compare_repeats(base.in_cache_state("cold"), new.in_cache_state("cold"), thresholds)
        if cold.capacity and cold.capacity.status is Status.REGRESSED:
            return [found, replace(cold, paired_by="their cold compile cache")]
    return [found]


def _left_uncompared(
    olds: Sequence[Repeats], pairs: Sequence[tuple[Repeats | None, Repeats | None]]
) -> Iterator[tuple[Repeats, Repeats]]:
    """Logs that are new or were passed over for a later version, each with those it may match."""
    used = {id(old) for old, _ in pairs}
    logs = [old for old in olds if not is_ours(old.typical)]
    passed_over = [old for old in logs if id(old) not in used]
    for met, now in pairs:
        if now and met:
            yield from ((old, now) for old in passed_over if not replaces(met, old))
        elif now:
            yield from ((old, now) for old in (logs if is_ours(now.typical) else olds))


def _require_like_kinds(base: Sequence[Record], new: Sequence[Record]) -> None:
    """What a simulation gets wrong would otherwise pass for a change, or hide one."""
    old, now = ({each.is_simulated for each in side} for side in (base, new))
    if old and now and not old & now:
        kinds = ("simulated", "measured") if True in old else ("measured", "simulated")
        raise InputError(
            f"The base is {kinds[0]} and the new runs are {kinds[1]}. A simulation is compared "
            "only with a simulation, since its own error would look like a change. Make both "
            "sides with `kvscope run --simulate`, or measure both."
        )


def _thresholds(new: Repeats, rules: GateRules) -> dict[str, Threshold]:
    record = new.records[-1]
    try:
        own = parse_thresholds(record.thresholds)
    except ValueError as error:
        raise InputError(f"Run {record.id}: {error} Run its scenario again.") from error
    return {CAPACITY: DEFAULT_MAX_LOSS, **own, **rules.thresholds}


def _pairs(
    olds: Sequence[Repeats], news: Sequence[Repeats], ignored: frozenset[str]
) -> Iterator[tuple[Repeats | None, Repeats | None]]:
    is_single = all(len({run_key(each.asked) for each in side}) == 1 for side in (olds, news))
    groups: dict[str, tuple[list[Repeats], list[Repeats]]] = defaultdict(lambda: ([], []))
    for index, side in ((1, news), (0, sorted(olds, key=lambda each: release_order(each.version)))):
        for each in side:
            groups["" if is_single else run_key(without(each.asked, ignored))][index].append(each)
    for group in groups.values():
        yield from _pairs_within(*group)


def _pairs_within(
    olds: Sequence[Repeats], news: Sequence[Repeats]
) -> Iterator[tuple[Repeats | None, Repeats | None]]:
    """Of runs that are alike but for versions and ignored keys. The base is oldest first."""
    by_version: dict[tuple[str, object], Repeats] = {
        (old.variant, key): old for old in olds for key in (old.version, old.build)
    }
    by_variant = {old.variant: old for old in olds}
    newest = {run_key(old.asked): old.build for old in olds}
    current = [old for old in olds if old.build == newest[run_key(old.asked)]]
    present = {now.variant for now in news}
    unmet = [old for old in current if old.variant not in present]
    is_open = any(now.variant not in by_variant for now in news)
    if is_open and len(unmet) > 1:
        first, second = (each.typical.origin or each.typical.id for each in unmet[:2])
        raise InputError(
            f"{first} and {second} differ, and either could be the base of a new run. Ignore "
            "fewer keys, or give one of them as BASE."
        )
    substitute = next(iter(unmet or (current if len(current) == 1 else ())), None)
    for now in news:
        exact = by_version.get((now.variant, now.build))
        exact = exact or by_version.get((now.variant, now.version)) or by_variant.get(now.variant)
        yield exact or substitute, now
    yield from ((old, None) for old in ([] if is_open else unmet))


def _why_no_pairs(olds: Sequence[Repeats], news: Sequence[Repeats], ignored: frozenset[str]) -> str:
    def unequal(old: Repeats, now: Repeats) -> list[str]:
        names = without({**old.asked, **now.asked}, ignored)
        return [name for name in names if old.asked.get(name) != now.asked.get(name)]

    pairs = ((old, now) for old in olds[:_MOST_SEARCHED] for now in news[:_MOST_SEARCHED])
    old, now = min(pairs, key=lambda pair: (SIMULATED in (found := unequal(*pair)), len(found)))
    names = unequal(old, now)
    shown = (
        f"{n} ({old.asked.get(n, 'unset')} against {now.asked.get(n, 'unset')})" for n in names
    )
    return (
        f"No new run has a counterpart in the base. The nearest two differ in {', '.join(shown)}. "
        f"If that is the change to judge, add --ignore {','.join(names)}."
    )


def _refuse_empty_pass(comparisons: Sequence[Comparison]) -> None:
    was_checked: dict[str, bool] = defaultdict(bool)
    for pair in comparisons:
        for change in (*pair.changes.values(), *(each.gated for each in pair.workloads)):
            if change is not None:
                was_checked[change.figure] |= change.change is not None
    if not any(was_checked.values()) and not any(map(_is_judged_by_outcome, comparisons)):
        raise InputError(
            "No pair of runs shows its KV capacity on both sides, so nothing was checked. "
            "`kvscope report` says what each side holds."
        )
    if unknown := [name for name, seen in was_checked.items() if not seen and name != CAPACITY]:
        raise InputError(
            f"There is a threshold for {' and '.join(unknown)}, which the base's runs do not show. "
            "Remove the threshold; a record's `unknown` says why the figure is missing."
        )


def _is_judged_by_outcome(pair: Comparison) -> bool:
    if pair.base is None or pair.new is None or pair.base.started:
        return False
    return all(side.typical.outcome.is_result for side in (pair.base, pair.new))
