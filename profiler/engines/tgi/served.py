"""What a running TGI tells anyone who asks."""

import json
from collections.abc import Mapping, Sequence

from profiler.architecture.model import Architecture
from profiler.core.account import Account
from profiler.core.evidence import Testimony
from profiler.engines.tgi import metrics
from profiler.engines.tgi.info import read_info
from profiler.engines.tgi.witnesses import INFO_FILE

NAME = "tgi"
PAGES = {INFO_FILE: "/info"}
read_load = metrics.read_load

_SHAPING_SETTINGS = (
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "quantization",
)


def recognises(pages: Mapping[str, str]) -> bool:
    try:
        read_info(pages.get(INFO_FILE, ""))
    except (ValueError, RecursionError):
        return False
    return True


def account(pages: Mapping[str, str], command: Sequence[str]) -> Account:
    model = json.loads(pages[INFO_FILE]).get("model_id")
    return Account(
        engine=NAME,
        version=read_info(pages[INFO_FILE]).versions.get(NAME),
        model=model if model and isinstance(model, str) else None,
        unshown=_SHAPING_SETTINGS,
        has_started=True,
    )


def testimony(pages: Mapping[str, str], model: Architecture | None) -> Testimony:
    said = read_info(pages[INFO_FILE])
    said.not_applicable["kv_cache_used_peak_bytes"] = "TGI has no gauge of KV use"
    if not said.shared:
        said.warnings.append(
            "This TGI does not serve its KV pool's size. `kvscope import` reads it from the log."
        )
    return said
