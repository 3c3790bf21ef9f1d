"""How much KV cache a server's traffic needs, and what limits the server under it."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import NamedTuple

from profiler.analysis.diagnose.checks import Predictor
from profiler.analysis.diagnose.resizing import Need, Resizing
from profiler.architecture import Config
from profiler.core.calibration import Calibration
from profiler.core.diagnosis import Bottleneck, Diagnosis
from profiler.core.figures import Outcome
from profiler.core.record import Moment, Record, Watch, WorkloadResult
from profiler.core.request import Request
from profiler.core.units import counted
from profiler.core.workload import Workload
from profiler.engines.registry import get_engine

_FULL = 0.9
_QUEUED_SHARE = 0.2
"""Of the busy readings. Any burst has a queue for a moment, until its prompts are read."""
_FULL_BATCH = 0.95
"""Of its limit. The requests that finished in a step are replaced only in the next."""
_OVERSIZED_SHARE = 0.25
_NOTABLE_HIT_RATE = 0.2
_FEWEST_BUSY_READINGS, _FEWEST_REQUESTS, _SHORTEST_WATCH_S = 3, 10, 10


class Traffic(NamedTuple):
    moments: Sequence[Moment]
    peak_requests: int
    preemptions: int
    prompt_tokens: float
    """The mean; 0 if it is unknown."""
    output_tokens: float
    prefix_hit_rate: float
    is_enough: bool
    """Whether a lack of pressure in it means anything."""
    earlier_preemptions: int = 0
    known_share: float | None = None
    """Of the pool, where the requests are known and so is all that they take."""


def right_size(
    record: Record, request: Request | None, config: Config | None, calibration: Calibration | None
) -> Record:
    fixes = get_engine(record.engine).fixes
    model = Predictor(request, config, calibration, fixes) if request and config else None
    resizing = Resizing(record, model)
    if record.watch:
        return _with(record, _diagnose(_watched(record.watch), resizing), is_told=True)
    results = tuple(
        each.model_copy(update={"diagnosis": _diagnose(_of_workload(each, record), resizing)})
        if each.outcome is Outcome.OK and each.timeline
        else each
        for each in record.workload_results
    )
    found = [each.diagnosis for each in results if each.diagnosis and each.diagnosis.bottleneck]
    if not found:
        return record
    record = record.model_copy(update={"workload_results": results, "workload_result": results[0]})
    worst = max(found, key=lambda each: (each.is_limited, each.needed_tokens or 0))
    is_ok = record.outcome is Outcome.OK
    return _with(record, worst, is_told=worst.is_limited) if is_ok else record


def _with(record: Record, found: Diagnosis | None, is_told: bool) -> Record:
    if found is None:
        return record
    sentences = [found.summary] * is_told + ([record.diagnosis.summary] if record.diagnosis else [])
    summary = " ".join(sentences) or found.summary
    return record.model_copy(update={"diagnosis": found.model_copy(update={"summary": summary})})


def _watched(watch: Watch) -> Traffic:
    is_long = (watch.finished or 0) >= _FEWEST_REQUESTS or watch.duration_s >= _SHORTEST_WATCH_S
    return Traffic(
        watch.timeline,
        watch.peak_requests or 0,
        watch.preemptions or 0,
        watch.mean_prompt_tokens or 0,
        watch.mean_output_tokens or 0,
        min(watch.prefix_hit_rate or 0, 1),
        is_long and sum(bool(each.running) for each in watch.timeline) >= _FEWEST_BUSY_READINGS,
        watch.preemptions_before or 0,
    )


def _of_workload(result: WorkloadResult, record: Record) -> Traffic:
    seen = max((each.running or 0) + (each.waiting or 0) for each in result.timeline)
    load, prompt, output, share = result.workload, 0.0, 0.0, None
    if isinstance(load, Workload):
        seen, (prompt, output) = len(load.lengths), map(fmean, zip(*load.lengths, strict=True))
        needed, pool = result.predicted_kv_cache_needed_bytes, record.observed.kv_cache_bytes
        share = needed / pool if needed and pool else None
    hits = result.prefix_hit_rate or 0
    return Traffic(
        result.timeline, seen, result.preemptions or 0, prompt, output, hits, True, 0, share
    )


def _diagnose(traffic: Traffic, resizing: Resizing) -> Diagnosis | None:
    """None for an engine that does not show how much of its pool is in use."""
    if all(each.kv_usage is None for each in traffic.moments):
        return None
    busy = [each for each in traffic.moments if each.running and each.kv_usage]
    need = _need(traffic, busy, resizing)
    queued = [each for each in busy if each.waiting]
    full = [each for each in queued if (each.kv_usage or 0) + need.each >= _FULL]
    limit = resizing.batch_limit or max((each.running or 0 for each in busy), default=0)
    capped = [e for e in queued if (e.running or 0) >= _FULL_BATCH * limit and e not in full]
    often = _QUEUED_SHARE * len(busy)
    if need.share and (traffic.preemptions or len(full) > often):
        return _limited_by_the_pool(traffic, need, resizing)
    if len(capped) > max(often, not resizing.batch_limit):
        return _limited_by_the_batch(limit, need, resizing)
    if not (traffic.is_enough and busy):
        what = "no request" if not traffic.peak_requests else "too few requests"
        return Diagnosis(
            summary=f"The bottleneck is unknown, since the watch saw {what}. Watch for longer, "
            "while the server is at its busiest."
        )
    return _not_limited(traffic, need, resizing, has_queue=len(queued) > often)


def _need(traffic: Traffic, busy: Sequence[Moment], resizing: Resizing) -> Need:
    """Each request takes the larger of what the gauges showed and what its length implies."""
    engines, most = resizing.record.engine_count, max((e.running or 0 for e in busy), default=0)
    crowded = (each for each in busy if 2 * (each.running or 0) >= most)
    seen = max((engines * (e.kv_usage or 0) / (e.running or 1) for e in crowded), default=0)
    requests = ceil(traffic.peak_requests / engines)
    admitted = min(requests, ceil(resizing.batch_limit / engines) or requests)
    if traffic.known_share and admitted:
        return Need(traffic.known_share, traffic.known_share / admitted, traffic.peak_requests)
    shared = traffic.prompt_tokens * traffic.prefix_hit_rate
    own = resizing.share_of(traffic.prompt_tokens - shared + traffic.output_tokens)
    share = max(admitted * seen, admitted * own + resizing.share_of(shared))
    return Need(share, share / (admitted or 1), traffic.peak_requests)


def _limited_by_the_pool(traffic: Traffic, need: Need, resizing: Resizing) -> Diagnosis:
    need = need._replace(share=max(need.share, 1))
    waiting = max(each.waiting or 0 for each in traffic.moments)
    signs = [f"up to {counted(waiting, 'request')} waited"] * bool(waiting)
    if traffic.preemptions:
        verb = "was" if traffic.preemptions == 1 else "were"
        signs.append(f"there {verb} {counted(traffic.preemptions, 'preemption')}")
    return Diagnosis(
        bottleneck=Bottleneck.KV_CACHE,
        summary=f"The KV cache is the bottleneck: it was full, and {' and '.join(signs)}. "
        f"{_about(need, resizing)}",
        needed_tokens=resizing.tokens(need.share),
        remedies=tuple(resizing.for_a_small_pool(need)),
    )


def _limited_by_the_batch(limit: int, need: Need, resizing: Resizing) -> Diagnosis:
    need = need._replace(share=need.each * ceil(need.requests / resizing.record.engine_count))
    setting = "max_num_seqs" if resizing.batch_limit else "The batch limit"
    return Diagnosis(
        bottleneck=Bottleneck.BATCH_LIMIT,
        summary=f"{setting} is the bottleneck: requests waited while {limit:,} ran and the KV "
        f"cache had room, so more KV cache alone would not help. {_about(need, resizing)}",
        needed_tokens=resizing.tokens(need.share),
        remedies=tuple(resizing.for_a_small_batch(need, limit)),
    )


def _not_limited(traffic: Traffic, need: Need, resizing: Resizing, has_queue: bool) -> Diagnosis:
    if need.share > 1 and not has_queue:
        # The pool held them all, so their lengths overstate what they take.
        need = need._replace(share=max(each.kv_usage or 0 for each in traffic.moments))
    is_small = need.share < _OVERSIZED_SHARE and not (traffic.earlier_preemptions or has_queue)
    smaller = tuple(resizing.for_a_large_pool(need)) if is_small else ()
    is_oversized = is_small and resizing.least_share(need) < 2 * _OVERSIZED_SHARE
    if is_oversized:
        opening = "The KV cache is far larger than this traffic needs."
    elif has_queue:
        opening = (
            "Requests waited although the KV cache and the batch had room, so more KV cache would "
            "not help. The time to read prompts is the likely limit."
        )
    elif need.share >= _FULL:
        opening = (
            "Nothing limits the server yet, but a little more traffic would fill the KV cache."
        )
    else:
        opening = (
            "Neither the KV cache nor the batch limit is a bottleneck, so more would not help."
        )
    sentences = [opening, _about(need, resizing)]
    if traffic.earlier_preemptions:
        sentences.append("It did preempt before the watch, so watch it at a busier time too.")
    elif is_oversized and traffic.prefix_hit_rate > _NOTABLE_HIT_RATE:
        sentences.append("The rest caches prefixes, so a smaller one may get fewer hits.")
    return Diagnosis(
        bottleneck=Bottleneck.OVERSIZED if is_oversized else Bottleneck.NONE,
        summary=" ".join(sentences),
        needed_tokens=resizing.tokens(need.share),
        remedies=smaller if is_oversized else (),
    )


def _about(need: Need, resizing: Resizing) -> str:
    tokens = resizing.tokens(need.share)
    times = f"{need.share:.1f} times" if need.share >= 1 else f"{need.share:.0%} of"
    amount = f"about {tokens:,} tokens, {times} the pool" if tokens else f"{times} the pool"
    return f"At its peak of {counted(need.requests, 'request')}, the traffic needs {amount}."
