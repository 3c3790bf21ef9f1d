"""The changes that an engine offers after a failed start. `analysis.diagnose` tries them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.version import Version

from profiler.core.diagnosis import FailureDetails
from profiler.core.figures import Outcome
from profiler.core.request import Request
from profiler.core.settings import FIXED_POOL_SETTINGS
from profiler.core.units import GIB, MIB
from profiler.engines.base.model import Accounting

POOL_FAILURES = (Outcome.KV_CACHE_TOO_SMALL, Outcome.NO_MEMORY_FOR_CACHE)
LATE_FAILURES = (Outcome.OOM_GRAPH_CAPTURE, Outcome.OOM_WARMUP, Outcome.OOM_SERVING)
"""Those that come with the pool in place."""

_VARIABLE = "env."
_LEAST_OTHER_PROCESS_BYTES = GIB // 2
_LEAST_MARGIN_BYTES = GIB // 2
_MARGIN_SHARE = 0.04
_LOWEST_PERCENT = 10
_MOST_RANKS = 16
_AMPERE = 8.0
_LENGTH_STEP = 256


class Facts(NamedTuple):
    """What a record says about a start, without the values that cannot be true."""

    outcome: Outcome
    accounting: Accounting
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
    concurrency: float | None = None
    """How many requests of full length the pool holds."""
    graph_estimate: int | None = None
    media: Sequence[str] = ()
    """The modalities that the model has an encoder for, where its config is known."""
    other_settings: Mapping[str, Any] = {}
    extra_args: Sequence[str] = ()

    def is_at_least(self, version: str) -> bool:
        """False for an unknown release, which may lack whatever is asked about."""
        return self.version is not None and self.version >= Version(version)

    @property
    def is_eager(self) -> bool:
        return self.on_cpu or self.settings.get("enforce_eager", False)

    @property
    def has_graphs(self) -> bool:
        return not self.is_eager and self.settings.get("cudagraph_mode") != "NONE"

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
        return taken if taken > _LEAST_OTHER_PROCESS_BYTES else 0

    @property
    def has_fixed_pool(self) -> bool:
        return any(name in self.settings for name in FIXED_POOL_SETTINGS)

    @property
    def usable(self) -> int | None:
        """The most that the engine can have of the device."""
        left = self.total and self.total - self.taken_by_others
        return min(filter(None, (self.details.startup_free_bytes, left)), default=None)

    @property
    def safety_margin(self) -> int:
        """The room to make after a failed allocation, which is seldom the last one to come."""
        share = round(_MARGIN_SHARE * (self.total or 0))
        return max(_LEAST_MARGIN_BYTES, share, 2 * (self.details.allocation_bytes or 0))


class Adjustment(NamedTuple):
    """One setting, and the values to try for it."""

    setting: str
    """Or `env.NAME`, for a variable."""
    verb: str
    values: Sequence[Any]
    """The least drastic first. There are none where the present value is unknown."""
    condition: str = ""
    """What must hold of the user's traffic, as the opening of a sentence."""


class Fixes:
    """The defaults suit any engine that has a KV pool and takes our settings' names."""

    quantizations: Sequence[str] = ()
    """The methods to try, the most faithful first."""
    checkpoints: Mapping[str, str] = {}
    """By method, the checkpoint to advise along with the setting."""
    has_tensor_parallelism = True

    def adjustments(self, facts: Facts) -> list[Adjustment]:
        """The least drastic first, after those for the part in which memory ran out."""
        aimed = list(self.for_the_cause(facts))
        return aimed + [each for each in self._for_the_stage(facts) if each not in aimed]

    def for_the_cause(self, facts: Facts) -> Iterable[Adjustment]:
        """Those that help at any stage."""
        return ()

    def _for_the_stage(self, facts: Facts) -> list[Adjustment]:
        outcome = facts.outcome
        if outcome is Outcome.INVALID_SETTINGS:
            return [*_other_tensor_parallel_sizes(facts), shorter_context(facts)]
        if outcome is Outcome.INSUFFICIENT_FREE_MEMORY:
            return list(lower_utilization(facts))
        if outcome is Outcome.OOM_LOAD:
            return list(self.after_load_failure(facts))
        if outcome in POOL_FAILURES:
            return list(self.after_pool_failure(facts))
        if outcome in LATE_FAILURES:
            return list(self.after_late_failure(facts))
        return list(self.after_profile_failure(facts))

    def after_load_failure(self, facts: Facts) -> Iterable[Adjustment]:
        return self.lighter_weights(facts)

    def after_profile_failure(self, facts: Facts) -> Iterable[Adjustment]:
        return shorter_context(facts), *self.lighter_weights(facts)

    def after_pool_failure(self, facts: Facts) -> Iterable[Adjustment]:
        return shorter_context(facts), *self.lighter_weights(facts)

    def after_late_failure(self, facts: Facts) -> Iterable[Adjustment]:
        return *lower_utilization(facts), fewer_sequences(facts)

    def other_advice(self, facts: Facts) -> Iterable[str]:
        """Sentences on what no setting of ours expresses."""
        return ()

    def lighter_weights(self, facts: Facts) -> Iterator[Adjustment]:
        if facts.settings.get("dtype") == "float32":
            has_bfloat16 = facts.on_cpu or (facts.capability or 0) >= _AMPERE
            yield Adjustment("dtype", "Set", ["bfloat16" if has_bfloat16 else "float16"])
        if self.has_tensor_parallelism and not facts.on_cpu:
            yield _more_ranks(facts)
        if not (facts.is_quantized or facts.on_cpu):
            yield Adjustment("quantization", "Set", self.quantizations)

    def chunks_prefill(self, facts: Facts) -> bool:
        default = self.chunks_prefill_by_default(facts)
        return bool(facts.settings.get("enable_chunked_prefill", default))

    def chunks_prefill_by_default(self, facts: Facts) -> bool:
        """An unknown release may be from before chunked prefill."""
        return facts.version is not None

    def prefill_follows_context(self, facts: Facts) -> bool:
        """Whether max_num_batched_tokens is lowered along with max_model_len."""
        return facts.settings.get("enable_chunked_prefill") is False

    def has_pool_in_place(self, facts: Facts) -> bool:
        """Whether a smaller pool would have left more room at the moment of the failure."""
        return facts.outcome in LATE_FAILURES

    def whole_change(self, facts: Facts, setting: str, value: Any) -> dict[str, Any]:
        """A step that must take a whole prompt shrinks along with the context."""
        is_tied = setting == "max_model_len" and self.prefill_follows_context(facts)
        if is_tied and facts.settings.get("max_num_batched_tokens", 0) > value:
            return {setting: value, "max_num_batched_tokens": value}
        return {setting: value}

    def apply(self, request: Request, changes: Mapping[str, Any]) -> Request:
        settings, env = split_variables(changes)
        return request.replace(settings=request.settings.replace(**settings), env=request.env | env)

    def option(self, setting: str) -> str:
        """What the engine's users call the setting."""
        return setting.removeprefix(_VARIABLE)

    def new_value(self, setting: str, value: Any) -> str:
        """What to tell the user to set it to."""
        return as_typed(setting, value)


def split_variables(changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    env = {n.removeprefix(_VARIABLE): v for n, v in changes.items() if n.startswith(_VARIABLE)}
    return {n: v for n, v in changes.items() if not n.startswith(_VARIABLE)}, env


def as_typed(setting: str, value: Any) -> str:
    if setting == "kv_cache_memory_bytes" and not value % MIB:
        return f"{value // MIB}M" if value % GIB else f"{value // GIB}G"
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def shorter_context(facts: Facts) -> Adjustment:
    below = facts.settings.get("max_model_len", 0) - 1
    lengths = range(below - below % _LENGTH_STEP, 0, -_LENGTH_STEP)
    return Adjustment("max_model_len", "Lower", lengths)


def fewer_sequences(facts: Facts, least: int = 8) -> Adjustment:
    return _halved(facts, "max_num_seqs", least)


def fewer_batched_tokens(facts: Facts) -> Adjustment:
    return _halved(facts, "max_num_batched_tokens", 512)


def higher_utilization(facts: Facts, highest_percent: int) -> Iterator[Adjustment]:
    return _utilizations(facts, "Raise", highest_percent)


def lower_utilization(facts: Facts) -> Iterator[Adjustment]:
    return _utilizations(facts, "Lower", _LOWEST_PERCENT)


def fp8_cache(facts: Facts) -> Iterator[Adjustment]:
    is_wide = facts.settings.get("kv_cache_dtype", "auto") in ("auto", "float16", "bfloat16")
    if is_wide and not facts.on_cpu and (facts.capability or _AMPERE) >= _AMPERE:
        yield Adjustment("kv_cache_dtype", "Set", ["fp8"])


def no_graphs(facts: Facts) -> Iterator[Adjustment]:
    if facts.has_graphs:
        yield Adjustment("cudagraph_mode", "Set", ["NONE"])


def _halved(facts: Facts, setting: str, least: int) -> Adjustment:
    now = facts.settings.get(setting, 0)
    powers = (2**power for power in reversed(range(now.bit_length())))
    return Adjustment(setting, "Lower", [each for each in powers if least <= each < now])


def _utilizations(facts: Facts, verb: str, last_percent: int) -> Iterator[Adjustment]:
    now, step = facts.settings.get("gpu_memory_utilization"), 1 if verb == "Raise" else -1
    shares = (
        [n / 100 for n in range(round(100 * now) + step, last_percent + step, step)] if now else []
    )
    if not facts.on_cpu and (shares or now is None):
        yield Adjustment("gpu_memory_utilization", verb, shares)


def _more_ranks(facts: Facts) -> Adjustment:
    now = facts.settings.get("tensor_parallel_size", 1)
    return Adjustment("tensor_parallel_size", "Raise", range(now + 1, _MOST_RANKS + 1))


def _other_tensor_parallel_sizes(facts: Facts) -> Iterator[Adjustment]:
    if (now := facts.settings.get("tensor_parallel_size", 1)) > 1:
        yield Adjustment("tensor_parallel_size", "Lower", range(min(now - 1, _MOST_RANKS), 0, -1))
        yield _more_ranks(facts)
