"""Checks whether a change would let a failed start succeed.

The memory model decides where there is one, corrected for what the start showed. Otherwise
arithmetic on the engine's own figures does.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from profiler.architecture import Architecture, Config
from profiler.core.calibration import Calibration
from profiler.core.errors import KvscopeError
from profiler.core.figures import Outcome
from profiler.core.request import Request
from profiler.core.units import GIB, MIB
from profiler.engines.base.fixes import (
    LATE_FAILURES,
    POOL_FAILURES,
    Facts,
    Fixes,
)
from profiler.engines.base.model import FRAGMENTED_SHARE_OF_PEAK, Estimate, Headroom
from profiler.estimate.prediction import architecture_of, estimate_of, gpu_of

SLACK_BYTES = 64 * MIB
"""Logs round to 0.01 GiB, and no two starts are quite alike."""
_FP8_SHARE = 0.55
"""Of a request's bytes. Blocks are rounded up, so it is more than half."""
_LINEAR_SHARE = 0.9
"""Of the tokens that a smaller pool holds by proportion. Part of a request's need may be fixed."""
_MODEL_ERROR_SHARE = 0.02
"""Of the device. It is kept free after a change whose effect only the model can tell."""
_UNSEEN_SHORTFALL_SHARE = 0.25
"""Of a request, where a pool was too small and nothing says by how much."""
_MOVE_ONLY_THE_POOL = {
    "max_model_len",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "kv_cache_dtype",
}
_LARGEST_DEVICE_BYTES = 300 * GIB
_FREE_ONLY_THE_BUDGET = ("max_num_seqs", "enforce_eager", "quantization")
"""Not max_num_batched_tokens, which is also part of a request's need in a sliding window."""
_ORDER = (Outcome.OOM_LOAD, Outcome.OOM_PROFILE, *POOL_FAILURES, *LATE_FAILURES)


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
    if exceeds_the_device(facts, {setting: value}):
        return False
    if facts.outcome in POOL_FAILURES:
        holds = _holds_a_request(facts, fixes, setting, value)
        is_unbounded = not (facts.on_cpu or (facts.usable and facts.weights))
        return None if holds and setting == "kv_cache_memory_bytes" and is_unbounded else holds
    if facts.outcome in LATE_FAILURES and setting in (
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
    ):
        return _makes_room(facts, setting, value)
    return None


def exceeds_the_device(facts: Facts, changes: dict[str, Any]) -> bool:
    """Whether it asks for more memory than the evidence shows to be there."""
    if facts.on_cpu or not facts.usable:
        return False
    if size := changes.get("kv_cache_memory_bytes"):
        is_larger = size > facts.settings.get("kv_cache_memory_bytes", 0)
        return bool(is_larger and size + (facts.weights or 0) + facts.safety_margin > facts.usable)
    if blocks := changes.get("num_gpu_blocks_override"):
        size = (facts.pool or 0) * blocks / facts.settings["num_gpu_blocks_override"]
        return bool(size + (facts.weights or 0) > facts.usable)
    share = changes.get("gpu_memory_utilization", 0)
    is_higher = share > facts.settings.get("gpu_memory_utilization", 1)
    return bool(is_higher and share * (facts.total or 0) > facts.usable - SLACK_BYTES * (share < 1))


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
            return False if _cannot_be_enough(facts, setting, value) else None
        return facts.pool + gain - SLACK_BYTES >= facts.request
    if setting not in ("max_model_len", "kv_cache_dtype"):
        return False if _cannot_be_enough(facts, setting, value) else None
    if facts.outcome is Outcome.NO_MEMORY_FOR_CACHE:
        # Only an unsplit prompt makes the profile run's peak grow with the length.
        return None if setting == "max_model_len" and not fixes.chunks_prefill(facts) else False
    if facts.pool is not None and facts.request and setting != "max_model_len":
        return facts.pool >= _FP8_SHARE * facts.request
    if facts.longest is None or length is None:
        return None
    return bool(facts.longest >= (value if setting == "max_model_len" else _FP8_SHARE * length))


def _cannot_be_enough(facts: Facts, setting: str, value: Any) -> bool:
    """Whether the pool is still too small if the change gives it all that it could."""
    share, needed = facts.settings.get("gpu_memory_utilization"), facts.request or 0
    if setting == "gpu_memory_utilization" and share and facts.pool is not None:
        return bool(facts.pool + (value - share) * (facts.total or _LARGEST_DEVICE_BYTES) <= needed)
    is_about_graphs = setting.startswith("env.") or setting == "cudagraph_mode"
    if not (is_about_graphs or setting in _FREE_ONLY_THE_BUDGET):
        return False
    if facts.has_fixed_pool:
        return True
    if is_about_graphs and facts.graph_estimate and facts.pool is not None:
        return facts.pool + facts.graph_estimate <= needed
    kept = 0 if setting == "quantization" else facts.weights or 0
    return bool(facts.total and not facts.on_cpu and facts.total * (share or 1) - kept <= needed)


def _makes_room(facts: Facts, setting: str, value: Any) -> bool | None:
    gain = _pool_gain(facts, setting, value)
    freed = facts.safety_margin if gain is None else -gain
    if (requests := requests_left(facts, freed)) is not None and requests < 1:
        return False
    if gain is None or freed < facts.safety_margin:
        return None if gain is None else False
    return True if facts.pool and facts.request else None


def requests_left(facts: Facts, freed: float) -> float | None:
    """At most how many requests of full length the pool holds once it is that much smaller."""
    budget = (facts.total or 0) * facts.settings.get("gpu_memory_utilization", 1)
    pool = facts.pool if facts.pool is not None else budget and budget - (facts.weights or 0)
    if pool and pool <= freed:
        return 0
    if not (pool and facts.concurrency):
        return None
    return float(facts.concurrency * (pool - freed - SLACK_BYTES) / pool)


def context_after_making_room(facts: Facts, setting: str, value: Any) -> int | None:
    """For a pool that is made small enough, and then holds no request of full length."""
    freed, length = -(_pool_gain(facts, setting, value) or 0), facts.settings.get("max_model_len")
    if not (length and facts.pool and freed >= facts.safety_margin):
        return None
    requests = requests_left(facts, freed)
    return int(_LINEAR_SHARE * requests * length) // 256 * 256 if requests else None


class Predictor(NamedTuple):
    request: Request
    config: Config
    calibration: Calibration | None
    fixes: Fixes

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.request, self.config)

    def estimate(self, changes: dict[str, Any]) -> Estimate | None:
        """None where the model cannot tell."""
        with suppress(KvscopeError, ValueError):
            request = self.fixes.apply(self.request, changes)
            return estimate_of(request, self.config, self.calibration)
        return None

    def starts(self, changes: dict[str, Any]) -> bool:
        estimate = self.estimate(changes)
        return estimate is not None and estimate.prediction.outcome is Outcome.OK


class CorrectedModel(NamedTuple):
    """The memory model, with less room where the failed start showed less. Never with more."""

    model: Predictor
    facts: Facts
    failed: Headroom
    """What the model makes of the start that failed."""

    @property
    def room_at_failure(self) -> int:
        """By the model, at the stage that failed."""
        room, outcome = self.failed, self.facts.outcome
        if outcome in POOL_FAILURES:
            return room.pool - room.request
        if outcome in LATE_FAILURES:
            return self._spare(room)
        return room.loaded - room.activation * (outcome is Outcome.OOM_PROFILE)

    @property
    def observed_pool(self) -> int | None:
        facts, length = self.facts, self.facts.settings.get("max_model_len")
        if facts.pool is None and facts.longest is not None and length:
            return int(self.failed.request * facts.longest // length)
        if facts.pool is None and facts.concurrency:
            return int(self.failed.request * facts.concurrency)
        return facts.pool

    def _spare(self, room: Headroom) -> int:
        return room.spare + room.pool * (not self.model.fixes.has_pool_in_place(self.facts))

    def would_start(self, changes: dict[str, Any]) -> bool:
        if exceeds_the_device(self.facts, changes):
            return False
        estimate, facts = self.model.estimate(changes), self.facts
        if not (estimate and estimate.headroom and estimate.prediction.outcome is Outcome.OK):
            return False
        room, total = estimate.headroom, estimate.prediction.gpu_total_bytes or 0
        if facts.outcome is Outcome.INSUFFICIENT_FREE_MEMORY:
            fits = "gpu_memory_utilization" in changes and is_within_free_memory(
                facts, changes["gpu_memory_utilization"]
            )
            return bool(fits and room.spare >= facts.taken_by_others)
        is_exact = self.observed_pool is not None and changes.keys() <= _MOVE_ONLY_THE_POOL
        margin = SLACK_BYTES if is_exact else _MODEL_ERROR_SHARE * total
        unseen = self._unseen_bytes(room) + margin * (not facts.on_cpu)
        if facts.outcome in LATE_FAILURES:
            return self._holds_a_request(room, unseen) and self._gains_enough(room)
        fits = facts.on_cpu or facts.outcome in POOL_FAILURES
        fits = fits or room.loaded - room.activation >= unseen
        return fits and self._holds_a_request(room, unseen)

    def _holds_a_request(self, room: Headroom, unseen: float) -> bool:
        if not room.request:
            return True
        # A draft model's layers, for one, make a request larger than the model knows.
        growth = max((self.facts.request or 0) / (self.failed.request or room.request), 1)
        return room.pool - unseen >= growth * room.request

    def _gains_enough(self, room: Headroom) -> bool:
        """A smaller peak also leaves less of torch's memory in unusable pieces."""
        gain = self._spare(room) - self._spare(self.failed)
        gain += round(FRAGMENTED_SHARE_OF_PEAK * (self.failed.activation - room.activation))
        return gain >= self.facts.safety_margin + max(-self._spare(self.failed), 0)

    def _unseen_bytes(self, room: Headroom) -> float:
        """What the failed start took beyond the model, as it would be after the change."""
        facts, failed, left = self.facts, self.failed, self.room_at_failure
        if facts.outcome is Outcome.INVALID_SETTINGS:
            return 0
        if facts.outcome in (Outcome.OOM_LOAD, Outcome.OOM_PROFILE):
            unseen = max(left + facts.safety_margin if left >= 0 else 0, facts.taken_by_others)
            is_in_the_peak = facts.outcome is Outcome.OOM_PROFILE and not facts.taken_by_others
            return unseen * (room.activation / (failed.activation or 1) if is_in_the_peak else 1)
        if self.observed_pool is not None:
            return max(failed.pool - self.observed_pool, 0)
        if facts.outcome is Outcome.NO_MEMORY_FOR_CACHE:
            return max(failed.pool, 0)
        if facts.outcome is Outcome.KV_CACHE_TOO_SMALL and left >= 0:
            return left + _UNSEEN_SHORTFALL_SHARE * failed.request
        return 0


def correct_model(model: Predictor, facts: Facts) -> CorrectedModel | None:
    """None where the model does not apply, or has the start end sooner than it did."""
    estimate = model.estimate({})
    if estimate is None or (outcome := estimate.prediction.outcome) is None:
        return None
    is_refused = outcome is Outcome.INVALID_SETTINGS
    if is_refused != (facts.outcome is Outcome.INVALID_SETTINGS):
        return None
    if estimate.headroom is None and not is_refused:
        return None
    if outcome in _ORDER[:2] and facts.outcome in _ORDER[2:]:
        return None
    stated = model.request.settings.given() | estimate.prediction.settings
    gpu = gpu_of(model.request)
    facts = facts._replace(
        settings={name: value for name, value in stated.items() if value is not None}
        | facts.settings,
        total=facts.total or estimate.prediction.gpu_total_bytes,
        capability=(gpu.compute_capability if gpu else None) or facts.capability,
        is_quantized=facts.is_quantized or model.architecture.quantization is not None,
        media=sorted(vision.modalities) if (vision := model.architecture.vision) else (),
    )
    return CorrectedModel(model, facts, estimate.headroom or Headroom(0, 0, 0))
