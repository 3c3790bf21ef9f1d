"""What a record says about a start and its KV pool, without the values that cannot be true."""

from contextlib import suppress
from typing import Any

from profiler.core.diagnosis import FailureDetails
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES, Settings
from profiler.core.units import format_bytes
from profiler.engines.base.fixes import (
    Facts,
)
from profiler.engines.registry import accounting_of

_LARGEST = 2**44
_AGREEMENT = 0.02


def plausible(value: Any) -> Any:
    """`value` if it is a positive number of a size that a machine could have, or else None."""
    return value if isinstance(value, int | float) and 0 < value < _LARGEST else None


def facts_of(record: Record) -> Facts:
    details, figures = record.failure or FailureDetails(), record.figures
    settings = _valid(dict(details)) | _valid(record.settings) | _valid(record.effective_settings)
    pool = details.kv_available_bytes
    pool = figures.kv_cache_bytes if pool is None else pool
    pool = pool if pool is not None and abs(pool) < _LARGEST else None
    request = plausible(details.kv_needed_bytes)
    concurrency, length = plausible(figures.max_concurrency), settings.get("max_model_len")
    if concurrency is None and length and (tokens := plausible(figures.kv_cache_tokens)):
        concurrency = tokens / length
    if request is None and plausible(pool) and (concurrency or 0) >= 0.01:
        request = round((pool or 0) / concurrency)
    accounting = accounting_of(record)
    longest = details.longest_request_tokens
    if longest is None and accounting.states_only_tokens:
        longest = plausible(figures.kv_cache_tokens)
    return Facts(
        outcome=record.outcome,
        accounting=accounting,
        version=record.release,
        on_cpu=record.on_cpu,
        settings=settings,
        details=details,
        total=plausible(details.device_total_bytes) or plausible(record.gpu_total_bytes),
        weights=plausible(figures.weights_bytes),
        pool=pool,
        request=request,
        longest=longest,
        is_quantized="quantization" in settings,
        concurrency=concurrency,
        graph_estimate=plausible(figures.cuda_graph_estimate_bytes),
        other_settings={n: v for n, v in record.settings.items() if n not in SETTING_NAMES},
        extra_args=record.extra_args,
    )


def _valid(settings: dict[str, Any]) -> dict[str, Any]:
    valid = {}
    for name in settings.keys() & SETTING_NAMES:
        with suppress(ValueError):
            valid[name] = getattr(Settings.parse({name: settings[name]}), name)
    # An automatic length is -1, and says nothing.
    return {name: value for name, value in valid.items() if value not in (None, -1, "none")}


def describe_pool(record: Record, facts: Facts) -> str | None:
    """None if the evidence says nothing of it."""
    pool, used = plausible(facts.pool), plausible(record.figures.kv_cache_used_peak_bytes)
    if not facts.accounting.reserves_pool:
        return pool and f"No pool is reserved. The KV cache took {format_bytes(pool)}."
    sentences = []
    if pool:
        fits = pool + (facts.weights or 0) <= (facts.total or 0)
        total = facts.total if fits and not facts.on_cpu else None
        share = f" ({pool / total:.0%} of the GPU)" if total else ""
        sentences.append(
            f"{format_bytes(pool)}{share} is a KV pool, reserved whether or not requests use it."
        )
    if capacity := _capacity(record, facts):
        sentences.append(f"{'It' if pool else 'The reserved KV pool'} holds {capacity}.")
    if sentences and record.engine_count > 1:
        sentences.insert(0, _about_engines(record))
    peak = plausible(record.peak_kv_usage)
    if pool and used and used <= pool:
        sentences.append(f"At the peak, {format_bytes(used)} ({used / pool:.1%}) was in use.")
    elif sentences and peak and peak <= 1:
        sentences.append(f"At the peak, {peak:.1%} of it was in use.")
    return " ".join(sentences) or None


def _about_engines(record: Record) -> str:
    requests = plausible(record.pool.max_concurrency)
    together = f", which together hold {requests:,.2f} full-length requests" if requests else ""
    return f"The server has {record.engine_count} engines{together}. The rest is about one of them."


def _capacity(record: Record, facts: Facts) -> str | None:
    figures, length = record.figures, facts.settings.get("max_model_len")
    tokens, requests = plausible(figures.kv_cache_tokens), plausible(figures.max_concurrency)
    if length and requests:
        full = f"{requests:,.2f} requests of {length:,}"
        # Logs round the requests to two decimals.
        if tokens and abs(tokens / length - requests) <= 0.01 + _AGREEMENT * requests:
            return f"{tokens:,} tokens: {full}"
        aside = f". The logged {tokens:,} tokens are not this model's capacity" if tokens else ""
        return f"about {float(f'{requests * length:.3g}'):,.0f} tokens: {full}{aside}"
    if tokens and (caveat := facts.accounting.token_count_caveat):
        return f"{tokens:,} tokens as logged, {caveat}"
    if tokens:
        full = f": {tokens / length:,.2f} requests of {length:,}" if length else ""
        return f"{tokens:,} tokens{full}"
    blocks = plausible(figures.kv_cache_blocks)
    return f"{blocks:,} blocks" if blocks else None
