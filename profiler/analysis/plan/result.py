"""Tries every machine on offer, and says what would fit when nothing does."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import ceil, inf
from typing import Any, NamedTuple

from profiler.analysis.plan.request import PlanRequest
from profiler.analysis.plan.rules import RulePick, rule_picks
from profiler.analysis.plan.search import (
    Candidate,
    fit,
    refuse_impossible_layout,
    search,
    search_replicas,
    why_unsupported,
)
from profiler.hardware import Gpu
from profiler.hardware.offers import MOST_GPUS, Offer

_Cards = tuple[Gpu, int]
_MOST_MISSES = 6
_REPLICAS_TO_SUGGEST = 8
HIGHER_UTILIZATION = 0.95
_GPUS_IN_A_HOST = 8
_SHORTEST_USEFUL_CONTEXT = 256


class PlanResult(NamedTuple):
    plan_request: PlanRequest
    options: Sequence[Candidate]
    """Those that fit, cheapest first."""
    misses: Sequence[Candidate]
    """The near misses, and the obvious candidates that do not fit."""
    rules: Sequence[RulePick]
    remedies: Sequence[str]
    with_replicas: Candidate | None = None
    """For a plan of one server: what would be cheaper, or would fit, with several."""


def make_plan(
    plan_request: PlanRequest,
    offers: Sequence[Offer],
    quoted_kv_bytes_per_token: float | None = None,
    with_rules: bool = True,
) -> PlanResult:
    refuse_impossible_layout(plan_request, offers)
    offers = sorted(offers, key=lambda each: each.expense)
    cheapest = {_cards(each): each for each in reversed(offers)}
    # Pipeline stages leave all but one GPU idle for each request, so they are the last resort.
    for allows_pipeline in (False, True):
        plan_request = plan_request._replace(allows_pipeline=allows_pipeline)
        tried = {cards: search(plan_request, offer) for cards, offer in cheapest.items()}
        if options := _options(plan_request, offers, tried):
            break

    @cache
    def explained(offer: Offer) -> Candidate:
        candidate = tried.get(_cards(offer)) or fit(plan_request, offer)
        return _with_advice(plan_request, candidate._replace(offer=offer))

    fitting = {_cards(each.offer) for each in options}
    misses = {cheapest[cards]: each for cards, each in tried.items() if cards not in fitting}
    shown_misses = list(map(explained, _near_misses(misses, options)))
    picks = (
        rule_picks(plan_request, offers, explained, quoted_kv_bytes_per_token) if with_rules else ()
    )
    advice = (
        ()
        if options
        else remedies(plan_request, sorted(misses, key=lambda each: each.expense), shown_misses)
    )
    replicated = _cheaper_with_replicas(plan_request, list(misses), options)
    return PlanResult(plan_request, options, shown_misses, list(picks), list(advice), replicated)


def _options(
    plan_request: PlanRequest, offers: Sequence[Offer], tried: Mapping[_Cards, Candidate | None]
) -> list[Candidate]:
    found: dict[_Cards, Candidate | None] = {}
    for offer in offers:
        if (cards := _cards(offer)) not in found:
            alone = tried[cards]
            found[cards] = alone if alone and alone.fits else search_replicas(plan_request, offer)
    options = (
        each._replace(offer=offer.times(each.offer.replicas))
        for offer in offers
        if (each := found[_cards(offer)])
    )
    return sorted(options, key=lambda each: each.offer.expense)


def _cheaper_with_replicas(
    plan_request: PlanRequest, misses: Sequence[Offer], options: Sequence[Candidate]
) -> Candidate | None:
    """What a plan for one server would otherwise hide."""
    if plan_request.max_replicas > 1:
        return None
    best, price = None, options[0].offer.usd_per_hour if options else inf
    for offer in sorted(misses, key=lambda each: each.expense):
        if price is None or (best and not offer.usd_per_hour):
            break
        most = min(_REPLICAS_TO_SUGGEST, ceil(min(price / (offer.usd_per_hour or 1), 1e9)) - 1)
        if found := search_replicas(plan_request._replace(max_replicas=most), offer):
            best, price = found, found.offer.usd_per_hour
    return best


def _cards(offer: Offer) -> _Cards:
    return offer.gpu, offer.gpu_count


def _near_misses(
    misses: Mapping[Offer, Candidate | None], options: Sequence[Candidate]
) -> list[Offer]:
    """Of each kind of GPU, the most that costs less than the best option; and what is too slow."""
    limit = options[0].offer.expense if options else None
    cheaper = [each for each in misses if limit is None or each.expense < limit]
    largest = {each.gpu: each for each in sorted(cheaper, key=lambda each: each.gpu_count)}
    by_price = sorted(misses, key=lambda each: each.expense, reverse=True)
    slow = {each.gpu: each for each in by_price if (t := misses[each]) and t.has_room}
    nearest = sorted((slow | largest).values(), key=lambda each: -each.marketed_bytes)
    nearest.sort(key=lambda each: each not in cheaper)
    return sorted(nearest[:_MOST_MISSES], key=lambda each: each.expense)


def _with_advice(plan_request: PlanRequest, candidate: Candidate) -> Candidate:
    higher = with_higher_utilization(plan_request)
    if (
        candidate.fits
        or candidate.prediction is None
        or candidate.headroom_bytes > 0
        or higher is None
    ):
        return candidate
    other = fit(higher, candidate.offer)
    flag = f"--gpu-memory-utilization {HIGHER_UTILIZATION}"
    if other.fits:
        return candidate._replace(
            why_not=f"{candidate.why_not} With {flag} it fits.", fits_with=flag
        )
    if other.longest_context > candidate.longest_context and other.headroom_bytes < 0:
        more = f"With {flag}, {other.longest_context:,} and {other.expected_context:,}."
        if not candidate.expected_context:
            more = f"With {flag}: {other.why_not}"
        return candidate._replace(why_not=f"{candidate.why_not} {more}")
    return candidate


def with_higher_utilization(plan_request: PlanRequest) -> PlanRequest | None:
    if not plan_request.leaves_utilization_open:
        return None
    return plan_request.with_settings(gpu_memory_utilization=HIGHER_UTILIZATION)


def remedies(
    plan_request: PlanRequest, offers: Sequence[Offer], misses: Sequence[Candidate]
) -> Iterator[str]:
    """Each is checked by the model. `offers` are cheapest first, and `misses` are the nearest."""
    found: set[str] = set()
    for flags, relaxed in _relaxations(plan_request, offers):
        is_new = not any(each in flags for each in found)
        if is_new and (candidate := _first_fit(relaxed, offers)):
            found.add(flags)
            yield f"With {flags}, it fits {candidate.offer.title}."
    if candidate := _first_fit(plan_request, list(_larger(offers))):
        hosts = " across several hosts" if candidate.offer.gpu_count > _GPUS_IN_A_HOST else ""
        yield f"It fits {candidate.offer.cards}{hosts}."
    yield from _smaller_demands(plan_request, misses)


def _first_fit(plan_request: PlanRequest, offers: Sequence[Offer]) -> Candidate | None:
    return next(
        (
            candidate
            for offer in offers
            if (candidate := search(plan_request, offer)) and candidate.fits
        ),
        None,
    )


def _relaxations(
    plan_request: PlanRequest, offers: Sequence[Offer]
) -> Iterator[tuple[str, PlanRequest]]:
    if higher := with_higher_utilization(plan_request):
        yield f"--gpu-memory-utilization {HIGHER_UTILIZATION}", higher
    if plan_request.request.settings.dtype is None and any(
        why_unsupported(plan_request, each.gpu) for each in offers
    ):
        yield "--dtype float16", plan_request.with_settings(dtype="float16")
    if not plan_request.allows_fp8_kv:
        yield "--allow-fp8-kv", plan_request._replace(allows_fp8_kv=True)
    if not plan_request.allows_quantized:
        yield "--allow-quantized", plan_request._replace(allows_quantized=True)
    if not (plan_request.allows_fp8_kv or plan_request.allows_quantized):
        both = plan_request._replace(allows_fp8_kv=True, allows_quantized=True)
        yield "--allow-fp8-kv --allow-quantized", both


def _larger(offers: Sequence[Offer]) -> Iterator[Offer]:
    largest = max(offers, key=lambda each: each.gpu_count * each.gpu.total_bytes)
    count = 2 ** largest.gpu_count.bit_length()
    while count <= MOST_GPUS:
        yield Offer(largest.gpu, count)
        count *= 2


def _smaller_demands(plan_request: PlanRequest, misses: Sequence[Candidate]) -> Iterator[str]:
    fastest = max(misses, key=lambda each: each.bounds.max_tokens_per_s or 0)
    if speed := fastest.bounds.max_tokens_per_s:
        yield f"The fastest that fits is {fastest.offer.title}, with at most {speed:,.1f} tokens/s."
        return
    best = max(misses, key=lambda each: (each.requests, each.offer.marketed_bytes))
    guesses = {"concurrency": int(best.requests)}
    guesses |= {} if plan_request.typical_length else {"context": best.longest_context}
    for name, guess in guesses.items():
        if value := _largest_that_fits(plan_request, best.offer, name, guess):
            yield f"With --{name} {value}, it fits {best.offer.title}."


def _largest_that_fits(plan_request: PlanRequest, offer: Offer, name: str, guess: int) -> int:
    """The guess is from the pool as it was, which a smaller batch or context may enlarge."""

    def fails(value: int) -> bool:
        changes: dict[str, Any] = {name: value}
        candidate = search(plan_request._replace(**changes), offer)
        return not (candidate and candidate.fits)

    if guess and not fails(guess):
        return guess
    least = _SHORTEST_USEFUL_CONTEXT if name == "context" else 1
    values = range(least, getattr(plan_request, name), least)
    return values[bisect_left(values, True, key=fails) - 1] if values and not fails(least) else 0
