"""Why a start failed, and the changes that would fix it."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from profiler.core.figures import UNLESS_UNSET, Phase
from profiler.core.value_types import Data


class FailureCause(StrEnum):
    """A cause that the outcome alone does not tell."""

    HOST_MEMORY = "host_memory"
    """An allocation in the host's memory failed, or Ray or the kernel killed a process for it."""
    PROCESS_KILLED = "process_killed"
    """A process of the engine got SIGKILL, most often because the host's memory ran out."""
    COMPILER_KILLED = "compiler_killed"
    """A compiler that the engine ran was killed, as happens when the host's memory runs out."""
    DRAFTER = "drafter"
    """GPU memory ran out in the drafter's code, or as its weights were loading."""
    MEDIA_ENCODER = "media_encoder"
    """GPU memory ran out in the encoder of images, video or audio."""
    MEMORY_FREED_DURING_PROFILING = "memory_freed_during_profiling"
    """Another process freed GPU memory while the engine was measuring its own."""


HOST_CAUSES = (FailureCause.HOST_MEMORY, FailureCause.COMPILER_KILLED)


class FailureDetails(Data):
    """What the engine's error message states. A number that it does not state is None."""

    cause: FailureCause | None = None
    stage_is_unknown: Annotated[bool | None, UNLESS_UNSET] = None
    """GPU memory ran out, and nothing shows when. Every `oom_` outcome names a stage, so the
    outcome is then `error`."""
    allocation_bytes: int | None = None
    """The size of the allocation that failed."""
    device_total_bytes: int | None = None
    device_free_bytes: int | None = None
    startup_free_bytes: int | None = None
    """What was free on the device before the weights were loaded, from any line of the log."""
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
    """The whole change. None removes a setting. It is empty where no value can be given."""
    env: dict[str, str] = Field(default_factory=dict, exclude_if=lambda env: not env)
    """The environment variables that are part of the change."""
    checked_by: Literal["model", "figures"] | None = None
    """Checked by the memory model or by the engine's own figures. None if it is unchecked."""
    capacity_tokens: Annotated[int | None, UNLESS_UNSET] = None
    """For a server that runs: the KV tokens that it would have, on all replicas."""
    replicas: Annotated[int | None, UNLESS_UNSET] = None


class Bottleneck(StrEnum):
    KV_CACHE = "kv_cache"
    BATCH_LIMIT = "batch_limit"
    OVERSIZED = "oversized"
    """The pool is far larger than the traffic needs."""
    NONE = "none"


class Diagnosis(Data):
    stage: Phase | None = None
    """The phase in which the start failed."""
    summary: str
    shortfall_bytes: int | None = None
    """The memory missing on one device. After a failed allocation, it is a lower bound."""
    remedies: tuple[Remedy, ...] = ()
    """Alternatives, the best first."""
    bottleneck: Bottleneck | None = None
    """What limits a server under its traffic. None if there was none, or too little to tell."""
    needed_tokens: Annotated[int | None, UNLESS_UNSET] = None
    """The KV tokens that the traffic needs at its peak."""

    @property
    def is_limited(self) -> bool:
        return self.bottleneck in (Bottleneck.KV_CACHE, Bottleneck.BATCH_LIMIT)
