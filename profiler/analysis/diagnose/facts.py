"""What a record says about a failed start, less the values that cannot be true."""

from contextlib import suppress
from typing import Any

from profiler.core.diagnosis import FailureDetails
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES, Settings
from profiler.engines.base.fixes import (
    Facts,
)
from profiler.engines.registry import accounting_of

_LARGEST = 2**44


def credible(value: Any) -> Any:
    """`value` if it is a positive number of a size that a machine could have, or else None."""
    return value if isinstance(value, int | float) and 0 < value < _LARGEST else None


def facts_of(record: Record) -> Facts:
    details, observed = record.failure or FailureDetails(), record.observed
    settings = _valid(dict(details)) | _valid(record.settings) | _valid(record.effective_settings)
    pool = details.kv_available_bytes
    pool = observed.kv_cache_bytes if pool is None else pool
    pool = pool if pool is not None and abs(pool) < _LARGEST else None
    request = credible(details.kv_needed_bytes)
    if request is None and credible(pool) and (credible(observed.max_concurrency) or 0) >= 0.01:
        request = round((pool or 0) / (observed.max_concurrency or 1))
    accounting = accounting_of(record)
    longest = details.longest_request_tokens
    if longest is None and accounting.states_only_tokens:
        longest = credible(observed.kv_cache_tokens)
    return Facts(
        outcome=record.outcome,
        accounting=accounting,
        version=record.release,
        on_cpu=record.on_cpu,
        settings=settings,
        details=details,
        total=credible(details.device_total_bytes) or credible(record.gpu_total_bytes),
        weights=credible(observed.weights_bytes),
        pool=pool,
        request=request,
        longest=longest,
        is_quantized="quantization" in settings,
    )


def _valid(settings: dict[str, Any]) -> dict[str, Any]:
    valid = {}
    for name in settings.keys() & SETTING_NAMES:
        with suppress(ValueError):
            valid[name] = getattr(Settings.parse({name: settings[name]}), name)
    # An automatic length is -1, and says nothing.
    return {name: value for name, value in valid.items() if value not in (None, -1, "none")}
