"""The weights that vLLM holds on each rank, and the layouts that it refuses."""

from profiler.engines.vllm.weights.allocator import Term
from profiler.engines.vllm.weights.batch_buffers import BatchTokens, with_batch_buffers
from profiler.engines.vllm.weights.latent_workspace import AttentionOptions
from profiler.engines.vllm.weights.rules import Loading, context_limits
from profiler.engines.vllm.weights.stages import StageWeights, stage_weights
from profiler.engines.vllm.weights.validation import layout_problem

__all__ = [
    "AttentionOptions",
    "BatchTokens",
    "Loading",
    "StageWeights",
    "Term",
    "context_limits",
    "layout_problem",
    "stage_weights",
    "with_batch_buffers",
]
