"""What a plan is asked for, and the machines that it chooses from."""

from collections.abc import Iterable
from math import ceil
from pathlib import Path
from typing import NamedTuple

from profiler.architecture import Architecture
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, did_you_mean
from profiler.core.request import Request
from profiler.core.settings import AUTO_FIT
from profiler.engines.base.planning import Demand, Planner, count_of
from profiler.engines.registry import all_engines, get_engine
from profiler.estimate.prediction import architecture_of
from profiler.hardware.offers import Offer, shipped_hardware

SCENARIO = "scenario"
KUBERNETES = "kubernetes"
"""The targets of `--emit` that every engine has."""
_MOST_REQUESTS = 10_000


class PlanRequest(NamedTuple):
    request: Request
    """The model, the engine and the settings that the user has fixed. It names no GPU."""
    planner: Planner
    model: Architecture
    context: int
    concurrency: int
    calibration: Calibration
    allows_fp8_kv: bool = False
    allows_quantized: bool = False
    min_tokens_per_s: float | None = None
    typical_length: int | None = None
    """Of a request, with its answer. None if every request has the full context."""
    max_replicas: int = 1
    allows_pipeline: bool = True

    @property
    def length(self) -> int:
        return self.typical_length or self.context

    @property
    def utilization(self) -> float | None:
        return self.planner.utilization(self.demand.version)

    @property
    def demand(self) -> Demand:
        return Demand(self.request, self.model, self.context, ceil(self.concurrency / self.engines))

    @property
    def engines(self) -> int:
        return self.request.settings.data_parallel_size or 1

    @property
    def leaves_utilization_open(self) -> bool:
        fixed = self.request.settings
        is_sized = fixed.gpu_memory_utilization or fixed.kv_cache_memory_bytes
        return self.utilization is not None and not is_sized

    def shared_by(self, replicas: int) -> "PlanRequest":
        """What each of that many servers has to hold."""
        return self._replace(concurrency=ceil(self.concurrency / replicas))

    def with_settings(self, **changes: object) -> "PlanRequest":
        settings = self.request.settings.replace(**changes)
        return self._replace(request=self.request.replace(settings=settings))


def read_plan_request(
    request: Request,
    context: object,
    concurrency: object,
    calibration: Calibration,
    typical_length: object = None,
    max_replicas: int = 1,
) -> PlanRequest:
    """`context` may be None, for the request's max_model_len or else the model's own."""
    engine = get_engine(request.engine)
    if engine.planner is None:
        servers = " or ".join(each.name for each in all_engines() if each.planner)
        raise InputError(f"A plan is for a server. Give --engine {servers}.")
    request = request.replace(
        engine_version=request.engine_version or engine.planner.default_version
    )
    model, fixed = architecture_of(request), request.settings
    limits = engine.memory_model.context_limits(request, model)
    stated = None if fixed.max_model_len == AUTO_FIT else fixed.max_model_len
    length = (stated or limits.default) if context is None else count_of("--context", context)
    requests = count_of("--concurrency", concurrency)
    if stated not in (None, length):
        raise InputError("--context and --max-model-len differ. Give one of them.")
    if length > (limits.longest or length):
        raise InputError(
            f"{request.model} takes at most {limits.longest:,} tokens, and {length:,} were asked "
            "for. Lower --context, or extend the model with --hf-overrides."
        )
    if requests > _MOST_REQUESTS * max_replicas:
        raise InputError(
            f"A server takes a --concurrency of at most {_MOST_REQUESTS:,}. Lower it, or raise "
            "--max-replicas."
        )
    typical = None if typical_length is None else count_of("--typical-length", typical_length)
    if (typical or 0) > length:
        raise InputError(f"--typical-length is above the context of {length:,}. Lower it.")
    plan_request = PlanRequest(
        request,
        engine.planner,
        model,
        length,
        requests,
        calibration,
        typical_length=typical,
        max_replicas=max_replicas,
    )
    engine.planner.check(plan_request.shared_by(max_replicas).demand)
    return plan_request


def engine_of_target(target: str) -> str | None:
    """The engine that `--emit TARGET` deploys; None if any will do."""
    engines = {
        name: each.name for each in all_engines() if each.planner for name in each.planner.targets
    }
    if target not in (targets := [*engines, KUBERNETES, SCENARIO]):
        raise InputError(f"--emit cannot write '{target}'. {did_you_mean(target, targets)}")
    return engines.get(target)


def offers_for(
    gpus: Iterable[str], instances: Iterable[str], files: Iterable[Path]
) -> tuple[list[Offer], list[str]]:
    """With neither GPUs nor instances named, every instance. Also gives notes on the files."""
    hardware = shipped_hardware()
    notes: list[str] = []
    for path in files:
        from profiler.hardware.user_catalog import with_own

        hardware, remarks = with_own(hardware, path)
        notes += (f"{path}: {each}" for each in remarks)
    owned = [offer for text in _items(gpus) for offer in hardware.owned(text)]
    chosen = list(dict.fromkeys([*owned, *hardware.matching(_items(instances))]))
    if not chosen:
        rented = {each.gpu for each in hardware.instances}
        idle = (each.name for each in hardware.own_gpus if each not in rented)
        notes += (f"No instance has {name}. To plan on it, give --gpu '{name}'." for name in idle)
    return chosen or list(hardware.instances), notes


def _items(texts: Iterable[str]) -> list[str]:
    return [item for text in texts for item in text.split(",")]
