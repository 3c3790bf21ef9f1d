"""The GPUs that we know by name."""

from profiler.hardware.gpus import Gpu, catalogue, find_gpu, split_count

__all__ = ["Gpu", "catalogue", "find_gpu", "split_count"]
