"""Reads the three sources of a vLLM run: the probe, the metrics and the log."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import MappingProxyType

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
from profiler.engines.vllm.probe_answer import LOGGED_ANSWER, read_probe
from profiler.engines.vllm.releases import Traits, first_release_with, traits_of

PROBE_FILE = "probe.json"

_PROFILED_FIGURES = ("activation_bytes", "non_torch_bytes", "budget_bytes")
_RESOLVED_SETTINGS = ("max_model_len", "max_num_batched_tokens", "dtype", "cudagraph_mode")
_GRAPH_FIGURES = ("cuda_graph_bytes", "cuda_graph_estimate_bytes")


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
        reader, answers = VllmLogParser(), []
        for line in log:
            if LOGGED_ANSWER in line:
                answers.append(line)
            else:
                reader.feed(line)
        engines = evidence.launched_settings.data_parallel_size or 1
        version = reader.version or served_version(documents.get(VERSION_FILE, ""))
        traits = traits_of(version or evidence.engine_version)
        readers: dict[str, tuple[str, Callable[[str], Readings]]] = {
            "probe": (PROBE_FILE, lambda text: read_probe(text, traits, answers, engines)),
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
        if engines > 1:
            _complete_engines(by_source, traits)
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


def _complete_engines(by_source: dict[str, Readings], traits: Traits) -> None:
    """Keep each count with its own engine."""
    log, probe, metrics = by_source["log"], by_source.get("probe"), by_source.get("metrics")
    if probe:
        log.ranks = _with_unlogged_counts(log.ranks, probe.ranks)
    if metrics and metrics.engines:
        metrics.shared = {}  # the page does not say whose tokens it gives
        metrics.engines.reserved_blocks = int(traits.usage_leaves_out_null_block)


def _with_unlogged_counts(
    logged: list[RankFigures], probed: list[RankFigures]
) -> list[RankFigures]:
    """Some releases log only the first engine's capacity. Another's follows from its blocks."""
    blocks = {each.rank: each.kv_cache_blocks for each in probed if each.kv_cache_blocks}
    known = next((each for each in logged if each.kv_cache_tokens and each.rank in blocks), None)
    if known is None:
        return logged
    by_rank = {each.rank: each for each in logged}
    for rank, count in blocks.items():
        own, scale = by_rank.get(rank, RankFigures(rank=rank)), count / blocks[known.rank]
        requests = known.max_concurrency and round(known.max_concurrency * scale, 2)
        tokens = round((known.kv_cache_tokens or 0) * scale)
        by_rank[rank] = replace(
            own,
            kv_cache_tokens=own.kv_cache_tokens or tokens,
            max_concurrency=own.max_concurrency or requests,
        )
    return list(by_rank.values())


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
