"""Reads the HTTP pages of a running vLLM server: `/metrics`, `/version` and `/v1/models`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from profiler.architecture.model import Architecture, Attention
from profiler.core.build import whole_version
from profiler.core.errors import InputError
from profiler.core.evidence import LoadReading
from profiler.core.readings import Deployment, Engines, Readings, valid_settings
from profiler.core.value_types import read_version
from profiler.engines.base import CommandLine
from profiler.engines.base.reading import Pages, StatusPages, prometheus_samples
from profiler.engines.vllm.command_line import bearing_on_memory, parse_serve_line

METRICS_FILE = "metrics.txt"
VERSION_FILE = "version.json"
_MODELS_FILE = "models.json"

_SETTING_LABELS = {
    "gpu_memory_utilization": "gpu_memory_utilization",
    "kv_cache_dtype": "cache_dtype",
    "kv_cache_memory_bytes": "kv_cache_memory_bytes",
    "num_gpu_blocks_override": "num_gpu_blocks_override",
    "enable_prefix_caching": "enable_prefix_caching",
}
_ONLY_ON_THE_COMMAND_LINE = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "tensor_parallel_size",
    "dtype",
    "cudagraph_mode",
)

_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_RUNNING = ("vllm:num_requests_running",)
_COUNTS = {
    "running": _RUNNING,
    "waiting": ("vllm:num_requests_waiting",),
    "preemptions": ("vllm:num_preemptions_total",),
    "prefix_queries": ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
    "prefix_hits": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
    "finished": ("vllm:request_prompt_tokens_count",),
    "prompt_tokens": ("vllm:request_prompt_tokens_sum",),
    "output_tokens": ("vllm:request_generation_tokens_sum",),
}
"""Some releases serve a count under both its new and its old name."""
_CACHE_CONFIG = ("vllm:cache_config_info",)
_LARGEST_COUNT = 2**50
_FIGURE_LABELS = {
    "kv_cache_blocks": "num_gpu_blocks",
    "kv_cache_tokens": "kv_cache_size_tokens",
    "max_concurrency": "kv_cache_max_concurrency",
}


def _recognises(pages: Pages) -> bool:
    has_metrics = "\nvllm:" in f"\n{pages.get(METRICS_FILE, '')}"
    return has_metrics or _base_model(pages).get("owned_by") == "vllm"


def _deployment(pages: Pages, command: Sequence[str]) -> Deployment:
    """`command` is the server's command line, where it runs on this machine."""
    card, line, shown = _base_model(pages), _serve_line(command), _settings(pages)
    version = pages.get(VERSION_FILE, "")
    names = (
        card.get("root"),
        line and line.model,
        card.get("id"),
        _labels(pages).get("model_name"),
    )
    return Deployment(
        engine="vllm",
        version=served_version(version),
        model=next((name for name in names if name and isinstance(name, str)), None),
        backend=next((kind for kind in ("cpu", "rocm") if f"+{kind}" in version), None),
        settings=valid_settings(line.settings) if line else _layout(pages),
        extra_args=bearing_on_memory(line.extra_args) if line else (),
        assumed=()
        if line
        else tuple(
            name
            for name in ("max_model_len", "gpu_memory_utilization", *_ONLY_ON_THE_COMMAND_LINE)
            if name not in shown
        ),
        has_started=True,
    )


def _layout(pages: Pages) -> dict[str, int]:
    with suppress(ValueError):
        if (count := _count_engines(pages.get(METRICS_FILE, ""))) > 1:
            return {"data_parallel_size": count}
    return {}


def _readings(pages: Pages, model: Architecture | None) -> Readings:
    page = pages.get(METRICS_FILE, "")
    try:
        readings = read_cache_config(page)
    except ValueError:
        readings = Readings(
            warnings=[
                "The server's metrics do not describe its KV cache, as with --disable-log-stats. "
                "`kvscope import` reads the capacity from its log."
            ]
        )
    readings.settings |= _settings(pages)
    if version := served_version(pages.get(VERSION_FILE, "")):
        readings.versions["vllm"] = version
    if readings.engines and readings.engines.blocks:
        readings.shared["kv_cache_blocks"] = readings.engines.blocks / readings.engines.count
    if readings.engines and readings.shared:
        readings.warnings.append(
            f"/metrics does not give the pools of the {readings.engines.count} data-parallel "
            "engines apart, so they are taken to be equal. `kvscope import` reads each from "
            "the log."
        )
    if "kv_cache_blocks" in readings.shared and "kv_cache_tokens" not in readings.shared:
        _add_tokens(readings, model, "mamba_page_size_padded" in _labels(pages))
    return readings


def _add_tokens(readings: Readings, model: Architecture | None, has_state_layers: bool) -> None:
    """Before 0.24 the page counts only blocks, of which a hybrid needs several for one token."""
    size, length = readings.settings.get("block_size"), readings.settings.get("max_model_len")
    if has_state_layers or (model and not _is_uniform(model)) or not isinstance(size, int):
        why = "this release serves only a block count, which does not tell this model's tokens"
        readings.not_applicable |= dict.fromkeys(("kv_cache_tokens", "max_concurrency"), why)
        return
    readings.shared["kv_cache_tokens"] = tokens = readings.shared["kv_cache_blocks"] * size
    if isinstance(length, int) and length > 0:
        readings.shared["max_concurrency"] = tokens / length
    if model is None:
        readings.warnings.append(
            "The token count is blocks × block size, which is too high for a hybrid model. "
            "Give --model to have that checked."
        )


def _is_uniform(model: Architecture) -> bool:
    """With latent attention, the engine may use larger blocks than the page says."""
    mixers = [layer.mixer for layer in model.distinct_layers if layer.mixer]
    spans = {(each.window, each.chunk) if isinstance(each, Attention) else None for each in mixers}
    return len(spans) == 1 and None not in spans


def _labels(pages: Pages) -> dict[str, str]:
    with suppress(ValueError):
        return read_labels(pages.get(METRICS_FILE, ""))
    return {}


def _settings(pages: Pages) -> dict[str, Any]:
    labels = _labels(pages)
    stated: dict[str, Any] = {name: labels.get(key) for name, key in _SETTING_LABELS.items()}
    return valid_settings(stated | {"max_model_len": _base_model(pages).get("max_model_len")})


def _base_model(pages: Pages) -> dict[str, Any]:
    """Return the first entry of `/v1/models`. LoRA adapters come after it."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(pages[_MODELS_FILE])["data"][0])
    return {}


def _serve_line(command: Sequence[str]) -> CommandLine | None:
    is_vllm = any(word.startswith("vllm.entrypoints.") for word in command) or (
        "serve" in command and command[command.index("serve") - 1].endswith("vllm")
    )
    with suppress(InputError):
        return parse_serve_line(command) if is_vllm else None
    return None


def read_load(page: str) -> LoadReading:
    """Raises ValueError for a page that is not in Prometheus' format."""
    values: dict[str, list[float]] = {}
    by_engine: dict[int, float] = {}
    for sample in prometheus_samples(page, sum(_COUNTS.values(), _USAGE)):
        values.setdefault(sample.name, []).append(sample.value)
        engine = sample.labels.get("engine", "")
        if sample.name in _USAGE and engine.isdecimal() and 0 <= sample.value <= 1:
            by_engine[int(engine)] = sample.value
    usage = [share for name in _USAGE for share in values.get(name, ()) if 0 <= share <= 1]
    counts = {
        field: next((round(sum(values[name])) for name in names if name in values), None)
        for field, names in _COUNTS.items()
    }
    each = tuple(share for _, share in sorted(by_engine.items())) if len(by_engine) > 1 else ()
    return LoadReading(kv_usage=max(usage, default=None), engine_kv_usage=each, **counts)


def read_cache_config(page: str) -> Readings:
    """Raises ValueError if the page does not describe the cache.

    With several engines the blocks are their sum. The tokens are those of whichever was first up.
    """
    sample = next(prometheus_samples(page, _CACHE_CONFIG), None)
    if sample is None:
        raise ValueError(f"the page has no {_CACHE_CONFIG[0]}")
    labels = _stated(sample.labels)
    counts = {name: float(labels[key]) for name, key in _FIGURE_LABELS.items() if key in labels}
    counts = {name: count for name, count in counts.items() if 0 < count < _LARGEST_COUNT}
    engines = None
    if (count := _count_engines(page)) > 1:
        engines = Engines(count, blocks=round(counts.pop("kv_cache_blocks", 0)) or None)
    return Readings(
        shared=counts,
        engines=engines,
        settings={"block_size": int(labels["block_size"])} if "block_size" in labels else {},
    )


def read_labels(page: str) -> dict[str, str]:
    """Return the labels that give the cache's settings and the model's name."""
    samples = prometheus_samples(page, _CACHE_CONFIG + _RUNNING)
    return {name: text for sample in samples for name, text in _stated(sample.labels).items()}


def _count_engines(page: str) -> int:
    samples = prometheus_samples(page, _USAGE + _CACHE_CONFIG)
    return len({each.labels["engine"] for each in samples if each.labels.get("engine")})


def _stated(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in labels.items() if text != "None"}


def served_version(text: str) -> str | None:
    try:
        return whole_version(read_version(json.loads(text)["version"]))
    except (ValueError, LookupError, TypeError):
        return None


STATUS_PAGES = StatusPages(
    paths={METRICS_FILE: "/metrics", VERSION_FILE: "/version", _MODELS_FILE: "/v1/models"},
    recognises=_recognises,
    deployment=_deployment,
    readings=_readings,
    api_key_variable="VLLM_API_KEY",
)
