"""What CUDA graphs cost, by three independent methods."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from profiler.core.figures import Outcome, Phase
from profiler.core.record import Record
from profiler.core.settings import GRAPH_SETTINGS
from profiler.engines.registry import accounting_of

_CACHE_IS_UNKNOWN = (
    "Against graphs off is not given. With graphs off, this release keeps the warm-up's "
    "activations in torch's cache, and one of the runs does not record that cache's size. "
    "Measure both again in a new folder."
)


@dataclass(frozen=True)
class GraphOverhead:
    engine_bytes: int | None = None
    sampled_bytes: int | None = None
    """The step in NVML's samples during capture."""
    difference_bytes: int | None = None
    """What the idle server holds outside its pool and torch's cache, less that with graphs off."""
    why_no_difference: str | None = None
    """Given where there is a run with graphs off, and the difference would mislead."""


def graph_overheads(records: Sequence[Record]) -> list[GraphOverhead]:
    without_graphs = defaultdict(list)
    for record in records:
        if _has_graphs_off(record) and _idle_bytes_outside_pool(record) is not None:
            without_graphs[_all_but_graphs(record)].append(record)

    def overhead(record: Record) -> GraphOverhead:
        failed_capture = (
            accounting_of(record).always_states_graph_bytes
            and record.observed.cuda_graph_bytes is None
        )
        if record.on_cpu or _has_graphs_off(record) or failed_capture:
            return GraphOverhead()
        matches = without_graphs.get(_all_but_graphs(record), [])
        return GraphOverhead(
            record.observed.cuda_graph_bytes, _sampled_step(record), *_difference(record, matches)
        )

    return [overhead(record) for record in records]


def _difference(record: Record, baselines: Sequence[Record]) -> tuple[int | None, str | None]:
    """Capture empties torch's cache, so only the run without graphs may still hold a full one."""
    if not (baselines and _idle_bytes_outside_pool(record)):
        return None, None
    runs = [record, *baselines]
    caches = [_torch_cache_bytes(each) for each in runs]
    if None in caches:
        if accounting_of(record).caches_warm_up_without_graphs:
            return None, _CACHE_IS_UNKNOWN
        caches = [0] * len(runs)
    size, *others = (
        (_idle_bytes_outside_pool(each) or 0) - (cache or 0)
        for each, cache in zip(runs, caches, strict=True)
    )
    return size - round(median(others)), None


def _torch_cache_bytes(record: Record) -> int | None:
    limiting = (each for each in record.ranks if each.rank == record.limiting_rank)
    return next((each.torch_cache_bytes for each in limiting), None)


def _sampled_step(record: Record) -> int | None:
    step = record.witnesses.get("nvml", {}).get("cuda_graph_bytes")
    return None if step is None else int(step)


def _has_graphs_off(record: Record) -> bool:
    asked = record.settings.get("cudagraph_mode") == "NONE" or record.settings.get("enforce_eager")
    return bool(asked) and not record.observed.cuda_graph_bytes  # engine V0 ignores the mode


def _idle_bytes_outside_pool(record: Record) -> int | None:
    """Whether graphs come on top of the pool or out of it depends on the release."""
    idle = next((phase.end_bytes for phase in record.phases if phase.phase is Phase.IDLE), None)
    pool = record.observed.kv_cache_bytes
    if accounting_of(record).states_only_tokens:  # then only runs with equal pools are matched
        pool = 0 if record.observed.kv_cache_tokens else None
    if record.outcome is not Outcome.OK or idle is None or pool is None:
        return None
    return idle - pool


def _all_but_graphs(record: Record) -> str:
    """`enforce_eager` stays in: it also turns compilation off, so such a run matches no other."""
    settings = {
        name: value for name, value in record.settings.items() if name not in GRAPH_SETTINGS
    }
    if not settings.get("enforce_eager"):
        settings.pop("enforce_eager", None)
    context = [record.model, record.engine, record.engine_version, record.gpu, record.extra_args]
    tokens = record.observed.kv_cache_tokens if accounting_of(record).states_only_tokens else None
    return json.dumps(
        [*context, settings, record.env, record.compile_cache, tokens], sort_keys=True
    )
