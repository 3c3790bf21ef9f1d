"""The sizes that each of vLLM's workers logs, and the figures that follow from them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from profiler.core.figures import RankFigures
from profiler.engines.base.log_lines import LogLine

Sizes = dict[str, int]
_Place = tuple[int, int, int]
"""The pipeline stage, the prefill context group and the tensor shard."""

_NUMBERED = re.compile(
    r"VllmWorker rank=(?P<rank>\d+)"
    r"|Worker(?:_DP\d+)?(?:_PP(?P<stage>\d{1,3}))?(?:_PCP(?P<group>\d{1,3}))?"
    r"(?:_TP(?P<shard>\d{1,3}))?(?:_\w+)?$"
)
_ENGINE = re.compile(r"_DP(\d{1,3})")
_MAIN = (0, 0, 0)
_KINDS = ("pipeline", "prefill_context", "tensor")
_MOST_WORKERS = 1024


class Layout(NamedTuple):
    """vLLM numbers an engine's ranks by stage, then by group, then by shard."""

    stages: int
    groups: int
    shards: int

    @property
    def size(self) -> int:
        return self.stages * self.groups * self.shards

    def rank_of(self, stage: int, group: int, shard: int) -> int:
        return (stage * self.groups + group) * self.shards + shard


def is_numbered(process: str) -> bool:
    """Whether an engine has only one process of this name."""
    return "Worker" not in process or bool(re.search(r"\d$", process))


def engine_of(process: str | None) -> int | None:
    """The data-parallel engine in a process's name. A dense model's workers do not name theirs."""
    match = _ENGINE.search(process or "")
    return int(match[1]) if match else None


class Workers:
    def __init__(self) -> None:
        self._by_engine: dict[int | None, dict[_Place, Sizes]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._by_pid: dict[str, Sizes] = defaultdict(dict)
        """The workers whose name does not give their rank, as under Ray."""

    def sizes_of(self, entry: LogLine) -> Sizes:
        process = entry.process or ""
        if not is_numbered(process):
            is_full = len(self._by_pid) >= _MOST_WORKERS
            return {} if is_full else self._by_pid[entry.pid or ""]
        places = self._by_engine[engine_of(process)]
        place = _MAIN
        if name := _NUMBERED.match(process):
            shard = name["shard"] or name["rank"]
            place = int(name["stage"] or 0), int(name["group"] or 0), int(shard or 0)
        # A worker gets the number in its name only once it has joined the others.
        places[place] |= self._by_pid.pop(entry.pid or "", {})
        return places[place]

    def pool_of(self, engine: int | None) -> float:
        places = self._by_engine.get(engine, {})
        return min((sizes.get("kv_cache", inf) for sizes in places.values()), default=inf)

    def _by_place(self, engine: int | None = None) -> dict[_Place, Sizes]:
        """An engine's sizes, with gaps filled from the others, the smallest pool first."""
        merged: dict[_Place, Sizes] = defaultdict(dict)
        for each in (*sorted(self._by_engine, key=self.pool_of, reverse=True), engine):
            for place, sizes in self._by_engine.get(each, {}).items():
                merged[place] |= sizes
        return merged

    def has(self, name: str) -> bool:
        known = (sizes for places in self._by_engine.values() for sizes in places.values())
        return any(name in sizes for sizes in (*known, *self._by_pid.values()))

    def layout(self, settings: Mapping[str, Any]) -> Layout:
        """What the settings leave out is taken from the workers' names."""
        seen = [1 + max(numbers) for numbers in zip(_MAIN, *self._by_place(), strict=True)]
        stated = (settings.get(f"{kind}_parallel_size") for kind in _KINDS)
        return Layout(*(size or least for size, least in zip(stated, seen, strict=True)))

    def by_rank(self, layout: Layout, engine: int | None) -> dict[int, Sizes]:
        """Ranks count within the engine. Workers without a number count in order of appearance.

        A line may be printed, or kept, for only one worker. The others of its stage are alike.
        """
        places = {place: sizes for place, sizes in sorted(self._by_place(engine).items()) if sizes}
        first = max((shard + 1 for stage, _, shard in places if stage == 0), default=0)
        places |= {(0, 0, first + n): sizes for n, sizes in enumerate(self._by_pid.values())}
        stages: dict[int, Sizes] = defaultdict(dict)
        for (stage, _, _), sizes in places.items():
            stages[stage] = sizes | stages[stage]
        return {layout.rank_of(*place): stages[place[0]] | sizes for place, sizes in places.items()}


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
