"""Tries every machine on offer."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from profiler.analysis.plan.fitting import fit, refuse_impossible_layout, search
from profiler.analysis.plan.question import Question, RulePick, Trial
from profiler.analysis.plan.remedies import HIGHER_UTILIZATION, remedies, with_more_of_the_card
from profiler.analysis.plan.thumb import rule_picks
from profiler.hardware import Gpu
from profiler.hardware.offers import Offer

_MOST_MISSES = 6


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
