"""What a record says about a failed start, less the values that cannot be true."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES, Settings
from profiler.core.units import GIB, parse_bytes

POOL_FAILURES = (Outcome.KV_CACHE_TOO_SMALL, Outcome.NO_MEMORY_FOR_CACHE)
LATE_FAILURES = (Outcome.OOM_GRAPH_CAPTURE, Outcome.OOM_WARMUP, Outcome.OOM_SERVING)
"""Those that come with the pool in place."""

_LARGEST = 2**44
_LEAST_TENANT_BYTES = GIB // 2
_LEAST_CUSHION_BYTES = GIB // 2
_CUSHION_SHARE = 0.04
_SIZE = r"(-?[\d.]{1,12} ?(?:[KMG]iB|bytes))"
_COUNT = r"(\d{1,12})\b"
_PHRASES = {
    "tried": rf"Tried to allocate {_SIZE}",
    "total": rf"total capac\w+ of {_SIZE}|{_SIZE} total capacity|\([\d.]{{1,12}}/{_SIZE}\)",
    "free": rf"of which {_SIZE} is free|; {_SIZE} free|\(([\d.]{{1,12}})/[\d.]{{1,12}} GiB\)",
    "own": rf"this process has {_SIZE}",
    "wanted": rf"memory utilization \([\d.]{{1,12}}, {_SIZE}",
    "needed": rf"{_SIZE} KV cache is needed",
    "available": rf"available KV cache memory \({_SIZE}",
    "length": rf"max seq len \({_COUNT}|max_total_tokens={_COUNT}",
    "longest": rf"maximum model length is {_COUNT}|stored in KV cache \({_COUNT}",
    "limit": rf"derived max_model_len \(\w{{1,40}}={_COUNT}",
    "seqs": rf"with {_COUNT} dummy requests|max_num_seqs \({_COUNT}",
    "tokens": rf"handle {_COUNT} prefill tokens",
    "state_blocks": rf"Mamba cache blocks \({_COUNT}",
    "heads": rf"attention heads \({_COUNT}",
    "ranks": rf"tensor parallel size \({_COUNT}",
}
_SETTINGS_SAID = {
    "max_model_len": "length",
    "max_num_seqs": "seqs",
    "max_num_batched_tokens": "tokens",
    "tensor_parallel_size": "ranks",
}


class Facts(NamedTuple):
    outcome: Outcome
    engine: str
    version: Version | None
    on_cpu: bool
    settings: dict[str, Any]
    """Those that are known."""
    said: dict[str, int]
    """The numbers in the engine's message, by the keys of `_PHRASES`."""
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
        said, short = self.said, 0
        if self.outcome in POOL_FAILURES and self.pool is not None:
            short = (self.request or 0) - self.pool if self.request or self.pool < 0 else 0
        elif "free" in said:
            short = said.get("wanted", said.get("tried", 0)) - said["free"]
        return short if short > 0 else None

    @property
    def taken_by_others(self) -> int:
        """What the message shows in use on the device, beyond the engine's own process."""
        said = self.said
        if not (self.total and "free" in said and (said.get("own") or "wanted" in said)):
            return 0
        taken = self.total - said["free"] - said.get("own", 0)
        return taken if taken > _LEAST_TENANT_BYTES else 0

    @property
    def cushion(self) -> int:
        """The room to make after a failed allocation, which is seldom the last one to come."""
        share = round(_CUSHION_SHARE * (self.total or 0))
        return max(_LEAST_CUSHION_BYTES, share, 2 * self.said.get("tried", 0))


def credible(value: Any) -> Any:
    """`value` if it is a positive number of a size that a machine could have, or else None."""
    return value if isinstance(value, int | float) and 0 < value < _LARGEST else None


def facts_of(record: Record) -> Facts:
    said, observed = _numbers_in(record.reason or ""), record.observed
    stated: dict[str, Any] = {
        name: said[key] for name, key in _SETTINGS_SAID.items() if key in said
    }
    if share := re.search(r"memory utilization \(([\d.]{1,12}),", record.reason or ""):
        stated["gpu_memory_utilization"] = share[1]
    settings = _valid(stated) | _valid(record.settings) | _valid(record.effective_settings)
    pool = said.get("available", observed.kv_cache_bytes)
    pool = pool if pool is not None and abs(pool) < _LARGEST else None
    request = credible(said.get("needed"))
    if request is None and credible(pool) and (credible(observed.max_concurrency) or 0) >= 0.01:
        request = round((pool or 0) / (observed.max_concurrency or 1))
    longest = said.get("longest")
    if longest is None and record.engine == "tgi":
        longest = credible(observed.kv_cache_tokens)
    return Facts(
        outcome=record.outcome,
        engine=record.engine,
        version=_version(record.engine_version),
        on_cpu=record.on_cpu,
        settings=settings,
        said=said,
        total=credible(said.get("total")) or credible(record.gpu_total_bytes),
        weights=credible(observed.weights_bytes),
        pool=pool,
        request=request,
        longest=longest,
        is_quantized="quantization" in settings,
    )


def _numbers_in(message: str) -> dict[str, int]:
    numbers = {}
    for name, phrase in _PHRASES.items():
        if match := re.search(phrase, message):
            text = match[match.lastindex or 0].replace("bytes", "B")
            is_bare_size = name == "free" and not text.endswith("B")
            with suppress(ValueError):
                numbers[name] = parse_bytes(text + "GiB" * is_bare_size)
    return {name: n for name, n in numbers.items() if n >= 0 or name == "available"}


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
