"""The weights that vLLM holds on each rank, and the layouts that it refuses."""

from profiler.engines.vllm.weights.context import context_limits
from profiler.engines.vllm.weights.layout import layout_problem
from profiler.engines.vllm.weights.loading import Loading, StageWeights, Term
from profiler.engines.vllm.weights.stages import stage_weights

__all__ = [
    "Loading",
    "StageWeights",
    "Term",
    "context_limits",
    "layout_problem",
    "stage_weights",
]
