"""What a record says about a failed start, less the values that cannot be true."""

from contextlib import suppress
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from profiler.core.diagnosis import FailureDetails
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES, Settings
from profiler.core.units import GIB

POOL_FAILURES = (Outcome.KV_CACHE_TOO_SMALL, Outcome.NO_MEMORY_FOR_CACHE)
LATE_FAILURES = (Outcome.OOM_GRAPH_CAPTURE, Outcome.OOM_WARMUP, Outcome.OOM_SERVING)
"""Those that come with the pool in place."""

_LARGEST = 2**44
_LEAST_TENANT_BYTES = GIB // 2
_LEAST_CUSHION_BYTES = GIB // 2
_CUSHION_SHARE = 0.04


class Facts(NamedTuple):
    outcome: Outcome
    engine: str
    version: Version | None
    on_cpu: bool
    settings: dict[str, Any]
    """Those that are known."""
    details: FailureDetails
    total: int | None
    weights: int | None
    pool: int | None
    """Negative where the budget did not even cover the rest."""
    request: int | None
    """What one request of full length takes of the pool."""
    longest: int | None
    """The longest request that the pool holds."""
    capability: float | None = None
    is_quantized: bool = False

    def is_at_least(self, version: str) -> bool:
        """False for an unknown release, which may lack whatever is asked about."""
        return self.version is not None and self.version >= Version(version)

    @property
    def shortfall(self) -> int | None:
        details, short = self.details, 0
        if self.outcome in POOL_FAILURES and self.pool is not None:
            short = (self.request or 0) - self.pool if self.request or self.pool < 0 else 0
        elif details.device_free_bytes is not None:
            wanted = details.budget_bytes or details.allocation_bytes or 0
            short = wanted - details.device_free_bytes
        return short if short > 0 else None

    @property
    def taken_by_others(self) -> int:
        """What the message shows in use on the device, beyond the engine's own process."""
        free, own = self.details.device_free_bytes, self.details.process_bytes or 0
        if not self.total or free is None or not (own or self.details.budget_bytes is not None):
            return 0
        taken = self.total - free - own
        return taken if taken > _LEAST_TENANT_BYTES else 0

    @property
    def cushion(self) -> int:
        """The room to make after a failed allocation, which is seldom the last one to come."""
        share = round(_CUSHION_SHARE * (self.total or 0))
        return max(_LEAST_CUSHION_BYTES, share, 2 * (self.details.allocation_bytes or 0))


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
    longest = details.longest_request_tokens
    if longest is None and record.engine == "tgi":
        longest = credible(observed.kv_cache_tokens)
    return Facts(
        outcome=record.outcome,
        engine=record.engine,
        version=_version(record.engine_version),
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


def _version(text: str | None) -> Version | None:
    with suppress(InvalidVersion):
        return Version(Version(text or "").base_version)
    return None
