"""The sizes that each of vLLM's workers logs, and the figures that follow from them."""

import re
from collections import defaultdict
from math import inf

from profiler.core.figures import RankFigures
from profiler.engines.base.log_lines import LogLine

Sizes = dict[str, int]

_NUMBERED = re.compile(
    r"VllmWorker rank=(?P<rank>\d+)"
    r"|Worker(?:_DP\d+)?(?:_PP(?P<stage>\d{1,3}))?(?:_PCP\d+)?(?:_TP(?P<shard>\d{1,3}))?(?:_\w+)?$"
)
_REPLICA = re.compile(r"_DP(\d{1,3})")
_MAIN = (0, 0)
_MOST_WORKERS = 1024


def is_numbered(process: str) -> bool:
    """Whether a server has only one process of this name."""
    return "Worker" not in process or bool(re.search(r"\d$", process))


class Workers:
    def __init__(self) -> None:
        self._replicas: dict[int, dict[tuple[int, int], Sizes]] = defaultdict(
            lambda: defaultdict(dict)
        )
        """By data-parallel engine, then by pipeline stage and rank within it."""
        self._by_pid: dict[str, Sizes] = defaultdict(dict)
        """The workers whose name does not give their rank, as under Ray."""

    def sizes_of(self, entry: LogLine) -> Sizes:
        process = entry.process or ""
        if not is_numbered(process):
            is_full = len(self._by_pid) >= _MOST_WORKERS
            return {} if is_full else self._by_pid[entry.pid or ""]
        replica = _REPLICA.search(process)
        places = self._replicas[int(replica[1]) if replica else 0]
        if place := _NUMBERED.match(process):
            return places[int(place["stage"] or 0), int(place["shard"] or place["rank"] or 0)]
        return places[_MAIN]

    @property
    def _by_place(self) -> dict[tuple[int, int], Sizes]:
        """The sizes of the engine with the smallest pool, with gaps filled from the others."""

        def pool(places: dict[tuple[int, int], Sizes]) -> float:
            return min((sizes.get("kv_cache", inf) for sizes in places.values()), default=inf)

        merged: dict[tuple[int, int], Sizes] = defaultdict(dict)
        for places in sorted(self._replicas.values(), key=pool, reverse=True):
            for place, sizes in places.items():
                merged[place] |= sizes
        return merged

    def has(self, name: str) -> bool:
        return any(name in sizes for sizes in (*self._by_place.values(), *self._by_pid.values()))

    @property
    def shards_seen(self) -> int:
        return 1 + max((shard for _, shard in self._by_place), default=0)

    def by_rank(self, shards: int) -> dict[int, Sizes]:
        """Workers without a number count in order of appearance.

        A line may be printed, or kept, for only one worker. The others of its stage are alike.
        """
        places = {place: sizes for place, sizes in sorted(self._by_place.items()) if sizes}
        first = max((shard + 1 for stage, shard in places if stage == 0), default=0)
        places |= {(0, first + n): sizes for n, sizes in enumerate(self._by_pid.values())}
        stages: dict[int, Sizes] = defaultdict(dict)
        for (stage, _), sizes in places.items():
            stages[stage] = sizes | stages[stage]
        return {
            stage * shards + shard: stages[stage] | sizes
            for (stage, shard), sizes in places.items()
        }


def rank_figures(rank: int, sizes: Sizes, on_cpu: bool, estimate_is_added: bool) -> RankFigures:
    # On a CPU the line gives the growth of the whole process.
    weights = None if on_cpu else sizes.get("weights", sizes.get("stated_weights"))
    non_torch = sizes.get("non_torch")
    if "consumed" in sizes and weights is not None:
        non_torch = sizes["consumed"] - weights
    return RankFigures(
        rank=rank,
        weights_bytes=weights,
        activation_bytes=_activation(sizes, estimate_is_added),
        non_torch_bytes=non_torch,
        cuda_graph_bytes=sizes.get("cuda_graph"),
        cuda_graph_estimate_bytes=sizes.get("cuda_graph_estimate"),
        kv_cache_bytes=sizes.get("kv_cache"),
        budget_bytes=sizes.get("budget"),
        context_bytes=sizes.get("context"),
    )


def _activation(sizes: Sizes, estimate_is_added: bool) -> int | None:
    if "final_activation" in sizes:
        return sizes["final_activation"]
    stated = sizes.get("stated_activation")
    if stated is None or not estimate_is_added:
        return sizes.get("activation") if stated is None else stated
    estimate = sizes.get("cuda_graph_estimate")
    return sizes.get("activation") if estimate is None else stated - estimate
