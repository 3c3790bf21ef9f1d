"""Reads the HTTP pages of a running TGI server: `/info` and `/metrics`."""

import json
from collections.abc import Sequence

from profiler.architecture.model import Architecture
from profiler.core.evidence import LoadReading
from profiler.core.readings import Deployment, Readings
from profiler.engines.base.reading import Pages, StatusPages, prometheus_samples
from profiler.engines.tgi.releases import release_behind

INFO_FILE = "info.json"

_SHAPING_SETTINGS = (
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "quantization",
)

_SETTINGS = {"max_total_tokens": "max_model_len", "max_batch_size": "max_num_seqs"}
_LIMIT_WITHOUT_POOL = 16_000
"""The least that TGI lets a batch hold when it could not size a pool for the model."""

_GAUGES = {"running": "tgi_batch_current_size", "waiting": "tgi_queue_size"}


def _recognises(pages: Pages) -> bool:
    try:
        read_info(pages.get(INFO_FILE, ""))
    except (ValueError, RecursionError):
        return False
    return True


def _deployment(pages: Pages, command: Sequence[str]) -> Deployment:
    model = json.loads(pages[INFO_FILE]).get("model_id")
    return Deployment(
        engine="tgi",
        version=read_info(pages[INFO_FILE]).versions.get("tgi"),
        model=model if model and isinstance(model, str) else None,
        assumed=_SHAPING_SETTINGS,
        has_started=True,
    )


def _readings(pages: Pages, model: Architecture | None) -> Readings:
    readings = read_info(pages[INFO_FILE])
    readings.not_applicable["kv_cache_used_peak_bytes"] = "TGI has no gauge of KV use"
    if not readings.shared:
        readings.warnings.append(
            "This TGI does not serve its KV pool's size. `kvscope import` reads it from the log."
        )
    return readings


def read_info(text: str, expected_version: str | None = None) -> Readings:
    """Only TGI 2.2 and older give the pool's size here. Raises ValueError for any other page."""
    info = json.loads(text)
    if not isinstance(info, dict) or not isinstance(info.get("max_total_tokens"), int):
        raise ValueError("it has no max_total_tokens")
    counts = {name: value for name, value in info.items() if isinstance(value, int) and value > 0}
    readings = Readings(
        settings={name: counts[key] for key, name in _SETTINGS.items() if key in counts}
    )
    if isinstance(dtype := info.get("model_dtype"), str):
        readings.settings["dtype"] = dtype.removeprefix("torch.")
    if version := release_behind(str(info.get("version")), expected_version):
        readings.versions["tgi"] = version
    tokens, context = counts.get("max_batch_total_tokens"), counts.get("max_total_tokens")
    if tokens and context and tokens != max(_LIMIT_WITHOUT_POOL, context):
        readings.shared = {"kv_cache_tokens": tokens, "max_concurrency": tokens / context}
    return readings


def read_load(page: str) -> LoadReading:
    """The gauges appear with the first request. Raises ValueError if one is malformed."""
    values = {each.name: each.value for each in prometheus_samples(page, tuple(_GAUGES.values()))}
    return LoadReading(
        **{field: round(values[name]) for field, name in _GAUGES.items() if name in values}
    )


STATUS_PAGES = StatusPages(
    paths={INFO_FILE: "/info"},
    recognises=_recognises,
    deployment=_deployment,
    readings=_readings,
)
