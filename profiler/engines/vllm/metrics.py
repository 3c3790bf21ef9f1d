"""Reads vLLM's Prometheus page."""

from contextlib import suppress

from prometheus_client.samples import Sample

from profiler.core.evidence import LoadReading, Testimony
from profiler.engines.prometheus import samples_in

_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_RUNNING = ("vllm:num_requests_running",)
_PREEMPTIONS = ("vllm:num_preemptions_total",)
_CACHE_CONFIG = ("vllm:cache_config_info",)
_LARGEST_COUNT = 2**50
_FIGURE_LABELS = {
    "kv_cache_blocks": "num_gpu_blocks",
    "kv_cache_tokens": "kv_cache_size_tokens",
    "max_concurrency": "kv_cache_max_concurrency",
}


def read_load(page: str) -> LoadReading:
    """Raises ValueError for a page that is not in Prometheus' format."""
    samples = list(samples_in(page, _USAGE + _RUNNING + _PREEMPTIONS))
    usage, running, preemptions = (
        [sample.value for sample in samples if sample.name in names]
        for names in (_USAGE, _RUNNING, _PREEMPTIONS)
    )
    return LoadReading(
        kv_usage=max((share for share in usage if 0 <= share <= 1), default=None),
        running=round(sum(running)) if running else None,
        preemptions=round(sum(preemptions)) if preemptions else None,
    )


def read_cache_config(page: str) -> Testimony:
    """Raises ValueError if the page does not describe the cache."""
    sample = next(samples_in(page, _CACHE_CONFIG), None)
    if sample is None:
        raise ValueError(f"the page has no {_CACHE_CONFIG[0]}")
    labels = _stated(sample)
    counts = {name: float(labels[key]) for name, key in _FIGURE_LABELS.items() if key in labels}
    return Testimony(
        shared={name: count for name, count in counts.items() if 0 < count < _LARGEST_COUNT},
        settings={"block_size": int(labels["block_size"])} if "block_size" in labels else {},
    )


def read_labels(page: str) -> dict[str, str]:
    """The cache's settings and the model's name."""
    samples = samples_in(page, _CACHE_CONFIG + _RUNNING)
    return {name: text for sample in samples for name, text in _stated(sample).items()}


def count_engines(page: str) -> int:
    with suppress(ValueError):
        return len({each.labels.get("engine") for each in samples_in(page, _USAGE)})
    return 0


def _stated(sample: Sample) -> dict[str, str]:
    return {name: text for name, text in sample.labels.items() if text != "None"}
