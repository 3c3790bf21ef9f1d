"""Hears vLLM's three accounts of one run: the probe, the metrics and the log."""

import json
from collections.abc import Callable, Iterable, Mapping

from packaging.version import Version

from profiler.core.evidence import Evidence, Testimony
from profiler.engines.vllm.log import VllmLogReader
from profiler.engines.vllm.metrics import read_cache_config
from profiler.engines.vllm.probe_answer import read_probe
from profiler.engines.vllm.releases import Traits, first_release_with, traits_of

PROBE_FILE = "probe.json"
METRICS_FILE = "metrics.txt"
VERSION_FILE = "version.json"

_PROFILED_FIGURES = ("activation_bytes", "non_torch_bytes", "budget_bytes")
_RESOLVED_SETTINGS = ("max_model_len", "max_num_batched_tokens", "dtype", "cudagraph_mode")
_GRAPH_FIGURES = ("cuda_graph_bytes", "cuda_graph_estimate_bytes")


def hear_witnesses(
    evidence: Evidence, log: Iterable[str], documents: Mapping[str, str]
) -> tuple[dict[str, Testimony], dict[str, str]]:
    reader = VllmLogReader()
    for line in log:
        reader.feed(line)
    version = reader.version or served_version(documents.get(VERSION_FILE, ""))
    traits = traits_of(version or evidence.engine_version)
    readers: dict[str, tuple[str, Callable[[str], Testimony]]] = {
        "probe": (PROBE_FILE, lambda text: read_probe(text, traits)),
        "metrics": (METRICS_FILE, read_cache_config),
    }
    heard, silent = {}, {}
    for witness, (file, read) in readers.items():
        if file in documents:
            try:
                heard[witness] = read(documents[file])
            except ValueError as error:
                silent[witness] = f"{file} is unreadable: {str(error).splitlines()[0]}"
        elif witness == "probe" and not traits.has_probe_route:
            silent[witness] = f"it needs vLLM {first_release_with('has_probe_route')} or later"
        elif file in evidence.problems:
            silent[witness] = evidence.problems[file]

    from_log = reader.testimony(evidence.launched_settings.tensor_parallel_size or 1)
    from_log.peak_kv_usage = None  # a reading every ten seconds misses a short workload's peak
    from_log.settings = {
        name: value for name, value in from_log.settings.items() if name in _RESOLVED_SETTINGS
    }
    from_log.not_applicable = _not_applicable(evidence)
    from_log.versions = {"vllm": version} if version else {}
    heard["log"] = from_log
    _complete_counts(heard, evidence, traits)
    return heard, silent


def served_version(text: str) -> str | None:
    try:
        return Version(json.loads(text)["version"]).public
    except (ValueError, LookupError, TypeError):
        return None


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


def _complete_counts(heard: dict[str, Testimony], evidence: Evidence, traits: Traits) -> None:
    """Add the counts that follow from what the witnesses said."""
    shared: dict[str, float] = {}
    for testimony in reversed(heard.values()):
        shared |= testimony.shared
    blocks = shared.get("kv_cache_blocks")
    metrics = heard.get("metrics")
    if metrics is None or blocks is None:
        return
    block_size = metrics.settings.get("block_size")
    is_v0 = "kv_cache_tokens" not in shared and "kv_cache_blocks" in heard["log"].shared
    if is_v0 and isinstance(block_size, int):
        metrics.shared["kv_cache_tokens"] = blocks * block_size

    readings = evidence.load.readings if evidence.load else ()
    usage = max((reading.kv_usage or 0 for _, reading in readings), default=0)
    if usage:  # a request always holds a block, so 0 means that every reading missed the load
        usable = blocks - 1 if traits.usage_leaves_out_null_block else blocks
        metrics.used_blocks, metrics.peak_kv_usage = round(usage * usable), usage
