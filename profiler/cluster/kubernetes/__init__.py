"""Indexed Jobs that run kvscope inside the engine's own image."""

from profiler.cluster.kubernetes.drafting import Draft, draft
from profiler.cluster.kubernetes.jobs import cancel, fetch, states

__all__ = ["Draft", "cancel", "draft", "fetch", "states"]
