"""A vLLM worker extension that reports exact byte counts. It runs in vLLM's own environment.

vLLM's attributes come and go between releases, so each reading stands or fails alone.
"""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_PAGE_SIZES = ("unpadded_page_size_bytes", "real_page_size_bytes", "page_size_bytes")
_WITHOUT_A_MODEL = ("ngram", "suffix")
_LONG_READINGS = ("missing", "cudagraph_capture_sizes")


def _tensors(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _storages(items: Iterable[Any], device_type: str) -> dict[int, int]:
    """Sizes by address: tied weights and the layers of a KV pool are views of one storage."""
    storages = (t.untyped_storage() for t in _tensors(items) if t.device.type == device_type)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _storage_bytes(items: Iterable[Any], device_type: str, besides: Iterable[Any] = ()) -> int:
    counted = _storages(besides, device_type)
    return sum(size for at, size in _storages(items, device_type).items() if at not in counted)


def _weights(model: Any) -> list[Any]:
    return [*model.parameters(), *model.buffers()]


def _cache_specs(worker: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each layer that has a cache of its own, with the spec and the group of that cache."""
    layers = worker.vllm_config.compilation_config.static_forward_context
    for group in worker.model_runner.kv_cache_config.kv_cache_groups:
        shared = getattr(group, "kv_cache_spec", group)
        by_layer = getattr(shared, "kv_cache_specs", None)
        for name, spec in (by_layer or dict.fromkeys(group.layer_names, shared)).items():
            if not getattr(layers.get(name), "kv_sharing_target_layer_name", None):
                yield layers.get(name), spec, group


def _kv_bytes_per_token(worker: Any) -> int:
    total = 0
    for _, spec, _ in _cache_specs(worker):
        if hasattr(spec, "num_kv_heads"):  # a state layer keeps nothing per token
            page = next(getattr(spec, name) for name in _PAGE_SIZES if hasattr(spec, name))
            total += page // spec.block_size
    return total


def _draft_model(worker: Any) -> Any:
    """Return None where there is none. Raises AttributeError if there is one that is not found."""
    runner, config = worker.model_runner, worker.vllm_config
    parallel, speculative = config.parallel_config, config.speculative_config
    stage_size = parallel.world_size // parallel.pipeline_parallel_size
    is_last_stage = worker.rank >= parallel.world_size - stage_size
    if not (speculative and is_last_stage) or speculative.method.startswith(_WITHOUT_A_MODEL):
        return None
    return (getattr(runner, "speculator", None) or runner.drafter).model


def _drafter_bytes(worker: Any) -> int:
    """An embedding or a head that it shares with the model is the model's."""
    drafter, model = _draft_model(worker), worker.model_runner.get_model()
    if drafter is None:
        return 0
    return _storage_bytes(_weights(drafter), worker.device.type, besides=_weights(model))


def _request_bytes(spec: Any, group: Any, config: Any) -> Any:
    if hasattr(spec, "max_memory_usage_bytes"):
        return spec.max_memory_usage_bytes(config)
    return group.max_allocated_blocks_per_request(config) * spec.page_size_bytes


def _drafter_kv_share(worker: Any) -> float:
    """The share of a full-length request's cache that is in the drafter's layers."""
    drafter, model = _draft_model(worker), worker.model_runner.get_model()
    if drafter is None:
        return 0
    own = set(drafter.modules()) - set(model.modules())
    sizes = [
        (layer in own, _request_bytes(spec, group, worker.vllm_config))
        for layer, spec, group in _cache_specs(worker)
    ]
    return float(sum(size for is_own, size in sizes if is_own) / sum(size for _, size in sizes))


def _lora_bytes(worker: Any) -> int:
    """The slots for adapters are plain attributes of the layers, not parameters or buffers."""
    if worker.vllm_config.lora_config is None:
        return 0
    model = worker.model_runner.get_model()
    slots = [
        value
        for layer in model.modules()
        if any(each.__name__ == "BaseLayerWithLoRA" for each in type(layer).__mro__)
        for value in vars(layer).values()
    ]
    if not slots:
        raise LookupError("LoRA is on, but no layer is a BaseLayerWithLoRA")
    return _storage_bytes(slots, worker.device.type, besides=_weights(model))


def _torch_cache_bytes(device: Any) -> int:
    """What torch holds free for reuse. The free part of a graph's own pool is a cost of graphs."""
    if device.type != "cuda":
        raise LookupError("only a GPU has this cache")
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and tuple(segment["segment_pool_id"]) == (0, 0)
    )


def _engine_index(parallel: Any) -> int:
    """The engines of a dense model each take themselves for rank 0, but keep their index."""
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def _readings(worker: Any) -> dict[str, Callable[[], Any]]:
    runner, config, device = worker.model_runner, worker.vllm_config, worker.device.type
    return {
        "rank": lambda: worker.rank,
        "engine": lambda: _engine_index(config.parallel_config),
        "ranks_per_engine": lambda: config.parallel_config.world_size,
        "device": lambda: device,
        "python": platform.python_version,
        "torch": lambda: str(torch.__version__),
        "cuda": lambda: torch.version.cuda,
        "parameter_bytes": lambda: _storage_bytes(runner.get_model().parameters(), device),
        "tensor_bytes": lambda: _storage_bytes(_weights(runner.get_model()), device),
        "drafter_weights_bytes": lambda: _drafter_bytes(worker),
        "drafter_kv_share": lambda: _drafter_kv_share(worker),
        "lora_bytes": lambda: _lora_bytes(worker),
        "torch_cache_bytes": lambda: _torch_cache_bytes(worker.device),
        "model_memory_usage": lambda: int(runner.model_memory_usage),
        "kv_storage_bytes": lambda: _storage_bytes(runner.kv_caches, device),
        "kv_blocks": lambda: runner.kv_cache_config.num_blocks,
        "kv_bytes_per_token": lambda: _kv_bytes_per_token(worker),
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


def _print(answer: dict[str, Any]) -> None:
    """One write of under 4 KiB, which a pipe keeps apart from those of other processes."""
    short = {name: value for name, value in answer.items() if name not in _LONG_READINGS}
    os.write(1, f"\nkvscope_probe {json.dumps(short, default=str)}\n".encode())


class Probe:
    """vLLM mixes this into its worker, and refuses a name that the worker already has."""

    def kvscope_probe(self) -> dict[str, Any]:
        answer: dict[str, Any] = {"missing": {}}
        for name, read in _readings(self).items():
            try:
                answer[name] = read()
            except Exception as error:  # an exception here would kill the engine
                answer["missing"][name] = f"{type(error).__name__}: {error}"[:200]
        if answer.get("engine"):  # vLLM asks every engine, but returns only the first one's answer
            _print(answer)
        return answer
