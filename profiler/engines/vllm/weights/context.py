"""The context lengths that a vLLM release derives from a config."""

from typing import NamedTuple

from profiler.architecture.model import Architecture
from profiler.engines.vllm.weights.rules import rules_of


class ContextLimits(NamedTuple):
    default: int
    """What an unset max_model_len becomes."""
    longest: int | None
    """The most that vLLM accepts; None if the config sets no limit."""


def context_limits(architecture: Architecture, version: str) -> ContextLimits:
    context, rules = architecture.context, rules_of(version)
    is_unscaled = context.rope_type == "yarn" and not rules.scales_yarn_length
    longest = context.stated if is_unscaled else context.scaled
    is_short = context.rope_type == "longrope" and rules.defaults_to_short_rope
    default = context.original if is_short else None
    return ContextLimits(default or longest or architecture.max_model_len, longest)
