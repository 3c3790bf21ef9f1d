"""Whether runs that were asked for alike are repeats, and how to pair them if they are not.

A log need not show its GPU, its model or all its settings. The gap between two such runs is no
noise, and their median can hide a loss in either.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from profiler.analysis.compare.capacity import like_capacities
from profiler.analysis.compare.pairing import SIMULATED, Repeats, is_ours, tokens_of, was_ready
from profiler.analysis.compare.status import FigureChange, Status
from profiler.core.errors import InputError
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY, Threshold
from profiler.core.units import GIB

MOST_NOISE_IN_LOGS = 0.02
_MOST_NOISE_IN_RUNS = 0.05
"""Capacities that are further apart have a cause, whatever else the runs have in common."""
_MOST_NAME_PARTS = 4
_UNKNOWN = (None, "unknown")


class Pair(NamedTuple):
    base: Repeats
    new: Repeats
    paired_by: str | None = None
    """What paired them, where their settings did not."""


def disagree(tokens: Sequence[float], most_noise: float = MOST_NOISE_IN_LOGS) -> bool:
    return bool(tokens) and min(tokens) < max(tokens) * (1 - most_noise)


def hides_settings(record: Record) -> bool:
    return bool(set(record.assumed_settings) - {"gpu", "model", "engine_version"})


def _hidden(record: Record) -> list[str]:
    if is_ours(record):
        return []
    is_shown = {
        "the GPU": record.gpu or record.gpu_total_bytes or record.figures.budget_bytes,
        "the model": record.model not in _UNKNOWN,
        "every setting": not hides_settings(record),
    }
    return [name for name, shown in is_shown.items() if not shown]


def _total(record: Record) -> float | None:
    return record.gpu_total_bytes and round(record.gpu_total_bytes / GIB, 1)


def are_repeats(side: Repeats) -> bool:
    """They show what they ran on and with, that is equal, and their capacities are close."""
    if len(side.records) == 1:
        return True
    if any(_hidden(each) or each.was_shared for each in side.records):
        return False
    sized = side.with_capacity
    circumstances = {
        (_total(each), each.machine and each.machine.driver_version, *each.detected_env.items())
        for each in sized
    }
    cold = [tokens_of(each) for each in sized if each.compile_cache == "cold"]
    # Compiling only ever costs capacity, so the best cold start also counts among the warm ones.
    warm = [tokens_of(each) for each in sized if each.compile_cache != "cold"]
    warm += [max(cold + warm)] if warm else []
    most = _MOST_NOISE_IN_RUNS if all(map(is_ours, sized)) else MOST_NOISE_IN_LOGS
    return len(circumstances) <= 1 and not (disagree(cold, most) or disagree(warm, most))


def _loses(base: Record, new: Record, threshold: Threshold) -> bool:
    old, now = like_capacities(base, new)
    if not (old and now):
        return False
    noise = max(old.resolution, now.resolution)
    change = FigureChange(CAPACITY, old.tokens, now.tokens, noise, threshold)
    return change.status is Status.REGRESSED


def pair_unlike(base: Repeats, new: Repeats, threshold: Threshold) -> list[Pair]:
    """For sides that are not both repeats. Raises InputError if the verdict would be a guess."""
    olds, news = base.with_capacity, new.with_capacity
    if not (olds and news):
        return [Pair(base, new)]
    old_rest, new_rest = (
        [each for each in side.records if not side.has_capacity(each)] for side in (base, new)
    )
    may_lose = bool(new_rest) or _loses(olds[-1], news[0], threshold)
    if not (may_lose or any(disagree(list(map(tokens_of, each))) for each in (olds, news))):
        return [Pair(base, new)]

    def pair(old: Sequence[Record], now: Sequence[Record], paired_by: str) -> Pair:
        return Pair(replace(base, records=old), replace(new, records=now), paired_by)

    if named := _paired_by_name(base.records, new.records):
        return [pair([old], [now], "file name") for old, now in named]
    if len(olds) == len(news):
        ranked = list(zip(olds, news, strict=True))
        moved = sum(abs(tokens_of(old) - tokens_of(now)) for old, now in ranked)
        # If runs lose in the order of their capacity, some run loses in every other order too.
        is_lost = len(new_rest) > len(old_rest) or any(_loses(*each, threshold) for each in ranked)
        if is_lost or not may_lose or moved <= threshold.allowance(tokens_of(olds[0])):
            how = "order of capacity"
            first = pair([olds[0], *old_rest], [news[0], *new_rest], how)
            return [first, *(pair([old], [now], how) for old, now in ranked[1:])]
    if _loses(olds[0], news[-1], threshold):
        return [pair(olds[:1], news[-1:], "the smallest loss of any two")]
    if not may_lose or len(new_rest) / len(new.records) > len(old_rest) / len(base.records):
        return [Pair(base, new)]
    raise InputError(
        f"{_cannot_pair(olds[-1], (new_rest or news)[0], (*base.records, *new.records))} Compare "
        "one such run at a time, or give the logs the same file names on both sides."
    )


def refuse_unpaired_loss(old: Repeats, now: Repeats, threshold: Threshold) -> None:
    """For two that were not compared, though nothing shows that they are different runs."""
    olds, news = old.with_capacity, now.with_capacity
    if olds and news and _may_be_same(old, now) and _loses(olds[-1], news[0], threshold):
        raise InputError(
            f"{_cannot_pair(olds[-1], news[0], (olds[-1], news[0]))} Compare the two alone, or "
            "leave one out; BASE@VERSION takes one version of the base."
        )


def refuse_a_log_that_stopped(base: Sequence[Record], new: Sequence[Record]) -> None:
    """A failure shows figures that a start does not, so the two may not have been paired."""
    olds, news = (
        {PurePath(each.origin).name: each for each in side if each.origin and not is_ours(each)}
        for side in (base, new)
    )
    if not len(olds) == len(base) == len(new) or olds.keys() != news.keys():
        return
    for name, now in news.items():
        if was_ready(olds[name]) and not was_ready(now) and now.outcome.is_result:
            raise InputError(
                f"A loss cannot be ruled out: {PurePath(now.origin_or_id).name} started in the "
                f"base and now ends as {now.outcome}, while another log recovered. "
                "Compare the two alone."
            )


def replaces(newer: Repeats, older: Repeats) -> bool:
    """Whether they are shown to be one configuration on one kind of GPU."""
    first, second = newer.typical, older.typical
    if _hidden(first) or _hidden(second):
        return False
    is_one_gpu = bool(first.gpu or _total(first)) and _total(first) == _total(second)
    return newer.variant == older.variant or (is_one_gpu and newer.asked == older.asked)


def _may_be_same(old: Repeats, now: Repeats) -> bool:
    def hides(side: Repeats, name: str) -> bool:
        if name == SIMULATED or side.asked.get(name) not in _UNKNOWN:
            return False
        return name in ("gpu", "model") or hides_settings(side.typical)

    return len({_total(old.typical), _total(now.typical)} - {None}) <= 1 and all(
        old.asked.get(name) == now.asked.get(name) or hides(old, name) or hides(now, name)
        for name in {*old.asked, *now.asked}
    )


def _paired_by_name(olds: Sequence[Record], news: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Logs that are all called server.log are named by their folders. A stored run has no name."""
    for depth in range(1, _MOST_NAME_PARTS + 1):
        old, now = (
            {PurePath(each.origin or "").parts[-depth:]: each for each in side}
            for side in (olds, news)
        )
        if len(old) == len(olds) == len(news) and old.keys() == now.keys():
            return [(old[name], now[name]) for name in old]
    return []


def _cannot_pair(old: Record, now: Record, among: Iterable[Record]) -> str:
    hidden = dict.fromkeys(name for each in among for name in _hidden(each))
    why = f"do not show {' or '.join(hidden)}" if hidden else "differ in more than noise"
    base, new = old.origin_or_id, now.origin_or_id
    has = f"holds {tokens_of(now):,} tokens" if tokens_of(now) else f"ended as {now.outcome}"
    return (
        f"A loss cannot be ruled out: the base's {base} holds {tokens_of(old):,} tokens, and the "
        f"new {new} {has}. The runs {why}, so it is not known which belong together."
    )
