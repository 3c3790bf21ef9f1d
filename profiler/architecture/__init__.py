"""Finds a model's config, and reads the model's layers and tensors from it."""

from profiler.architecture.checkpoint import Checkpoint, checkpoint_bytes
from profiler.architecture.config import Config, load_config
from profiler.architecture.model import Architecture
from profiler.architecture.read import read_architecture

__all__ = [
    "Architecture",
    "Checkpoint",
    "Config",
    "checkpoint_bytes",
    "load_config",
    "read_architecture",
]
