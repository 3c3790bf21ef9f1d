"""What differs between vLLM releases, as read from their source.

The differences in loading a model's weights have their own table, in `weights/rules.py`.
"""

from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple, TypeVar

from packaging.version import Version

OLDEST_RELEASE = "0.6.0"
NEWEST_RELEASE = "0.35.0"
CPU_RELEASES = ("0.34.0", "0.35.0")
"""Those whose source the patches in `install/cpu_source.py` are known to fit."""
SIMULATED_RELEASES = ("0.19", "0.34", "0.35")
"""Those on which the patches in `simulation/child` have been checked."""

_Row = TypeVar("_Row", bound=NamedTuple)
GraphModeOptions = tuple[tuple[str, dict[str, Any] | None], ...]


class BudgetRule(StrEnum):
    """What is taken from the budget to leave the KV pool."""

    V0_DEVICE = "v0_device"
    """The fall in free memory, with all that torch has cached."""
    V0 = "v0"
    """Weights, torch's peak and the growth of other memory."""
    DEVICE = "device"
    """Torch's peak and everything else on the device, the CUDA context included."""
    SNAPSHOT = "snapshot"
    """Weights, torch's peak and the growth of other memory since a snapshot."""
    CONSUMED = "consumed"
    """The fall in free memory since the snapshot, and the part of torch's peak that is freed."""


class Traits(NamedTuple):
    """The defaults describe the oldest release; `_CHANGES` leads from there."""

    # Installing
    newest_python: tuple[int, int] = (3, 12)
    """The newest that the release and its dependencies have wheels for."""
    needs_cuda_13: bool = False
    oldest_glibc: str = "2.17"
    """Of the wheel for x86-64."""
    always_runs_triton: bool = False
    """Even in eager mode, so no start works without a C compiler."""
    takes_gpu_uuids: bool = False
    """In CUDA_VISIBLE_DEVICES, whose entries it otherwise reads as integers."""

    # Flags
    graph_mode_options: GraphModeOptions = (("NONE", None), ("FULL_DECODE_ONLY", {}))
    """The compilation config that selects each mode; None for `--enforce-eager`."""
    has_graph_mode_key: bool = False
    has_capture_sizes_key: bool = False
    has_max_capture_size_key: bool = False
    has_fixed_kv_size: bool = False
    has_extensible_kv_cache: bool = False
    has_auto_fit: bool = False
    forces_chunked_prefill: bool = False
    negates_chunked_prefill: bool = False
    """Takes `--no-enable-chunked-prefill` and not `--enable-chunked-prefill=False`."""

    # What it reports
    has_probe_route: bool = False
    breakdown_log_level: str = "INFO"
    """DEBUG only where nothing else gives the breakdown, since it slows every graph's replay."""
    usage_leaves_out_null_block: bool = False
    activation_includes_graph_estimate: bool = False
    logs_tokens_from_concurrency: bool = False

    # Defaults
    utilization: float = 0.9
    block_size: int = 16
    latent_block_size: int | None = 64
    """Of the MLA kernels from Hopper on; None where they take the usual size."""
    small_gpu_batch: tuple[int, int] = (2048, 256)
    """max_num_batched_tokens and max_num_seqs."""
    large_gpu_batch: tuple[int, int] = (2048, 256)
    largest_gpu_batch: tuple[int, int] | None = None
    counted_as_small: tuple[str, ...] = ()
    caps_batched_tokens: bool = False
    graph_mode: str = "FULL_DECODE_ONLY"
    caps_capture_at_twice_the_batch: bool = False
    has_coarse_capture_grid: bool = False
    captures_token_limit: bool = False
    captures_request_limit: bool = False
    """Whether max_num_batched_tokens and max_num_seqs are captured even if off the grid."""
    blackwell_capture_cap: int = 512
    captures_long_prefills: bool = False
    """On a B200 or B300, with a separate list of sizes for decoding."""
    caches_state_prefixes: bool = False
    caches_every_mamba_state: bool = False
    """Whether prefix caching defaults to the mode `all` in the models that support it."""
    takes_mamba_cache_mode: bool = True
    fits_video_in_batch: bool = False
    uncompiled: frozenset[str] = frozenset()
    """Prefixes of the architectures that run with breakable graphs and no torch.compile."""

    # LoRA
    adapts_embeddings: bool = True
    adapts_experts: bool = False

    # The budget
    budget_rule: BudgetRule = BudgetRule.V0_DEVICE
    can_fall_back_to_v0: bool = True
    v1_runs_float32: bool = False
    v1_fp8_cache_generations: tuple[int, ...] = ()
    sets_up_nccl_before_counting: bool = False
    estimates_graphs: bool = False
    subtracts_graph_estimate: bool = False
    runner_v2_estimates_graphs: bool = False
    runner_v2_models: str = "none"
    """`none`, `qwen3`, `llama`, `dense` or `all`: each takes in those before it."""
    can_choose_runner: bool = True

    # The profile run
    sampler: str = "sort"
    takes_flashinfer_if_installed: bool = False
    runner_v2_samples_in_full: bool = False
    latent_context_tokens: int = 0
    """The most cached tokens that MLA expands at once; 0 where the profile run leaves that out."""
    compile_copies_embedding: bool = False
    keeps_expert_workspace: bool = False

    # The KV layout
    has_latent_cache: bool = False
    groups_layers: bool = False
    groups_chunked_layers: bool = False
    largest_group_ratio: float = 0
    """A group is as large as the largest bucket while that is under this times the smallest."""
    window_block_size: int | None = None
    """Of sliding-window layers, where they do not follow `block_size`."""
    counts_batches_in_flight: bool = False
    fit_leaves_out_null_block: bool = False
    needs_a_state_block_per_request: bool = False
    batch_must_hold_a_state_block: bool = False
    checkpointed_states: frozenset[str] = frozenset()
    """The kinds of state layer that hold a further block for prefix caching during prefill."""


_PIECEWISE_ONLY: GraphModeOptions = (("PIECEWISE", {}),)
_BY_SWITCHES: GraphModeOptions = (
    ("NONE", {"use_cudagraph": False}),
    ("PIECEWISE", {}),
    ("FULL", {"full_cuda_graph": True}),
)

_CHANGES: dict[str, dict[str, Any]] = {
    "0.6.4": {"budget_rule": BudgetRule.V0},
    "0.6.6": {"has_capture_sizes_key": True},
    "0.7.1": {"has_latent_cache": True},
    "0.8.0": {
        "forces_chunked_prefill": True,
        "takes_flashinfer_if_installed": True,
        "budget_rule": BudgetRule.DEVICE,
        "graph_mode_options": _PIECEWISE_ONLY,
        "graph_mode": "PIECEWISE",
        "small_gpu_batch": (2048, 1024),
        "large_gpu_batch": (8192, 1024),
        "counted_as_small": ("a100",),
    },
    "0.8.5": {
        "v1_fp8_cache_generations": (9,),
        "negates_chunked_prefill": True,
        "small_gpu_batch": (2048, 256),
        "counted_as_small": (),
    },
    "0.9.0": {"counted_as_small": ("a100",)},
    "0.9.1": {
        "budget_rule": BudgetRule.SNAPSHOT,
        "breakdown_log_level": "DEBUG",
        "groups_layers": True,
    },
    "0.9.2": {"v1_runs_float32": True, "graph_mode_options": _BY_SWITCHES},
    "0.10.0": {"caps_capture_at_twice_the_batch": True},
    "0.10.1": {"v1_fp8_cache_generations": (9, 10), "has_graph_mode_key": True},
    "0.10.2": {
        "newest_python": (3, 13),
        "has_fixed_kv_size": True,
        "has_probe_route": True,
        "breakdown_log_level": "INFO",
        "usage_leaves_out_null_block": True,
    },
    "0.11.0": {
        "graph_mode": "FULL_AND_PIECEWISE",
        "can_fall_back_to_v0": False,
        "sets_up_nccl_before_counting": True,
        "latent_context_tokens": 2**16,
    },
    "0.11.1": {
        "forces_chunked_prefill": False,
        "takes_flashinfer_if_installed": False,
        "has_max_capture_size_key": True,
        "has_coarse_capture_grid": True,
        "caps_batched_tokens": True,
        "latent_block_size": None,
        "caches_every_mamba_state": True,
        "adapts_experts": True,
    },
    "0.12.0": {"oldest_glibc": "2.31", "largest_group_ratio": 1.25},
    "0.13.0": {"compile_copies_embedding": True, "keeps_expert_workspace": True},
    "0.14.0": {"has_auto_fit": True},
    "0.17.0": {
        "sampler": "triton",
        "groups_chunked_layers": True,
        "batch_must_hold_a_state_block": True,
    },
    "0.18.0": {
        "estimates_graphs": True,
        "activation_includes_graph_estimate": True,
        "largest_group_ratio": 1.5,
    },
    "0.19.0": {"always_runs_triton": True, "activation_includes_graph_estimate": False},
    "0.20.0": {
        "newest_python": (3, 14),
        "needs_cuda_13": True,
        "oldest_glibc": "2.35",
        "utilization": 0.92,
        "subtracts_graph_estimate": True,
        "needs_a_state_block_per_request": True,
    },
    "0.21.0": {
        "oldest_glibc": "2.24",
        "logs_tokens_from_concurrency": True,
        "sampler": "flashinfer",
        "captures_token_limit": True,
    },
    "0.22.0": {"oldest_glibc": "2.28", "runner_v2_models": "qwen3", "fits_video_in_batch": True},
    "0.23.0": {"runner_v2_models": "llama"},
    "0.24.0": {"takes_gpu_uuids": True},
    "0.25.0": {
        "window_block_size": 16,
        "runner_v2_models": "dense",
        "uncompiled": {"DeepseekV4", "MiniMaxM3Sparse"},
    },
    "0.26.0": {"counts_batches_in_flight": True, "batch_must_hold_a_state_block": False},
    "0.27.0": {
        "budget_rule": BudgetRule.CONSUMED,
        "activation_includes_graph_estimate": True,
        "uncompiled": {"KimiK3", "KimiLinear"},
    },
    "0.28.0": {
        "largest_gpu_batch": (16384, 1024),
        "blackwell_capture_cap": 1024,
        "caches_state_prefixes": True,
        "caches_every_mamba_state": False,
    },
    "0.29.0": {
        "runner_v2_models": "all",
        "runner_v2_estimates_graphs": True,
        "fit_leaves_out_null_block": True,
        "uncompiled": {"DeepseekV32", "GlmMoeDsa"},
    },
    "0.31.0": {"captures_request_limit": True},
    "0.32.0": {"checkpointed_states": {"mamba2"}},
    "0.33.0": {"runner_v2_samples_in_full": True},
    "0.34.0": {
        "has_extensible_kv_cache": True,
        "block_size": 64,
        "window_block_size": None,
        "can_choose_runner": False,
        "captures_long_prefills": True,
        "takes_mamba_cache_mode": False,
        "checkpointed_states": {"gated_delta"},
        "uncompiled": {"Qwen3_5"},
    },
    "0.35.0": {"checkpointed_states": {"short_conv"}, "adapts_embeddings": False},
}


@cache
def release_of(version: str) -> Version:
    """A development build or release candidate counts as the release that it leads to."""
    return Version(Version(version).base_version)


def apply_changes(oldest: _Row, changes: dict[str, dict[str, Any]], version: str) -> _Row:
    """Applies the changes of each release up to `version`. A set adds to the set so far."""
    row = oldest
    for since, changed in changes.items():
        if release_of(since) <= release_of(version):
            values: dict[str, Any] = {
                name: getattr(row, name) | value if isinstance(value, set) else value
                for name, value in changed.items()
            }
            row = row._replace(**values)
    return row


@cache
def traits_of(version: str | None) -> Traits:
    return apply_changes(Traits(), _CHANGES, version or NEWEST_RELEASE)


def first_release_with(trait: str) -> str:
    return next(since for since, changes in _CHANGES.items() if changes.get(trait))
