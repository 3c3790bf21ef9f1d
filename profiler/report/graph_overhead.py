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


@dataclass(frozen=True)
class GraphOverhead:
    engine_bytes: int | None = None
    sampled_bytes: int | None = None
    """The step in NVML's samples during capture."""
    difference_bytes: int | None = None
    """How much more the idle server holds outside its pool than one with graphs off."""


def graph_overheads(records: Sequence[Record]) -> list[GraphOverhead]:
    without_graphs = defaultdict(list)
    for record in records:
        if _has_graphs_off(record) and (size := _idle_bytes_outside_pool(record)) is not None:
            without_graphs[_all_but_graphs(record)].append(size)

    def overhead(record: Record) -> GraphOverhead:
        failed_capture = (
            accounting_of(record).always_states_graph_bytes
            and record.observed.cuda_graph_bytes is None
        )
        if record.on_cpu or _has_graphs_off(record) or failed_capture:
            return GraphOverhead()
        size = _idle_bytes_outside_pool(record)
        matches = without_graphs.get(_all_but_graphs(record))
        return GraphOverhead(
            engine_bytes=record.observed.cuda_graph_bytes,
            sampled_bytes=_sampled_step(record),
            difference_bytes=size - round(median(matches)) if matches and size else None,
        )

    return [overhead(record) for record in records]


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
