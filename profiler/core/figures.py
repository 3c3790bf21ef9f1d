"""The memory figures and outcomes that observations and predictions have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field

UNLESS_UNSET = Field(exclude_if=lambda value: value in (None, ()))
"""For a field that was added to the items of a list, so that a stored list is written as it was."""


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
    """Bytes on one device, and the counts of its engine's pool. None is unknown, never zero."""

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
    drafter_weights_bytes: Annotated[int | None, UNLESS_UNSET] = None
    """Like the two below, it is a part of another figure: see `PART_OF`."""
    lora_bytes: Annotated[int | None, UNLESS_UNSET] = None
    drafter_kv_cache_bytes: Annotated[int | None, UNLESS_UNSET] = None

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

    def less_its_parts(self, name: str) -> int | None:
        """Return a size without the drafter's and LoRA's parts of it, where those are known."""
        whole: int | None = getattr(self, name)
        parts: list[int] = [getattr(self, part) or 0 for part in PART_OF if PART_OF[part] == name]
        return None if whole is None else whole - sum(parts)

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
    "drafter_weights_bytes": "drafter weights",
    "lora_bytes": "LoRA buffers",
    "drafter_kv_cache_bytes": "drafter KV",
    "limit": "limit",
}
"""What a report calls each figure."""
RESIDENT = ("weights_bytes", "non_torch_bytes", "cuda_graph_bytes", "kv_cache_bytes")
"""What stays on a device. The activation is headroom, which need not be in use at any moment."""
PART_OF = {
    "drafter_weights_bytes": "weights_bytes",
    "lora_bytes": "weights_bytes",
    "drafter_kv_cache_bytes": "kv_cache_bytes",
}
"""The figures that another one includes, so that they are never added to it."""


@dataclass(frozen=True, kw_only=True)
class RankFigures(Figures):
    rank: int
    parameter_bytes: int | None = None
    """The part of the weights that is parameters; the rest is buffers such as the RoPE cache."""
    kv_block_bytes: int | None = None
    context_bytes: int | None = None
    """In use on the device before the engine began to count: the CUDA context and NCCL's set-up."""
    torch_cache_bytes: Annotated[int | None, UNLESS_UNSET] = None
    """What torch held free for reuse in the idle server, outside the pools of CUDA graphs."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The KV pool of a data-parallel engine, or of a whole server. Bytes are on all its devices."""

    kv_cache_bytes: int | None = None
    kv_cache_blocks: int | None = None
    kv_cache_tokens: int | None = None
    max_concurrency: float | None = None
    kv_cache_used_peak_bytes: int | None = None
    peak_kv_usage: float | None = None
    """From 0 to 1."""


POOL_COUNTS = ("kv_cache_blocks", "kv_cache_tokens", "max_concurrency")
