"""Adds up the KV pools of a server's data-parallel engines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from profiler.core.figures import POOL_COUNTS, Pool, RankFigures
from profiler.core.readings import Engines, Readings, valid_settings
from profiler.core.settings import Settings
from profiler.records.reconcile import findings_for, limiting_rank

_MOST_RANKS = 4096


class Pools(NamedTuple):
    engines: tuple[Pool, ...] = ()
    server: Pool | None = None
    used_by_rank: Mapping[int, int | None] = {}
    """The peak of each rank's own engine, where the engines' use was read apart."""
    fullest_device_bytes: int | None = None
    """The highest of those, among the ranks in the same place as the limiting one."""
    warnings: tuple[str, ...] = ()

    def with_own_use(self, rank: RankFigures) -> RankFigures:
        used = self.used_by_rank.get(rank.rank, rank.kv_cache_used_peak_bytes)
        return replace(rank, kv_cache_used_peak_bytes=used)


def add_up_pools(
    readings: Mapping[str, Readings],
    effective: Mapping[str, Any],
    kv_usage: Iterable[Sequence[float]] | None = None,
) -> Pools:
    """The result is empty for a server with one engine. `kv_usage` replaces that of `readings`."""
    stated = _most_trusted([each.engines for each in readings.values() if each.engines])
    if stated is None:
        return Pools()
    settings = Settings.model_construct(**valid_settings(dict(effective)))
    size, shards = stated.ranks_each or settings.devices_per_engine, settings.tensor_parallel_size
    if stated.count * size > _MOST_RANKS:  # only a damaged log says so
        return Pools()
    ranks = [
        RankFigures.of(findings_for(rank, readings, shards or 1).observed | {"rank": rank})
        for rank in range(stated.count * size)
    ]
    engines = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    shares = stated.kv_usage if kv_usage is None else kv_usage
    # A request always holds a block, so a reading of nothing has missed the load.
    moments = [each for each in shares if len(each) == stated.count and any(each)]
    peaks = [max((moment[n] for moment in moments), default=None) for n in range(stated.count)]
    pools = tuple(_engine_pool(*each, stated) for each in zip(engines, peaks, strict=True))
    used = [_used_bytes([rank], peaks[rank.rank // size], stated) for rank in ranks]
    return Pools(
        pools,
        _server_pool(pools, engines, moments, stated),
        dict(enumerate(used)) if moments else {},
        max(filter(None, used[limiting_rank(readings) % size :: size]), default=None),
        tuple(_about_missing_engines(pools)),
    )


def _most_trusted(sources: Sequence[Engines]) -> Engines | None:
    fields: dict[str, Any] = {}
    for each in reversed(sources):
        fields |= {name: value for name, value in vars(each).items() if value}
    return Engines(**fields) if fields else None


def _engine_pool(ranks: Sequence[RankFigures], peak: float | None, stated: Engines) -> Pool:
    counts = {
        name: next(filter(None, (getattr(rank, name) for rank in ranks)), None)
        for name in POOL_COUNTS
    }
    return Pool(
        kv_cache_bytes=_total(rank.kv_cache_bytes for rank in ranks),
        kv_cache_used_peak_bytes=_used_bytes(ranks, peak, stated),
        peak_kv_usage=peak,
        **counts,
    )


def _server_pool(
    pools: Sequence[Pool],
    engines: Sequence[Sequence[RankFigures]],
    moments: Sequence[Sequence[float]],
    stated: Engines,
) -> Pool:
    """The engines need not peak together, so the server's peak is that of one reading."""
    counts = {name: _sum_like_the_smallest(pools, name) for name in POOL_COUNTS}
    counts["kv_cache_blocks"] = stated.blocks or counts["kv_cache_blocks"]
    blocks = [pool.kv_cache_blocks or 0 for pool in pools]
    weights = blocks if all(blocks) else [1] * len(pools)

    def usage(moment: Sequence[float]) -> float:
        return sum(share * each for share, each in zip(moment, weights, strict=True)) / sum(weights)

    fullest = max(moments, key=usage, default=None)
    used = [_used_bytes(*each, stated) for each in zip(engines, fullest or (), strict=False)]
    return Pool(
        kv_cache_bytes=_total(pool.kv_cache_bytes for pool in pools),
        kv_cache_used_peak_bytes=_total(used) if fullest else None,
        peak_kv_usage=usage(fullest) if fullest else None,
        **counts,
    )


def _sum_like_the_smallest(pools: Sequence[Pool], name: str) -> Any:
    known = list(filter(None, (getattr(pool, name) for pool in pools)))
    # The rounding undoes the error of adding floats.
    return round(sum(known) + min(known) * (len(pools) - len(known)), 10) if known else None


def _about_missing_engines(pools: Sequence[Pool]) -> Iterable[str]:
    shown = sum(any(getattr(pool, name) for name in POOL_COUNTS) for pool in pools)
    if 0 < shown < len(pools):
        yield (
            f"The pool is known for only {shown} of the {len(pools)} data-parallel engines. The "
            "server's capacity takes each of the others to equal the smallest."
        )


def _used_bytes(ranks: Sequence[RankFigures], share: float | None, stated: Engines) -> int | None:
    def on(rank: RankFigures) -> int | None:
        pool, blocks = rank.kv_cache_bytes, rank.kv_cache_blocks
        if share is None or not pool:
            return None
        if not blocks:
            return round(share * pool)
        used = round(share * (blocks - stated.reserved_blocks))
        return round(used * (rank.kv_block_bytes or pool / blocks))

    return _total(map(on, ranks))


def _total(sizes: Iterable[int | None]) -> int | None:
    parts = list(sizes)
    return None if None in parts else sum(filter(None, parts))
