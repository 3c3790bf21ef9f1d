"""Finds an engine to run, or installs one into kvscope's cache."""

from profiler.capture.install.choice import EngineChoice, choose_engine
from profiler.capture.install.installer import ensure_installable, ensure_installed

__all__ = ["EngineChoice", "choose_engine", "ensure_installable", "ensure_installed"]
