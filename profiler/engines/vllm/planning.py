"""Plans for vLLM, and the `vllm serve` line of a planned server."""

import shlex
from collections.abc import Mapping
from typing import Any

from profiler.architecture.model import Moe
from profiler.core.prediction import Prediction
from profiler.core.units import GIB
from profiler.engines.base.planning import Demand, Planner, Target, local_folder
from profiler.engines.vllm.command_line import serve_flags
from profiler.engines.vllm.features import features_of
from profiler.engines.vllm.releases import NEWEST_RELEASE, release_of, traits_of
from profiler.engines.vllm.weights.rules import rules_of
from profiler.hardware.offers import Offer

_FIRST_WITH_DATA_PARALLELISM = "0.9.0"
_SMALLEST_DEFAULT_BATCH, _SMALLEST_DEFAULT_STEP = 256, 2048
_FIRST_ON_CUDA_13, _OLDEST_GPU_IN_CUDA_13 = "0.20.0", 7.5
_KNOWN_TO_QUANTIZE_BY_LAYER = "0.34.0"


def serve_command(demand: Demand, offer: Offer, prediction: Prediction) -> str:
    request = demand.request
    flags = serve_flags(request.settings, request.extra_args, request.engine_version)
    env = (f"{name}={shlex.quote(value)}" for name, value in request.env.items())
    model = str(local_folder(request.model) or request.model)
    return " ".join([*env, shlex.join(["vllm", "serve", model, *flags])]) + "\n"


class VllmPlanner(Planner):
    default_version = NEWEST_RELEASE
    has_pipeline_stages = True
    targets: Mapping[str, Target] = {"vllm": Target(serve_command)}

    def utilization(self, version: str) -> float | None:
        """The release's own default, so that a plan agrees with an estimate."""
        traits = traits_of(version)
        return None if traits.has_extensible_kv_cache else traits.utilization

    def other_layouts(self, demand: Demand, gpu_count: int) -> list[dict[str, Any]]:
        """Data parallelism keeps fewer copies of the KV cache, and experts need no even split."""
        fixed, layers = demand.request.settings, demand.model.distinct_layers
        if release_of(demand.version) < release_of(_FIRST_WITH_DATA_PARALLELISM):
            return []
        has_experts = any(isinstance(layer.mlp, Moe) for layer in layers)
        may_split_experts = has_experts and fixed.enable_expert_parallel is None
        experts = {"enable_expert_parallel": True} if may_split_experts else {}
        sizes = (n for n in range(1 if experts else 2, gpu_count + 1) if not gpu_count % n)
        return [
            {"tensor_parallel_size": gpu_count // n, "data_parallel_size": n if n > 1 else None}
            | experts
            for n in sizes
            if gpu_count > 1
        ]

    def offloaded_bytes(self, demand: Demand) -> float:
        return features_of(demand.request).cpu_offload_gb * GIB

    def has_speed_bounds(self, demand: Demand) -> bool:
        asked = features_of(demand.request)
        return asked.data_parallel_size == 1 and not asked.speculative_config

    def why_unsupported(self, demand: Demand, capability: float) -> str | None:
        release = release_of(demand.version)
        if reason := super().why_unsupported(demand, capability):
            return reason
        if release >= release_of(_FIRST_ON_CUDA_13) and capability < _OLDEST_GPU_IN_CUDA_13:
            return (
                f"vLLM {release} is built on CUDA 13, which lacks compute capability {capability}."
            )
        return None

    def fp16_advice(self, demand: Demand) -> str:
        if demand.model.model_type in rules_of(demand.version).no_float16:
            return "vLLM refuses FP16 for this model"
        return super().fp16_advice(demand)

    def quantization(self, demand: Demand, offer: Offer) -> str | None:
        """Earlier releases may load the whole model before they quantize any of it."""
        budget = offer.gpu_count * offer.gpu.total_bytes * (self.utilization(demand.version) or 1)
        is_by_layer = release_of(demand.version) >= release_of(_KNOWN_TO_QUANTIZE_BY_LAYER)
        return "fp8" if is_by_layer or 2 * demand.model.parameter_count < budget else None

    def batch_limits(self, demand: Demand, only_smallest: bool) -> list[dict[str, Any]]:
        """vLLM's own limits come first, since they serve short requests better."""
        fixed, wanted = demand.request.settings, demand.concurrency
        if fixed.max_num_seqs:
            return [{}]
        smallest = {"max_num_seqs": wanted}
        if wanted > _SMALLEST_DEFAULT_STEP and not fixed.max_num_batched_tokens:
            smallest["max_num_batched_tokens"] = wanted
        return [smallest] if only_smallest or wanted > _SMALLEST_DEFAULT_BATCH else [{}, smallest]
