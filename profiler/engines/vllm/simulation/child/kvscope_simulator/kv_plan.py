"""What vLLM's planner makes of the model's cache layers, also when it refuses the pool."""

import logging
from typing import Any

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config as concurrency
from vllm.v1.engine import core

_AMPLE_BYTES = 2**58


class KvPlanner:
    """Wraps the function with which the engine lays out the KV cache, to see its arguments."""

    def __init__(self) -> None:
        self._plan, core.get_kv_cache_configs = core.get_kv_cache_configs, self._record
        self._arguments: tuple[Any, ...] = ()

    def _record(self, *arguments: Any) -> Any:
        self._arguments = arguments
        return self._plan(*arguments)

    def layout(self, ranks_per_stage: int) -> dict[str, Any] | None:
        """None if the start did not get that far. Call it last, since it changes the config."""
        if not self._arguments:
            return None
        config, specs, available, *rest = self._arguments
        logging.disable()
        config.cache_config.num_gpu_blocks_override = None
        config.model_config.original_max_model_len = None  # or the context would be fitted anew
        # With ample memory for one stage and more for the others, the count gives its block's size.
        plans = [
            self._plan(config, specs, _ample_but_least_for(rank, len(available)), *rest)[rank]
            for rank in range(0, len(available), ranks_per_stage)
        ]
        fullest = min(plans, key=lambda plan: concurrency(config, plan))
        return {
            "available_bytes": available[::ranks_per_stage],
            "block_bytes": [_AMPLE_BYTES // plan.num_blocks for plan in plans],
            "blocks_per_request": fullest.num_blocks / concurrency(config, fullest),
            "groups": [_describe(group) for group in fullest.kv_cache_groups],
        }


def _ample_but_least_for(rank: int, ranks: int) -> list[int]:
    return [_AMPLE_BYTES if each == rank else 16 * _AMPLE_BYTES for each in range(ranks)]


def _describe(group: Any) -> dict[str, Any]:
    spec = getattr(group, "kv_cache_spec", group)
    by_layer = getattr(spec, "kv_cache_specs", None)
    specs = list(by_layer.values()) if by_layer else [spec] * len(group.layer_names)
    manager = getattr(group, "manager_config", None)  # where the specs no longer tell a window
    kinds = [manager.manager_cls] if manager else map(type, specs)
    names = {kind.__name__.removesuffix("Manager").removesuffix("Spec") for kind in kinds}
    return {
        "kind": ", ".join(sorted(names)),
        "layers": len(specs),
        "block_tokens": spec.block_size,
        "block_bytes": sum(each.page_size_bytes for each in specs),
    }
