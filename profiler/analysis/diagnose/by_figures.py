"""Judges a change by arithmetic on the engine's own figures, where there is no model."""

from typing import Any

from profiler.core.figures import Outcome
from profiler.core.units import MIB
from profiler.engines.base.fixes import (
    LATE_FAILURES,
    POOL_FAILURES,
    Facts,
    Fixes,
)

SLACK_BYTES = 64 * MIB
"""Logs round to 0.01 GiB, and no two starts are quite alike."""
_FP8_SHARE = 0.55
"""Of a request's bytes. Blocks are rounded up, so it is more than half."""


def would_start(facts: Facts, fixes: Fixes, setting: str, value: Any) -> bool | None:
    """None if the figures cannot tell."""
    if facts.outcome is Outcome.INVALID_SETTINGS:
        heads, limit = facts.details.attention_heads, facts.details.model_limit_tokens
        return bool(
            heads and not heads % value
            if setting == "tensor_parallel_size"
            else limit and value <= limit
        )
    if facts.outcome is Outcome.INSUFFICIENT_FREE_MEMORY:
        return is_within_free_memory(facts, value)
    if facts.outcome in POOL_FAILURES:
        return _holds_a_request(facts, fixes, setting, value)
    if facts.outcome in LATE_FAILURES and setting in (
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
    ):
        return _makes_room(facts, setting, value)
    return None


def is_within_free_memory(facts: Facts, share: float) -> bool | None:
    free = facts.details.device_free_bytes
    if facts.total is None or free is None:
        return None
    return (facts.weights or 0) < share * facts.total <= free - SLACK_BYTES


def _pool_gain(facts: Facts, setting: str, value: Any) -> float | None:
    now = facts.settings.get(setting)
    if setting == "kv_cache_memory_bytes":
        return None if facts.pool is None else float(value - facts.pool)
    return float((value - now) * facts.total) if now and facts.total else None


def _holds_a_request(facts: Facts, fixes: Fixes, setting: str, value: Any) -> bool | None:
    length = facts.settings.get("max_model_len")
    if setting in ("gpu_memory_utilization", "kv_cache_memory_bytes"):
        gain = _pool_gain(facts, setting, value)
        if gain is None or facts.pool is None or facts.request is None:
            return None
        return facts.pool + gain - SLACK_BYTES >= facts.request
    if setting not in ("max_model_len", "kv_cache_dtype"):
        return None
    if facts.outcome is Outcome.NO_MEMORY_FOR_CACHE:
        # Only an unsplit prompt makes the profile run's peak grow with the length.
        return None if setting == "max_model_len" and not fixes.chunks_prefill(facts) else False
    if facts.pool is not None and facts.request and setting != "max_model_len":
        return facts.pool >= _FP8_SHARE * facts.request
    if facts.longest is None or length is None:
        return None
    return bool(facts.longest >= (value if setting == "max_model_len" else _FP8_SHARE * length))


def _makes_room(facts: Facts, setting: str, value: Any) -> bool | None:
    gain = _pool_gain(facts, setting, value)
    freed = facts.cushion if gain is None else -gain
    if facts.pool is not None and facts.pool - freed <= (facts.request or 0):
        return False
    return None if gain is None else freed >= facts.cushion
