"""The workspace that the backends of latent attention reserve while vLLM builds the model."""

from typing import NamedTuple

from profiler.architecture.model import LatentAttention
from profiler.architecture.tensors import round_up
from profiler.core.units import MIB
from profiler.engines.vllm.weights.allocator import Term
from profiler.engines.vllm.weights.rules import Loading, Rules

_LABEL = "attention workspace"
_BFLOAT16_BYTES = 2
_HEAD_MULTIPLE = 64
_MOST_HEADS_OF_OTHER_BACKENDS = 16
_FEWEST_HEADS_FOR_SEPARATE_PREFILL = 32
_LONG_CONTEXT = 2**18
_RAGGED_PREFILL_BYTES = 394 * MIB
_RAGGED_PREFILL_HEAD_SIZES = (192, 64, 256)


class AttentionOptions(NamedTuple):
    kv_cache_dtype: str = "auto"
    backend: str | None = None
    """`attention_backend`."""

    @property
    def is_quantized(self) -> bool:
        return self.kv_cache_dtype.startswith(("fp8", "nvfp4"))


def latent_workspace(
    mixer: LatentAttention, tokens: int, loading: Loading, rules: Rules, options: AttentionOptions
) -> Term | None:
    """All backends share one workspace, which is as large as the largest need."""
    needs = []
    sizes = mixer.nope_head_size, mixer.rope_head_size, mixer.value_head_size
    is_ragged = rules.has_ragged_mla_prefill and sizes == _RAGGED_PREFILL_HEAD_SIZES
    if is_ragged and int(loading.capability) == 10:
        needs.append(Term(_LABEL, "FlashInfer's, for prefill", _RAGGED_PREFILL_BYTES))
    if mixer.selected_tokens and _uses_flashmla(mixer.heads // loading.tp, loading, rules, options):
        needs.append(_flashmla_workspace(mixer, tokens, loading, rules, options))
    return max(needs, key=lambda term: term.bytes, default=None)


def _uses_flashmla(heads: int, loading: Loading, rules: Rules, options: AttentionOptions) -> bool:
    if options.backend:
        return options.backend.upper() == "FLASHMLA_SPARSE"
    if int(loading.capability) == 9:
        return options.is_quantized or not rules.has_sparse_flash_attention
    if int(loading.capability) != 10:
        return False
    if options.is_quantized:
        return options.kv_cache_dtype.endswith("_ds_mla")
    return heads > _MOST_HEADS_OF_OTHER_BACKENDS


def _flashmla_workspace(
    mixer: LatentAttention, tokens: int, loading: Loading, rules: Rules, options: AttentionOptions
) -> Term:
    """It holds the queries. A quantized cache is also unpacked into it for prefill."""
    heads, width = mixer.heads // loading.tp, mixer.kv_lora_rank + mixer.rope_head_size
    padded = round_up(heads, _HEAD_MULTIPLE)
    per_token = width * (
        padded if rules.pads_sparse_queries and not options.is_quantized else heads
    )
    unpacked = 0
    is_mixed = rules.mixes_sparse_batches and heads < _FEWEST_HEADS_FOR_SEPARATE_PREFILL
    if options.is_quantized and not is_mixed:
        is_long = rules.reserves_sparse_prefill and loading.max_model_len > _LONG_CONTEXT
        unpacked = (2 if is_long else 5) * loading.max_model_len
        if rules.reserves_sparse_prefill:
            per_token += padded * width + (padded + heads) * mixer.kv_lora_rank
    elements = f"{tokens:,} × {per_token:,}"
    formula = f"({elements} + {unpacked:,} × {width})" if unpacked else elements
    size = (tokens * per_token + unpacked * width) * _BFLOAT16_BYTES
    return Term(_LABEL, f"{formula} × {_BFLOAT16_BYTES} B", size)
