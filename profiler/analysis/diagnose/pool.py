"""What the pool of a healthy start amounts to."""

from profiler.analysis.diagnose.facts import credible
from profiler.core.record import Record
from profiler.core.units import format_bytes
from profiler.engines.base.fixes import (
    Facts,
)

_AGREEMENT = 0.02


def describe_pool(record: Record, facts: Facts) -> str | None:
    """None if the evidence says nothing of it."""
    pool, used = credible(facts.pool), credible(record.observed.kv_cache_used_peak_bytes)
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
    peak = credible(record.peak_kv_usage)
    if pool and used and used <= pool:
        sentences.append(f"At the peak, {format_bytes(used)} ({used / pool:.1%}) was in use.")
    elif sentences and peak and peak <= 1:
        sentences.append(f"At the peak, {peak:.1%} of it was in use.")
    return " ".join(sentences) or None


def _capacity(record: Record, facts: Facts) -> str | None:
    observed, length = record.observed, facts.settings.get("max_model_len")
    tokens, requests = credible(observed.kv_cache_tokens), credible(observed.max_concurrency)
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
    blocks = credible(observed.kv_cache_blocks)
    return f"{blocks:,} blocks" if blocks else None
