"""Turns what the probe answers for each worker into figures."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from profiler.core.figures import RankFigures
from profiler.core.readings import Engines, Readings
from profiler.engines.vllm.releases import Traits

LOGGED_ANSWER = "kvscope_probe {"
"""Begins the line in which a worker of any engine but the first gives its answer."""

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
_PARTS = {
    "drafter_weights_bytes": "drafter_weights_bytes",
    "drafter_kv_cache_bytes": "drafter_kv_share",
    "lora_bytes": "lora_bytes",
}
"""By figure, the reading that it needs."""


def read_probe(
    text: str, traits: Traits, logged: Iterable[str] = (), engine_count: int = 1
) -> Readings:
    """`logged` are the other engines' lines. Raises ValueError if `text` is not the answer."""
    try:
        answered = json.loads(text)["results"]
        by_rank = {_rank_of(worker): worker for worker in [*_parsed(logged), *answered]}
        workers = [by_rank[rank] for rank in sorted(by_rank)]
        ranks = [_rank_figures(worker, traits) for worker in workers]
        first = min(answered, key=_rank_of)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"not an answer of our probe ({error!r})") from error
    readings = Readings(
        ranks=ranks,
        limiting_rank=_limiting_rank(workers, ranks),
        settings={name: first[name] for name in _SETTINGS if first.get(name) is not None},
        versions={name: str(first[name]) for name in _VERSIONS if first.get(name)},
        not_applicable=_why_parts_are_missing(answered),
    )
    if engine_count > 1:
        readings.engines = Engines(engine_count, len(answered))
        if (silent := engine_count * len(answered) - len(workers)) > 0:
            readings.warnings.append(
                f"The log lacks the probe's answer for {silent} of the ranks, so their figures "
                "are the log's own."
            )
    elif blocks := [rank.kv_cache_blocks for rank in ranks if rank.kv_cache_blocks]:
        readings.shared["kv_cache_blocks"] = min(blocks)
    return readings


def _parsed(lines: Iterable[str]) -> list[dict[str, Any]]:
    answers = []
    for line in lines:
        with suppress(ValueError):  # a line that was cut short counts as missing
            answers.append(json.loads(line[line.index(LOGGED_ANSWER) + len(LOGGED_ANSWER) - 1 :]))
    return answers


def _rank_of(worker: Mapping[str, Any]) -> int:
    """vLLM counts ranks within an engine. This counts through all, as the GPUs are taken."""
    return int(worker.get("engine", 0) * worker.get("ranks_per_engine", 0) + worker["rank"])


def _why_parts_are_missing(workers: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {
        figure: f"the probe cannot read it from this release ({worker['missing'][reading]})"
        for worker in workers
        for figure, reading in _PARTS.items()
        if reading in worker.get("missing", {})
    }


def _rank_figures(worker: dict[str, Any], traits: Traits) -> RankFigures:
    on_cpu = worker.get("device") == "cpu"
    # On a GPU the allocator's count is what the budget is charged; on a CPU it is noise.
    weights = worker.get("tensor_bytes" if on_cpu else "model_memory_usage")
    if on_cpu and weights is not None:
        weights += worker.get("drafter_weights_bytes", 0) + worker.get("lora_bytes", 0)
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
    drafter_share = worker.get("drafter_kv_share")
    free = worker.get("free_memory_at_start")
    was_profiled = "peak_activation_memory" in worker
    return RankFigures(
        rank=_rank_of(worker),
        weights_bytes=weights,
        parameter_bytes=worker.get("parameter_bytes"),
        activation_bytes=worker.get("extensible_transient_bytes", activation),
        non_torch_bytes=non_torch,
        cuda_graph_estimate_bytes=estimate,
        kv_cache_bytes=pool,
        kv_cache_blocks=worker.get("kv_blocks"),
        kv_block_bytes=block_bytes,
        kv_bytes_per_token=worker.get("kv_bytes_per_token"),
        budget_bytes=worker.get("requested_memory") if was_profiled else None,
        context_bytes=worker["total_memory"] - free if free else None,
        drafter_weights_bytes=worker.get("drafter_weights_bytes"),
        lora_bytes=worker.get("lora_bytes"),
        drafter_kv_cache_bytes=None
        if drafter_share is None or not pool
        else round(drafter_share * pool),
        torch_cache_bytes=worker.get("torch_cache_bytes"),
    )


def _limiting_rank(workers: list[dict[str, Any]], ranks: list[RankFigures]) -> int:
    """The rank with room for the fewest blocks, in the engine with the fewest.

    Among equals, it is the one with the most weights.
    """

    def room(position: int) -> tuple[float, ...]:
        available = workers[position].get("available_kv_cache_memory", 1)
        figures = ranks[position]
        blocks = available / (figures.kv_block_bytes or 1)
        return figures.kv_cache_blocks or inf, blocks, -(figures.weights_bytes or 0)

    return ranks[min(range(len(ranks)), key=room)].rank
