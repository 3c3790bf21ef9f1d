"""A vLLM worker extension that reports exact byte counts. It runs in vLLM's own environment.

vLLM's attributes come and go between releases, so each reading stands or fails alone.
"""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_PAGE_SIZES = ("unpadded_page_size_bytes", "real_page_size_bytes", "page_size_bytes")


def _tensors(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _storage_bytes(items: Iterable[Any], device_type: str) -> int:
    """Count each storage once: tied weights and the layers of a KV pool are views of one."""
    storages = (t.untyped_storage() for t in _tensors(items) if t.device.type == device_type)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _layer_specs(group: Any) -> list[Any]:
    shared = getattr(group, "kv_cache_spec", group)
    by_layer = getattr(shared, "kv_cache_specs", None)
    return list(by_layer.values()) if by_layer else [shared] * len(group.layer_names)


def _kv_bytes_per_token(runner: Any) -> int:
    total = 0
    for group in runner.kv_cache_config.kv_cache_groups:
        for spec in _layer_specs(group):
            if hasattr(spec, "num_kv_heads"):  # a state layer keeps nothing per token
                page = next(getattr(spec, name) for name in _PAGE_SIZES if hasattr(spec, name))
                total += page // spec.block_size
    return total


def _readings(worker: Any) -> dict[str, Callable[[], Any]]:
    runner, config, device = worker.model_runner, worker.vllm_config, worker.device.type
    return {
        "rank": lambda: worker.rank,
        "device": lambda: device,
        "python": platform.python_version,
        "torch": lambda: str(torch.__version__),
        "cuda": lambda: torch.version.cuda,
        "parameter_bytes": lambda: _storage_bytes(runner.get_model().parameters(), device),
        "tensor_bytes": lambda: _storage_bytes(
            [*runner.get_model().parameters(), *runner.get_model().buffers()], device
        ),
        "model_memory_usage": lambda: int(runner.model_memory_usage),
        "kv_storage_bytes": lambda: _storage_bytes(runner.kv_caches, device),
        "kv_blocks": lambda: runner.kv_cache_config.num_blocks,
        "kv_bytes_per_token": lambda: _kv_bytes_per_token(runner),
        "extensible_physical_bytes": lambda: runner.extensible_kv_cache.physical_bytes,
        "extensible_block_bytes": lambda: runner.extensible_kv_cache.bytes_per_block,
        "extensible_transient_bytes": lambda: max(
            runner.extensible_kv_cache.reserved_headroom_bytes,
            runner.extensible_kv_cache.torch_reserve_growth_bytes,
        ),
        "total_memory": lambda: worker.init_snapshot.total_memory,
        "free_memory_at_start": lambda: worker.init_snapshot.free_memory,
        "requested_memory": lambda: int(worker.requested_memory),
        "available_kv_cache_memory": lambda: int(worker.available_kv_cache_memory_bytes),
        "peak_activation_memory": lambda: int(worker.peak_activation_memory),
        "non_torch_memory": lambda: int(worker.non_torch_memory),
        "total_consumed": lambda: int(worker.total_consumed),
        "cudagraph_memory_estimate": lambda: int(worker.cudagraph_memory_estimate),
        "graph_estimate_applied": lambda: (
            sys.modules["vllm.envs"].VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
        ),
        "max_model_len": lambda: config.model_config.max_model_len,
        "dtype": lambda: str(config.model_config.dtype).removeprefix("torch."),
        "quantization": lambda: config.model_config.quantization,
        "max_num_seqs": lambda: config.scheduler_config.max_num_seqs,
        "max_num_batched_tokens": lambda: config.scheduler_config.max_num_batched_tokens,
        "block_size": lambda: config.cache_config.block_size,
        "kv_cache_dtype": lambda: config.cache_config.cache_dtype,
        "enable_prefix_caching": lambda: config.cache_config.enable_prefix_caching,
        "cudagraph_mode": lambda: config.compilation_config.cudagraph_mode.name,
        "cudagraph_capture_sizes": lambda: sorted(
            config.compilation_config.cudagraph_capture_sizes
        ),
    }


class Probe:
    """vLLM mixes this into its worker, and refuses a name that the worker already has."""

    def kvscope_probe(self) -> dict[str, Any]:
        answer: dict[str, Any] = {"missing": {}}
        for name, read in _readings(self).items():
            try:
                answer[name] = read()
            except Exception as error:  # an exception here would kill the engine
                answer["missing"][name] = f"{type(error).__name__}: {error}"[:200]
        return answer
