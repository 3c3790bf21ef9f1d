"""Tries every machine on offer, and says what would fit when nothing does."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from profiler.analysis.plan.request import Question
from profiler.analysis.plan.rules import RulePick, rule_picks
from profiler.analysis.plan.search import (
    Trial,
    fit,
    refuse_impossible_layout,
    search,
    why_unsupported,
)
from profiler.hardware import Gpu
from profiler.hardware.offers import MOST_GPUS, Offer

_MOST_MISSES = 6
HIGHER_UTILIZATION = 0.95
_GPUS_IN_A_HOST = 8
_SHORTEST_USEFUL_CONTEXT = 256


class Plan(NamedTuple):
    question: Question
    options: Sequence[Trial]
    """Those that fit, cheapest first."""
    misses: Sequence[Trial]
    """The near misses, and the obvious candidates that do not fit."""
    rules: Sequence[RulePick]
    remedies: Sequence[str]


def make_plan(
    question: Question, offers: Sequence[Offer], quoted_kv_bytes_per_token: float | None = None
) -> Plan:
    refuse_impossible_layout(question, offers)
    offers = sorted(offers, key=lambda each: each.expense)
    cheapest = {_cards(each): each for each in reversed(offers)}
    tried = {cards: search(question, offer) for cards, offer in cheapest.items()}
    options = [
        trial._replace(offer=offer)
        for offer in offers
        if (trial := tried[_cards(offer)]) and trial.fits
    ]

    @cache
    def explained(offer: Offer) -> Trial:
        trial = tried.get(_cards(offer)) or fit(question, offer)
        return _with_advice(question, trial._replace(offer=offer))

    misses = {cheapest[cards]: each for cards, each in tried.items() if not (each and each.fits)}
    told = list(map(explained, _worth_telling(misses, options)))
    picks = rule_picks(question, offers, explained, quoted_kv_bytes_per_token)
    easings = (
        () if options else remedies(question, sorted(misses, key=lambda each: each.expense), told)
    )
    return Plan(question, options, told, list(picks), list(easings))


def _cards(offer: Offer) -> tuple[Gpu, int]:
    return offer.gpu, offer.gpu_count


def _worth_telling(misses: Mapping[Offer, Trial | None], options: Sequence[Trial]) -> list[Offer]:
    """Of each kind of GPU, the most that costs less than the best option; and what is too slow."""
    limit = options[0].offer.expense if options else None
    cheaper = [each for each in misses if limit is None or each.expense < limit]
    largest = {each.gpu: each for each in sorted(cheaper, key=lambda each: each.gpu_count)}
    by_price = sorted(misses, key=lambda each: each.expense, reverse=True)
    slow = {each.gpu: each for each in by_price if (t := misses[each]) and t.has_room}
    nearest = sorted((slow | largest).values(), key=lambda each: -each.marketed_bytes)
    nearest.sort(key=lambda each: each not in cheaper)
    return sorted(nearest[:_MOST_MISSES], key=lambda each: each.expense)


def _with_advice(question: Question, trial: Trial) -> Trial:
    fuller = with_more_of_the_card(question)
    if trial.fits or trial.prediction is None or trial.headroom_bytes > 0 or fuller is None:
        return trial
    other = fit(fuller, trial.offer)
    flag = f"--gpu-memory-utilization {HIGHER_UTILIZATION}"
    if other.fits:
        return trial._replace(objection=f"{trial.objection} With {flag} it fits.", fits_with=flag)
    if other.longest_context > trial.longest_context and other.headroom_bytes < 0:
        more = f"With {flag}, {other.longest_context:,} and {other.expected_context:,}."
        if not trial.expected_context:
            more = f"With {flag}: {other.objection}"
        return trial._replace(objection=f"{trial.objection} {more}")
    return trial


def with_more_of_the_card(question: Question) -> Question | None:
    if not question.leaves_utilization_open:
        return None
    return question.with_settings(gpu_memory_utilization=HIGHER_UTILIZATION)


def remedies(question: Question, offers: Sequence[Offer], misses: Sequence[Trial]) -> Iterator[str]:
    """Each is checked by the model. `offers` are cheapest first, and `misses` are the nearest."""
    found: set[str] = set()
    for flags, eased in _easings(question, offers):
        is_news = not any(each in flags for each in found)
        if is_news and (trial := _first_fit(eased, offers)):
            found.add(flags)
            yield f"With {flags}, it fits {trial.offer.title}."
    if trial := _first_fit(question, list(_larger(offers))):
        hosts = " across several hosts" if trial.offer.gpu_count > _GPUS_IN_A_HOST else ""
        yield f"It fits {trial.offer.cards}{hosts}."
    yield from _smaller_questions(question, misses)


def _first_fit(question: Question, offers: Sequence[Offer]) -> Trial | None:
    return next(
        (trial for offer in offers if (trial := search(question, offer)) and trial.fits), None
    )


def _easings(question: Question, offers: Sequence[Offer]) -> Iterator[tuple[str, Question]]:
    if fuller := with_more_of_the_card(question):
        yield f"--gpu-memory-utilization {HIGHER_UTILIZATION}", fuller
    if question.request.settings.dtype is None and any(
        why_unsupported(question, each.gpu) for each in offers
    ):
        yield "--dtype float16", question.with_settings(dtype="float16")
    if not question.allows_fp8_kv:
        yield "--allow-fp8-kv", question._replace(allows_fp8_kv=True)
    if not question.allows_quantized:
        yield "--allow-quantized", question._replace(allows_quantized=True)
    if not (question.allows_fp8_kv or question.allows_quantized):
        both = question._replace(allows_fp8_kv=True, allows_quantized=True)
        yield "--allow-fp8-kv --allow-quantized", both


def _larger(offers: Sequence[Offer]) -> Iterator[Offer]:
    largest = max(offers, key=lambda each: each.gpu_count * each.gpu.total_bytes)
    count = 2 ** largest.gpu_count.bit_length()
    while count <= MOST_GPUS:
        yield Offer(largest.gpu, count)
        count *= 2


def _smaller_questions(question: Question, misses: Sequence[Trial]) -> Iterator[str]:
    fastest = max(misses, key=lambda each: each.bounds.max_tokens_per_s or 0)
    if speed := fastest.bounds.max_tokens_per_s:
        yield f"The fastest that fits is {fastest.offer.title}, with at most {speed:,.1f} tokens/s."
        return
    best = max(misses, key=lambda each: (each.requests, each.offer.marketed_bytes))
    guesses = {"concurrency": int(best.requests), "context": best.longest_context}
    for name, guess in guesses.items():
        if value := _largest_that_fits(question, best.offer, name, guess):
            yield f"With --{name} {value}, it fits {best.offer.title}."


def _largest_that_fits(question: Question, offer: Offer, name: str, guess: int) -> int:
    """The guess is from the pool as it was, which a smaller batch or context may enlarge."""

    def fails(value: int) -> bool:
        changes: dict[str, Any] = {name: value}
        trial = search(question._replace(**changes), offer)
        return not (trial and trial.fits)

    if guess and not fails(guess):
        return guess
    least = _SHORTEST_USEFUL_CONTEXT if name == "context" else 1
    values = range(least, getattr(question, name), least)
    return values[bisect_left(values, True, key=fails) - 1] if values and not fails(least) else 0
