"""Reads TGI's `/info`."""

import json

from profiler.core.evidence import Testimony
from profiler.engines.tgi.launch_traits import release_behind

_SETTINGS = {"max_total_tokens": "max_model_len", "max_batch_size": "max_num_seqs"}
_LIMIT_WITHOUT_POOL = 16_000
"""The least that TGI lets a batch hold when it could not size a pool for the model."""


def read_info(text: str, expected_version: str | None = None) -> Testimony:
    """Only TGI 2.2 and older give the pool's size here. Raises ValueError for any other page."""
    info = json.loads(text)
    if not isinstance(info, dict) or not isinstance(info.get("max_total_tokens"), int):
        raise ValueError("it has no max_total_tokens")
    counts = {name: value for name, value in info.items() if isinstance(value, int) and value > 0}
    said = Testimony(
        settings={name: counts[key] for key, name in _SETTINGS.items() if key in counts}
    )
    if isinstance(dtype := info.get("model_dtype"), str):
        said.settings["dtype"] = dtype.removeprefix("torch.")
    if version := release_behind(str(info.get("version")), expected_version):
        said.versions["tgi"] = version
    tokens, context = counts.get("max_batch_total_tokens"), counts.get("max_total_tokens")
    if tokens and context and tokens != max(_LIMIT_WITHOUT_POOL, context):
        said.shared = {"kv_cache_tokens": tokens, "max_concurrency": tokens / context}
    return said
