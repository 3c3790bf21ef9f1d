"""The context lengths that a vLLM release derives from a config."""

from profiler.architecture.model import Architecture, ContextLimits
from profiler.engines.vllm.weights.rules import rules_of


def context_limits(architecture: Architecture, version: str) -> ContextLimits:
    rules = rules_of(version)
    return architecture.context_limits(rules.scales_yarn_length, rules.defaults_to_short_rope)
