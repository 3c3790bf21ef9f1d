"""The changes that fit a running server to its traffic, each with the capacity that it brings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, floor
from typing import Any, NamedTuple

from profiler.analysis.diagnose.checks import Predictor, exceeds_the_device
from profiler.analysis.diagnose.facts import facts_of, plausible
from profiler.core.diagnosis import Remedy
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.units import GIB, KIB, MIB
from profiler.engines.base.fixes import Facts, as_typed, fp8_cache

_MARGIN = 1.1
_MARGIN_WHEN_SHRINKING = 2
_HIGHEST_UTILIZATION = 0.95
_SIZE, _BLOCKS, _UTILIZATION = (
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "gpu_memory_utilization",
)


class Need(NamedTuple):
    share: float
    """Of one engine's pool, at the peak. It is above 1 if the pool is too small."""
    each: float
    """The same for one request."""
    requests: int
    """Running and waiting, on the whole server."""


class _Change(NamedTuple):
    settings: dict[str, Any]
    growth: float
    """The new capacity over the old."""


@dataclass
class Resizing:
    record: Record
    model: Predictor | None

    @cached_property
    def _facts(self) -> Facts:
        facts, prediction = facts_of(self.record), self.record.prediction
        if prediction is None:
            return facts
        weights = facts.weights or prediction.predicted.weights_bytes
        return facts._replace(total=facts.total or prediction.gpu_total_bytes, weights=weights)

    @cached_property
    def batch_limit(self) -> int:
        """Of the whole server; 0 if it is unknown."""
        record, name = self.record, "max_num_seqs"
        is_default = record.prediction and name not in record.assumed_settings
        default = record.prediction.settings.get(name) if record.prediction and is_default else 0
        return int(plausible(record.setting(name) or default) or 0) * record.engine_count

    @cached_property
    def _pool_bytes(self) -> int | None:
        record = self.record
        ranks = record.prediction.ranks if record.prediction else ()
        block = max((each.kv_block_bytes or 0 for each in ranks), default=0)
        by_blocks = block * (record.observed.kv_cache_blocks or 0)
        return self._facts.pool or by_blocks or self._facts.settings.get(_SIZE)

    def tokens(self, share: float) -> int | None:
        capacity = self.record.pool.kv_cache_tokens
        return capacity and round(share * capacity)

    def share_of(self, tokens: float) -> float:
        """A request takes whole blocks."""
        figures = self.record.observed
        if not (figures.kv_cache_tokens and figures.kv_cache_blocks):
            return 0
        size = self._facts.settings.get("block_size", 1)
        whole_blocks = figures.kv_cache_blocks * size
        # Where layers are alike, the logged tokens may leave out the padding of the last block.
        is_uniform = whole_blocks < figures.kv_cache_tokens * 1.5
        return float(
            ceil(tokens / size) * size / (whole_blocks if is_uniform else figures.kv_cache_tokens)
        )

    def least_share(self, need: Need) -> float:
        """The engine does not start unless its pool holds one request of full length."""
        concurrency = self._facts.concurrency
        return max(_MARGIN_WHEN_SHRINKING * need.share, _MARGIN / concurrency if concurrency else 0)

    def for_a_small_pool(self, need: Need) -> Iterator[Remedy]:
        """What covers the need on this machine, then replicas, and then what only helps."""
        wanted = need.share * _MARGIN + 1 / (self.record.observed.kv_cache_blocks or 1e9)
        larger, narrower = self._resized(wanted), self._in_fp8()
        changes = [each for each in (larger, narrower) if each and each.growth > 1]
        if narrower and all(each.growth < wanted for each in changes):
            also = self._resized(wanted / narrower.growth)
            if also and also.growth > 1:
                changes.insert(
                    0, _Change(also.settings | narrower.settings, also.growth * narrower.growth)
                )
        yield from (self._remedy(each) for each in changes if each.growth >= need.share)
        yield self._replicas(
            ceil(max(wanted, need.each * need.requests / self.record.engine_count))
        )
        yield from (
            self._remedy(each, ", which is not enough")
            for each in changes
            if each.growth < need.share
        )
        held = floor(1 / (need.each * _MARGIN))
        if 1 <= held < need.requests / self.record.engine_count:
            yield Remedy(
                text=f"Lower max_num_seqs to {held}, which the pool holds. Requests then wait, "
                "and are no longer preempted.",
                settings={"max_num_seqs": held},
                capacity_tokens=self.tokens(1),
            )

    def for_a_small_batch(self, need: Need, limit: int) -> Iterator[Remedy]:
        engines = self.record.engine_count
        wanted, held = ceil(need.requests / engines), floor(1 / (need.each * _MARGIN))
        size = min(ceil(wanted * _MARGIN), held)
        if size * engines > limit:
            step = self._facts.settings.get("max_num_batched_tokens", size)
            settings = {"max_num_seqs": size} | (
                {"max_num_batched_tokens": size} if step < size else {}
            )
            names = " and ".join(settings)
            yield Remedy(
                text=f"Raise {names} to {size}. The pool holds about {held:,} such requests.",
                settings=settings,
                capacity_tokens=self.tokens(1),
                checked_by="figures",
            )
        if size < wanted:
            yield self._replicas(ceil(need.requests / max(size * engines, limit)))

    def for_a_large_pool(self, need: Need) -> Iterator[Remedy]:
        share = self.least_share(need)
        if (smaller := self._resized(share)) is None:
            yield Remedy(
                text=f"Shrink the pool to {max(share, 0.01):.0%} of its size. For the setting that "
                "does so, kvscope needs the model's config and --gpu.",
                capacity_tokens=self.tokens(share),
            )
        elif smaller.growth < 1:
            yield self._remedy(smaller)

    def _resized(self, growth: float) -> _Change | None:
        """The setting that sizes this server's pool, as near to `growth` as the device allows."""
        facts, pool = self._facts, self._pool_bytes
        if blocks := facts.settings.get(_BLOCKS):
            change = _Change({_BLOCKS: ceil(blocks * growth)}, growth)
        elif not pool:
            return None
        elif facts.on_cpu or _SIZE in facts.settings or (growth < 1 and self._takes_a_size):
            size = _rounded_up(pool * growth)
            change = _Change({_SIZE: size}, size / pool)
        elif facts.total and (share := self._utilization):
            new = min(
                ceil(100 * (share + pool * (growth - 1) / facts.total)) / 100, _HIGHEST_UTILIZATION
            )
            change = _Change({_UTILIZATION: new}, 1 + (new - share) * facts.total / pool)
        else:
            return None
        return None if growth > 1 and self._is_too_much(change.settings) else change

    @property
    def _takes_a_size(self) -> bool:
        """Older releases have only the utilization."""
        return self.model is None or self.model.starts({_SIZE: self._pool_bytes})

    @property
    def _utilization(self) -> float | None:
        return self._facts.settings.get(_UTILIZATION) or self._facts.accounting.default_utilization

    def _is_too_much(self, settings: dict[str, Any]) -> bool:
        estimate = self.model and self.model.estimate(settings)
        outcome = estimate.prediction.outcome if estimate else None
        facts = self._facts._replace(pool=self._pool_bytes)
        return outcome not in (None, Outcome.OK) or exceeds_the_device(facts, settings)

    def _in_fp8(self) -> _Change | None:
        """Only the model knows what a hybrid gains, since its states stay as they are."""
        if not any(fp8_cache(self._facts)) or _BLOCKS in self._facts.settings:
            return None
        settings = {"kv_cache_dtype": "fp8"}
        before, after = (self.model and self.model.estimate(each) for each in ({}, settings))
        if not (before and after and before.prediction.predicted.max_concurrency):
            return _Change(settings, 2)
        requests = after.prediction.predicted.max_concurrency or 0
        return _Change(settings, requests / before.prediction.predicted.max_concurrency)

    def _remedy(self, change: _Change, ending: str = "") -> Remedy:
        clauses = " and ".join(
            f"{name} to {as_typed(name, v)}" for name, v in change.settings.items()
        )
        tokens = self.tokens(change.growth)
        capacity = f"{tokens:,} tokens" if tokens else f"{change.growth:.1f} times the capacity"
        caveat = " FP8 can lower the quality a little." * ("kv_cache_dtype" in change.settings)
        is_known = self._facts.on_cpu or self._facts.total or change.growth < 1
        return Remedy(
            text=f"Set {clauses}, for about {capacity}{ending}.{caveat}",
            settings=change.settings,
            capacity_tokens=tokens,
            checked_by="figures" if is_known else None,
        )

    def _replicas(self, count: int) -> Remedy:
        tokens = self.tokens(count)
        together = f", for {tokens:,} tokens in all" if tokens else ""
        return Remedy(
            text=f"Run {count} replicas{together}.", replicas=count, capacity_tokens=tokens
        )


def _rounded_up(size: float) -> int:
    """To a unit that is easy to type, and small beside the size."""
    unit = next((each for each in (GIB, MIB) if size >= 20 * each), 64 * KIB)
    return ceil(size / unit) * unit
