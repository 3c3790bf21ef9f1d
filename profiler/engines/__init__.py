"""One folder per serving engine: its flags, evidence reader, probe and sizing rules."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profiler.engines.base import Engine

_MODULES = {"vllm": "profiler.engines.vllm.engine"}


def get_engine(name: str) -> "Engine":
    engine: Engine = import_module(_MODULES[name]).ENGINE
    return engine
