"""The memory figures and outcomes that observations and predictions have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self


class Outcome(StrEnum):
    OK = "ok"
    KV_CACHE_TOO_SMALL = "kv_cache_too_small"
    NO_MEMORY_FOR_CACHE = "no_memory_for_cache"
    INSUFFICIENT_FREE_MEMORY = "insufficient_free_memory"
    OOM_LOAD = "oom_load"
    OOM_PROFILE = "oom_profile"
    OOM_GRAPH_CAPTURE = "oom_graph_capture"
    OOM_WARMUP = "oom_warmup"
    OOM_SERVING = "oom_serving"
    INVALID_SETTINGS = "invalid_settings"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    INCOMPLETE = "incomplete"
    ERROR = "error"

    @property
    def is_result(self) -> bool:
        """Whether it says something about the settings, so that trying again adds nothing."""
        return self not in (Outcome.TIMEOUT, Outcome.SKIPPED, Outcome.INCOMPLETE, Outcome.ERROR)


class Phase(StrEnum):
    STARTUP = "startup"
    LOAD = "load"
    PROFILE = "profile"
    KV_ALLOCATION = "kv_allocation"
    GRAPH_CAPTURE = "graph_capture"
    WARMUP = "warmup"
    IDLE = "idle"
    WORKLOAD = "workload"
    SHUTDOWN = "shutdown"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Bytes on one device. None is unknown, never zero."""

    weights_bytes: int | None = None
    activation_bytes: int | None = None
    non_torch_bytes: int | None = None
    cuda_graph_bytes: int | None = None
    cuda_graph_estimate_bytes: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_blocks: int | None = None
    kv_cache_tokens: int | None = None
    max_concurrency: float | None = None
    kv_cache_used_peak_bytes: int | None = None
    device_peak_bytes: int | None = None
    budget_bytes: int | None = None
    kv_bytes_per_token: int | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Take this class's own figures from `values`, with every count as an integer."""
        own = cls.__dataclass_fields__
        figures: dict[str, Any] = {
            name: value if name == "max_concurrency" else round(value)
            for name, value in values.items()
            if name in own and value is not None
        }
        return cls(**figures)

    def known(self) -> dict[str, int | float]:
        return {name: value for name, value in vars(self).items() if value is not None}


FIGURE_NAMES = tuple(each.name for each in fields(Figures))

LABELS = {
    "weights_bytes": "weights",
    "activation_bytes": "activation",
    "non_torch_bytes": "non-torch",
    "cuda_graph_bytes": "graphs",
    "cuda_graph_estimate_bytes": "graph estimate",
    "kv_cache_bytes": "KV pool",
    "kv_cache_blocks": "KV blocks",
    "kv_cache_tokens": "KV tokens",
    "max_concurrency": "concurrency",
    "kv_cache_used_peak_bytes": "KV used",
    "device_peak_bytes": "peak",
    "budget_bytes": "budget",
    "kv_bytes_per_token": "KV per token",
    "limit": "limit",
}
"""What a report calls each figure."""
RESIDENT = ("weights_bytes", "non_torch_bytes", "cuda_graph_bytes", "kv_cache_bytes")
"""What stays on a device. The activation is headroom, which need not be in use at any moment."""


@dataclass(frozen=True, kw_only=True)
class RankFigures(Figures):
    rank: int
    parameter_bytes: int | None = None
    """The part of the weights that is parameters; the rest is buffers such as the RoPE cache."""
    kv_block_bytes: int | None = None
    context_bytes: int | None = None
    """In use on the device before the engine began to count: the CUDA context and NCCL's set-up."""
