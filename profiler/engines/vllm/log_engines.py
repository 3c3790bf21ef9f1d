"""The data-parallel engines that vLLM's log shows, and the capacity that each one logs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

COUNTS = ("kv_cache_tokens", "max_concurrency", "kv_cache_blocks")
_OWN_BALANCER = (
    "data_parallel_rank",
    "data_parallel_start_rank",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
)
_MOST_ENGINES = 1024


class LoggedEngines:
    def __init__(self) -> None:
        self.counts: dict[int, dict[str, float]] = defaultdict(dict)
        """By the engine's number in its processes' names. Every engine that was seen is here."""

    def note(self, engine: int | None, stated: Mapping[str, str]) -> None:
        if engine is not None:
            own = {name: float(stated[name].replace(",", "")) for name in COUNTS if name in stated}
            self.counts[engine] |= own

    def in_deployment(self, *objects: Mapping[str, Any]) -> int:
        """A dense model's engines each print a size of 1, so the largest statement counts."""
        stated = (each.get("data_parallel_size") for each in objects)
        sizes = [size for size in stated if isinstance(size, int) and size <= _MOST_ENGINES]
        return max(1, *sizes, 1 + max(self.counts, default=0))

    def in_server(self, arguments: Mapping[str, Any], config: Mapping[str, Any]) -> list[int]:
        """Behind a load balancer of the user's, a server has only the engines that it started."""
        stated = (arguments.get(name) for name in _OWN_BALANCER)
        if any(value is not None and value is not False for value in stated):
            return sorted(self.counts) or [0]
        return list(range(self.in_deployment(arguments, config)))

    def smallest(self, engines: list[int], pool_of: Callable[[int], float]) -> int:
        """Bytes decide where they can, since an engine with too few of them logs no counts."""
        has_bytes = all(pool_of(engine) < inf for engine in engines if self.counts.get(engine))

        def capacity(engine: int) -> tuple[float, ...]:
            own = self.counts.get(engine, {})
            return pool_of(engine) if has_bytes else 0, *(own.get(name, inf) for name in COUNTS)

        return min(engines, key=capacity)
