"""Plans for TGI."""

from collections.abc import Mapping
from typing import Any

from profiler.core.errors import InputError
from profiler.engines.base.planning import (
    FIRST_WITH_FP8,
    Demand,
    Planner,
    Target,
    check_limit,
)
from profiler.engines.tgi import deployment
from profiler.engines.tgi.flags import given_options
from profiler.hardware.offers import Offer

_PREFILL_TOKENS = 4096
_OLDEST_GPU, _NEWEST_GPU = 7.5, 9.0
"""The compute capabilities that its image is built for."""


class TgiPlanner(Planner):
    default_version = deployment.NEWEST_ON_SAGEMAKER
    targets: Mapping[str, Target] = {
        "tgi": Target(deployment.docker_command),
        "sagemaker": Target(deployment.sagemaker_script, deployment.on_sagemaker),
    }

    def check(self, demand: Demand) -> None:
        request, wanted = demand.request, demand.concurrency
        given = given_options(request.extra_args, request.env)
        batch_size = request.settings.max_num_seqs or given.get("--max-batch-size")
        check_limit("--max-batch-size", batch_size, wanted)
        for flag, needed in (
            ("--max-concurrent-requests", wanted),
            ("--max-batch-total-tokens", wanted * demand.context),
        ):
            check_limit(flag, given.get(flag), needed)
        if flag := next((each for each in given if "speculat" in each), ""):
            raise InputError(
                f"{flag}: a plan for TGI counts no draft model. Plan without it, then add it to "
                "the scenario from --emit and run that."
            )

    def why_unsupported(self, demand: Demand, capability: float) -> str | None:
        if not _OLDEST_GPU <= capability <= _NEWEST_GPU:
            return f"TGI's image is not built for compute capability {capability}."
        return super().why_unsupported(demand, capability)

    def quantization(self, demand: Demand, offer: Offer) -> str | None:
        return "fp8" if (offer.gpu.compute_capability or 0) >= FIRST_WITH_FP8 else "eetq"

    def batch_limits(self, demand: Demand, only_smallest: bool) -> list[dict[str, Any]]:
        fixed = demand.request.settings.max_num_batched_tokens
        chunks = dict.fromkeys([min(_PREFILL_TOKENS, demand.context), demand.context])
        return [{"max_num_batched_tokens": size} for size in ([fixed] if fixed else chunks)]

    def image(self, version: str) -> str | None:
        return f"{deployment.IMAGE}:{version}"
