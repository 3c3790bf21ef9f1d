"""Why a start failed, and the changes that would fix it."""

from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from profiler.core.figures import Phase
from profiler.core.value_types import Data


class FailureCause(StrEnum):
    """A cause that the outcome alone does not tell."""

    HOST_MEMORY = "host_memory"
    """An allocation in the host's memory failed."""
    MEMORY_FREED_DURING_PROFILING = "memory_freed_during_profiling"
    """Another process freed GPU memory while the engine was measuring its own."""


class FailureDetails(Data):
    """What the engine's error message states. A number that it does not state is None."""

    cause: FailureCause | None = None
    allocation_bytes: int | None = None
    """The size of the allocation that failed."""
    device_total_bytes: int | None = None
    device_free_bytes: int | None = None
    process_bytes: int | None = None
    """What the engine's own process held on the device."""
    budget_bytes: int | None = None
    """What `gpu_memory_utilization` asked for."""
    kv_needed_bytes: int | None = None
    """What one request of `max_model_len` tokens needs."""
    kv_available_bytes: int | None = None
    """Negative where the budget did not cover the weights and the activation."""
    longest_request_tokens: int | None = None
    """The longest request that the KV cache would hold."""
    model_limit_tokens: int | None = None
    """The longest context that the model's config allows."""
    state_blocks: int | None = None
    """How many Mamba states the cache holds."""
    attention_heads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    tensor_parallel_size: int | None = None
    gpu_memory_utilization: float | None = None


class Remedy(Data):
    text: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The changes, where they can be put as settings."""
    checked_by: Literal["model", "figures"] | None = None
    """Checked by the memory model or by the engine's own figures. None if it is unchecked."""


class Diagnosis(Data):
    stage: Phase | None = None
    """The phase in which the start failed."""
    summary: str
    shortfall_bytes: int | None = None
    """The memory missing on one device. After a failed allocation, it is a lower bound."""
    remedies: tuple[Remedy, ...] = ()
    """Alternatives, the least drastic first."""
