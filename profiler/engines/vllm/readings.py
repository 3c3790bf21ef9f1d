"""Reads the three sources of a vLLM run: the probe, the metrics and the log."""

import json
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

from profiler.core.evidence import Evidence, LoadReading
from profiler.core.figures import RankFigures
from profiler.core.readings import Readings
from profiler.engines.base.launch import Call
from profiler.engines.base.log_parser import RuleBasedReader
from profiler.engines.base.reading import Pages
from profiler.engines.vllm.http import (
    METRICS_FILE,
    STATUS_PAGES,
    VERSION_FILE,
    read_cache_config,
    read_load,
    served_version,
)
from profiler.engines.vllm.log import VllmLogParser
from profiler.engines.vllm.log_rules import LOG_FORMAT
from profiler.engines.vllm.releases import Traits, first_release_with, traits_of

PROBE_FILE = "probe.json"

_PROFILED_FIGURES = ("activation_bytes", "non_torch_bytes", "budget_bytes")
_RESOLVED_SETTINGS = ("max_model_len", "max_num_batched_tokens", "dtype", "cudagraph_mode")
_GRAPH_FIGURES = ("cuda_graph_bytes", "cuda_graph_estimate_bytes")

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


class VllmReader(RuleBasedReader):
    documents = MappingProxyType(
        {
            PROBE_FILE: Call("/collective_rpc", {"method": "kvscope_probe"}),
            METRICS_FILE: Call("/metrics"),
            VERSION_FILE: Call("/version"),
        }
    )
    status_pages = STATUS_PAGES

    def __init__(self) -> None:
        super().__init__(LOG_FORMAT, VllmLogParser)

    def read_load(self, page: str) -> LoadReading:
        return read_load(page)

    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Pages
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        reader = VllmLogParser()
        for line in log:
            reader.feed(line)
        version = reader.version or served_version(documents.get(VERSION_FILE, ""))
        traits = traits_of(version or evidence.engine_version)
        readers: dict[str, tuple[str, Callable[[str], Readings]]] = {
            "probe": (PROBE_FILE, lambda text: read_probe(text, traits)),
            "metrics": (METRICS_FILE, read_cache_config),
        }
        by_source, missing = {}, {}
        for source, (file, read) in readers.items():
            if file in documents:
                try:
                    by_source[source] = read(documents[file])
                except ValueError as error:
                    missing[source] = f"{file} is unreadable: {str(error).splitlines()[0]}"
            elif source == "probe" and not traits.has_probe_route:
                missing[source] = f"it needs vLLM {first_release_with('has_probe_route')} or later"
            elif file in evidence.problems:
                missing[source] = evidence.problems[file]

        from_log = reader.readings(evidence.launched_settings.tensor_parallel_size or 1)
        from_log.peak_kv_usage = None  # a reading every ten seconds misses a short workload's peak
        from_log.settings = {
            name: value for name, value in from_log.settings.items() if name in _RESOLVED_SETTINGS
        }
        from_log.not_applicable = _not_applicable(evidence)
        from_log.versions = {"vllm": version} if version else {}
        by_source["log"] = from_log
        _complete_counts(by_source, traits)
        return by_source, missing


def _not_applicable(evidence: Evidence) -> dict[str, str]:
    reasons: dict[str, str] = {}
    settings = evidence.launched_settings
    if settings.kv_cache_memory_bytes is not None:
        reasons |= dict.fromkeys(_PROFILED_FIGURES, "vLLM does not profile when the KV size is set")
    if evidence.machine.backend == "cpu":
        reasons |= dict.fromkeys(_GRAPH_FIGURES, "not applicable: a CPU has no CUDA graphs")
    elif settings.enforce_eager or settings.cudagraph_mode == "NONE":
        reasons |= dict.fromkeys(_GRAPH_FIGURES, "graphs are off")
    return reasons


def _complete_counts(by_source: dict[str, Readings], traits: Traits) -> None:
    """Add the counts that follow from what the sources report."""
    shared: dict[str, float] = {}
    for each in reversed(by_source.values()):
        shared |= each.shared
    blocks = shared.get("kv_cache_blocks")
    metrics = by_source.get("metrics")
    if metrics is None or blocks is None:
        return
    block_size = metrics.settings.get("block_size")
    is_v0 = "kv_cache_tokens" not in shared and "kv_cache_blocks" in by_source["log"].shared
    if is_v0 and isinstance(block_size, int):
        metrics.shared["kv_cache_tokens"] = blocks * block_size

    metrics.usable_blocks = round(blocks) - traits.usage_leaves_out_null_block


def read_probe(text: str, traits: Traits) -> Readings:
    """Raises ValueError if `text` is not the probe's answer."""
    try:
        workers = sorted(json.loads(text)["results"], key=lambda worker: worker["rank"])
        ranks = [_rank_figures(worker, traits) for worker in workers]
        first = workers[0]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"not an answer of our probe ({error!r})") from error
    blocks = [worker["kv_blocks"] for worker in workers if "kv_blocks" in worker]
    return Readings(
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
