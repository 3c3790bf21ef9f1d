"""Pairs two sets of runs, and decides whether the new one passes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from profiler.analysis.compare.asked import identity, release_order, without
from profiler.analysis.compare.repeats import Repeats, group_repeats
from profiler.analysis.compare.verdict import Comparison, Status, compare_repeats
from profiler.core.errors import InputError
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY, Threshold, parse_threshold, parse_thresholds

DEFAULT_MAX_LOSS = parse_threshold(CAPACITY, "1%")
_MOST_SEARCHED = 200


@dataclass(frozen=True)
class Rules:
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
    base: Sequence[Record], new: Sequence[Record], rules: Rules, damage: Sequence[str] = ()
) -> Gate:
    """Raises InputError where passing would mean that nothing was checked."""
    olds, news = group_repeats(base), group_repeats(new)
    comparisons = [
        compare_repeats(old, now, _thresholds(now, rules))
        if old and now
        else Comparison(Status.REMOVED if old else Status.ADDED, old, now)
        for old, now in _pairs(olds, news, rules.ignored)
    ]
    if not damage and not any(each.base and each.new for each in comparisons):
        raise InputError(_why_no_pairs(olds, news, rules.ignored))
    gate = Gate(comparisons, damage, rules.allows_missing)
    if gate.passes:
        _refuse_empty_pass(comparisons)
    return gate


def _thresholds(new: Repeats, rules: Rules) -> dict[str, Threshold]:
    record = new.records[-1]
    try:
        own = parse_thresholds(record.thresholds)
    except ValueError as error:
        raise InputError(f"Run {record.id}: {error} Run its scenario again.") from error
    return {CAPACITY: DEFAULT_MAX_LOSS, **own, **rules.thresholds}


def _pairs(
    olds: Sequence[Repeats], news: Sequence[Repeats], ignored: frozenset[str]
) -> Iterator[tuple[Repeats | None, Repeats | None]]:
    is_single = all(len({identity(each.asked) for each in side}) == 1 for side in (olds, news))
    groups: dict[str, tuple[list[Repeats], list[Repeats]]] = defaultdict(lambda: ([], []))
    for index, side in ((1, news), (0, sorted(olds, key=lambda each: release_order(each.version)))):
        for each in side:
            groups["" if is_single else identity(without(each.asked, ignored))][index].append(each)
    for group in groups.values():
        yield from _pairs_within(*group)


def _pairs_within(
    olds: Sequence[Repeats], news: Sequence[Repeats]
) -> Iterator[tuple[Repeats | None, Repeats | None]]:
    """Of runs that are alike but for versions and ignored keys. The base is oldest first."""
    by_version = {(old.variant, old.version): old for old in olds}
    by_variant = {old.variant: old for old in olds}
    newest = {identity(old.asked): old.version for old in olds}
    current = [old for old in olds if old.version == newest[identity(old.asked)]]
    present = {now.variant for now in news}
    unmet = [old for old in current if old.variant not in present]
    is_open = any(now.variant not in by_variant for now in news)
    if is_open and len(unmet) > 1:
        first, second = (each.typical.origin or each.typical.id for each in unmet[:2])
        raise InputError(
            f"{first} and {second} differ, and either could be the base of a new run. Ignore "
            "fewer keys, or give one of them as BASE."
        )
    stand_in = next(iter(unmet or (current if len(current) == 1 else ())), None)
    for now in news:
        exact = by_version.get((now.variant, now.version)) or by_variant.get(now.variant)
        yield exact or stand_in, now
    yield from ((old, None) for old in ([] if is_open else unmet))


def _why_no_pairs(olds: Sequence[Repeats], news: Sequence[Repeats], ignored: frozenset[str]) -> str:
    def unequal(old: Repeats, now: Repeats) -> list[str]:
        names = without({**old.asked, **now.asked}, ignored)
        return [name for name in names if old.asked.get(name) != now.asked.get(name)]

    pairs = ((old, now) for old in olds[:_MOST_SEARCHED] for now in news[:_MOST_SEARCHED])
    old, now = min(pairs, key=lambda pair: len(unequal(*pair)))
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
    for movement in (each for pair in comparisons for each in pair.movements.values()):
        was_checked[movement.figure] |= movement.change is not None
    if not any(was_checked.values()) and not any(map(_is_judged_by_outcome, comparisons)):
        raise InputError(
            "No pair of runs shows its KV capacity on both sides, so nothing was checked. "
            "`kvscope report` says what each side holds."
        )
    if blind := [name for name, seen in was_checked.items() if not seen and name != CAPACITY]:
        raise InputError(
            f"There is a threshold for {' and '.join(blind)}, which the base's runs do not show. "
            "Remove the threshold; a record's `unknown` says why the figure is missing."
        )


def _is_judged_by_outcome(pair: Comparison) -> bool:
    if pair.base is None or pair.new is None or pair.base.started:
        return False
    return all(side.typical.outcome.is_result for side in (pair.base, pair.new))
