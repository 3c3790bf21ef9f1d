"""What decides how vLLM loads a model: the options, and what differs between releases.

The differences are read from vLLM's source. Where a change came between two releases that we read,
its row names the later one.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from profiler.architecture.model import Architecture, ContextLimits
from profiler.engines.vllm.releases import apply_changes, release_of

_QWEN3_5 = {"qwen3_5_text", "qwen3_5_moe_text"}
_LFM2 = {"lfm2", "lfm2_moe"}


@dataclass(frozen=True)
class Loading:
    """The settings and hardware that affect the size of the loaded weights."""

    version: str
    dtype: str
    """Resolved: float16, bfloat16 or float32."""
    tp: int
    pp: int
    max_model_len: int = field(compare=False)
    """Left out of comparisons: no weight depends on it, so all lengths share one cached result."""
    quantization: str | None
    """The `--quantization` flag."""
    compute_capability: float | None
    on_cpu: bool

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def capability(self) -> float:
        """Hopper is assumed for a GPU that is known only by its size."""
        return self.compute_capability or 9.0


class Rules(NamedTuple):
    """The defaults describe the oldest release. In `_CHANGES`, a set adds to the set so far."""

    transformers_backend: frozenset[str] = frozenset({"smollm3"})
    """The model types that run on transformers' own code, which keeps no RoPE table."""
    embedding_and_head_on_end_stages: frozenset[str] = frozenset(
        {"llama", "llama4_text", "mistral", "ministral", "ministral3", "phi3", "granite"}
        | {"qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
        | {"deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm", "glm4", "glm4_moe"}
        | {"glm4_moe_lite", "internlm3", "exaone", "exaone4", "ernie4_5", "nemotron", "arcee"}
        | {"hunyuan_v1_dense", "seed_oss", "minimax_m2", "smollm3", "glm_moe_dsa", "mimo"}
        | {"mimo_v2", "mimo_v2_flash", "minimax_m3_vl_text", "step3p5", "ernie4_5_moe"}
        | {"glm4v_text", "glm4v_moe_text"}
    )
    """The model types that have the embedding only on the first pipeline stage, and the final
    norm and the output head only on the last. Other types have them on every stage."""
    head_on_last_stage: frozenset[str] = frozenset(_QWEN3_5 | _LFM2)
    """Further types that have the output head only on the last stage."""
    final_norm_on_last_stage: frozenset[str] = frozenset(_QWEN3_5 | _LFM2 | {"qwen3_next"})
    """Further types that have the final norm only on the last stage."""
    has_tower_on_every_stage: bool = True
    skips_unused_tower: frozenset[str] = frozenset()
    """Prefixes of the model types that load no tower when the arguments allow it no input."""
    removed: frozenset[str] = frozenset()
    no_float16: frozenset[str] = frozenset()
    short_mrope_table: frozenset[str] = frozenset()
    """The types whose M-RoPE table is as long as the context. Others have four times that."""
    spreads_leftover_layers: bool = False
    defaults_to_short_rope: bool = False
    scales_yarn_length: bool = True
    prefers_mistral_format: bool = False
    drops_shared_kv_projections: bool = False
    imported_mla_workspaces: tuple[int, int] = (0, 0)
    """How many workspaces importing the MLA backends allocates: on SM 10.x, and on other GPUs."""
    marlin_capability: float = 8.0
    unpacks_nested_scales: bool = False
    has_bitsandbytes: bool = True
    mxfp4_triton_capabilities: tuple[float, float] = (0.0, 0.0)
    tiles_mxfp4_weights: bool = False
    keeps_untiled_scales: bool = True
    trtllm_expert_alignment: int = 256
    pads_mxfp4_scale_groups: bool = False
    pads_unquantized_experts: bool = False
    pads_marlin_experts: bool = False
    pads_online_expert_blocks: bool = False
    refines_expert_blocks: bool = False
    """An FP8 checkpoint's blocks are cut smaller where a rank's share of an expert needs that."""
    sequence_parallel_mlps: frozenset[str] = frozenset()
    """The model types that divide the tokens of their dense layers too, as of their MoE layers."""
    gated_nvfp4_expert_alignment: int = 16
    has_ragged_mla_prefill: bool = False
    has_sparse_flash_attention: bool = False
    pads_sparse_queries: bool = False
    reserves_sparse_prefill: bool = False
    """FlashMLA's workspace has room for the queries and outputs of a separate prefill."""
    mixes_sparse_batches: bool = False
    """With few heads on a rank, FlashMLA runs a prefill on the kernel for decoding."""
    groups_selected_tokens: bool = False
    """Each indexer of sparse latent attention has a buffer of its own for decoding."""
    splits_large_blocks: bool = True
    """False once loading runs with the allocator's `max_split_size_mb` at 20."""


_CHANGES: dict[str, dict[str, Any]] = {
    "0.8.0": {"spreads_leftover_layers": True},
    "0.9.2": {"no_float16": {"gemma2", "gemma3", "glm4"}},
    "0.10.0": {"unpacks_nested_scales": True},
    "0.10.1": {"skips_unused_tower": {"llava", "llama4", "mistral3", "qwen"}},
    "0.11.0": {"no_float16": {"gemma3_text"}, "mxfp4_triton_capabilities": (9.0, 99.0)},
    "0.11.1": {
        "imported_mla_workspaces": (2, 1),
        "tiles_mxfp4_weights": True,
        "defaults_to_short_rope": True,
    },
    "0.12.0": {"prefers_mistral_format": True, "mxfp4_triton_capabilities": (9.0, 11.0)},
    "0.15.0": {"skips_unused_tower": {""}},  # every type
    "0.17.0": {"marlin_capability": 7.5},
    "0.21.0": {"splits_large_blocks": False},
    "0.22.1": {"tiles_mxfp4_weights": False},
    "0.24.0": {"removed": {"baichuan", "bamba", "qwen"}},
    "0.25.0": {
        "transformers_backend": {"gpt_bigcode", "starcoder2"},
        "imported_mla_workspaces": (1, 0),
        "keeps_untiled_scales": False,
    },
    "0.25.1": {
        "pads_unquantized_experts": True,
        "pads_marlin_experts": True,
        "pads_online_expert_blocks": True,
        "has_sparse_flash_attention": True,
    },
    "0.27.0": {"transformers_backend": {"olmo", "olmo2"}},
    "0.29.0": {
        "transformers_backend": {"olmo3", "hunyuan_v1_dense"},
        "removed": {"mpt"},
        "has_bitsandbytes": False,
        "trtllm_expert_alignment": 128,
        "pads_mxfp4_scale_groups": True,
        "gated_nvfp4_expert_alignment": 64,
        "has_ragged_mla_prefill": True,
        "pads_sparse_queries": True,
        "refines_expert_blocks": True,
        "sequence_parallel_mlps": {"deepseek_v32", "glm_moe_dsa"},
    },
    "0.32.0": {
        "transformers_backend": {"arcee", "glm", "gpt_neox", "phi", "seed_oss"},
        "scales_yarn_length": False,
        "short_mrope_table": {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"},
        "drops_shared_kv_projections": True,
    },
    "0.33.0": {"has_tower_on_every_stage": False},
    "0.34.0": {
        "transformers_backend": {"gemma", "olmoe", "stablelm"},
        "groups_selected_tokens": True,
        "reserves_sparse_prefill": True,
    },
    "0.35.0": {
        "transformers_backend": {"llama", "qwen2", "qwen2_moe", "phi3", "gptj"}
        | {"ernie4_5", "exaone", "internlm3"},
        "embedding_and_head_on_end_stages": {
            "gemma3_text",
            "qwen3_moe",
            "qwen3_next",
            "gpt_oss",
            "nemotron_h",
        }
        | {"granitemoehybrid", *_QWEN3_5},
        "mixes_sparse_batches": True,
        "removed": {"jamba", "mamba", "falcon_mamba"},
    },
}


_LAST_RELEASE_WITHOUT = {
    "0.6.6": ("Mamba2For", "Qwen2_5_VLFor"),
    "0.7.3": ("Gemma3For", "GraniteMoeSharedFor"),
    "0.8.0": ("Glm4For", "Llama4For", "Mistral3For", "Qwen3For", "Qwen3MoeFor"),
    "0.8.5": ("GraniteMoeHybridFor", "NemotronHFor"),
    "0.9.2": ("ArceeFor", "Exaone4For", "Glm4MoeFor", "HunYuanDenseV1For"),
    "0.10.0": ("GptOssFor",),
    "0.10.1": ("Lfm2For", "Qwen3NextFor", "SeedOssFor"),
    "0.10.2": ("Olmo3For", "Qwen3VLFor", "Qwen3VLMoeFor"),
    "0.11.0": ("Lfm2MoeFor", "MiniMaxM2For"),
    "0.13.0": ("Glm4MoeLiteFor", "Qwen3_5For", "Qwen3_5MoeFor"),
    "0.18.0": ("Gemma4For",),
    "0.22.1": ("MiniMaxM3",),
}
"""Prefixes of architecture names, by the last release that we read that does not support them."""


@cache
def rules_of(version: str) -> Rules:
    return apply_changes(Rules(), _CHANGES, version)


def context_limits(architecture: Architecture, version: str) -> ContextLimits:
    rules = rules_of(version)
    return architecture.context_limits(rules.scales_yarn_length, rules.defaults_to_short_rope)


def predates(version: str, architecture: Architecture) -> bool:
    """Whether this vLLM release is known to be older than its support for the architecture."""
    return any(
        architecture.name.startswith(names)
        and release_of(version).release[:3] <= release_of(last).release
        for last, names in _LAST_RELEASE_WITHOUT.items()
    )
