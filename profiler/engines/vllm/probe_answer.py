"""Reads the answer of the probe in `probe/kvscope_probe.py`."""

import json
from typing import Any

from profiler.core.evidence import Testimony
from profiler.core.figures import RankFigures
from profiler.engines.vllm.releases import Traits

_SETTINGS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "block_size",
    "enable_prefix_caching",
    "cudagraph_mode",
    "cudagraph_capture_sizes",
)
_VERSIONS = ("python", "torch", "cuda")


def read_probe(text: str, traits: Traits) -> Testimony:
    """Raises ValueError if `text` is not the probe's answer."""
    try:
        workers = sorted(json.loads(text)["results"], key=lambda worker: worker["rank"])
        ranks = [_rank_figures(worker, traits) for worker in workers]
        first = workers[0]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"not an answer of our probe ({error!r})") from error
    blocks = [worker["kv_blocks"] for worker in workers if "kv_blocks" in worker]
    return Testimony(
        shared={"kv_cache_blocks": min(blocks)} if blocks else {},
        ranks=ranks,
        limiting_rank=_limiting_rank(workers, ranks),
        settings={name: first[name] for name in _SETTINGS if first.get(name) is not None},
        versions={name: str(first[name]) for name in _VERSIONS if first.get(name)},
    )


def _rank_figures(worker: dict[str, Any], traits: Traits) -> RankFigures:
    on_cpu = worker.get("device") == "cpu"
    # On a GPU the allocator's count is what the budget is charged; on a CPU it is noise.
    weights = worker.get("tensor_bytes" if on_cpu else "model_memory_usage")
    non_torch = worker.get("non_torch_memory")
    if "total_consumed" in worker and weights is not None:
        non_torch = worker["total_consumed"] - weights

    estimate = worker.get("cudagraph_memory_estimate") or None  # 0 means that none was made
    activation = worker.get("peak_activation_memory")
    if activation and traits.activation_includes_graph_estimate:
        activation -= (estimate or 0) if worker.get("graph_estimate_applied") else 0

    # An extensible pool's tensors span reserved addresses, not all of which hold memory.
    pool = worker.get("extensible_physical_bytes") or worker.get("kv_storage_bytes") or None
    block_bytes = worker.get("extensible_block_bytes")
    if block_bytes is None and pool and worker.get("kv_blocks"):
        block_bytes = pool // worker["kv_blocks"]
    free = worker.get("free_memory_at_start")
    was_profiled = "peak_activation_memory" in worker
    return RankFigures(
        rank=worker["rank"],
        weights_bytes=weights,
        parameter_bytes=worker.get("parameter_bytes"),
        activation_bytes=worker.get("extensible_transient_bytes", activation),
        non_torch_bytes=non_torch,
        cuda_graph_estimate_bytes=estimate,
        kv_cache_bytes=pool,
        kv_block_bytes=block_bytes,
        kv_bytes_per_token=worker.get("kv_bytes_per_token"),
        budget_bytes=worker.get("requested_memory") if was_profiled else None,
        context_bytes=worker["total_memory"] - free if free else None,
    )


def _limiting_rank(workers: list[dict[str, Any]], ranks: list[RankFigures]) -> int:
    """The rank with room for the fewest blocks; among equals, the one with the most weights."""

    def room(position: int) -> tuple[float, int]:
        available = workers[position].get("available_kv_cache_memory", 1)
        figures = ranks[position]
        return available / (figures.kv_block_bytes or 1), -(figures.weights_bytes or 0)

    return ranks[min(range(len(ranks)), key=room)].rank
