"""The prediction that stands beside a run."""

from collections.abc import Mapping

from profiler.architecture.config import Config
from profiler.core.errors import InputError
from profiler.core.machine import Machine
from profiler.core.request import CPU, Prediction, Request
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.estimate import predict


def predict_run(
    spec: RunSpec,
    launched: Settings,
    version: str | None,
    machine: Machine,
    env: Mapping[str, str],
    config: Config | None,
    compile_cache: str | None = None,
) -> tuple[Prediction | None, str | None]:
    """A prediction from what was asked for, or the reason that there is none."""
    if config is None:
        return None, "No prediction: the model's config is not at hand."
    device = machine.devices[0] if machine.devices else None
    asked_cache = None if spec.compile_cache == "shared" else spec.compile_cache
    request = Request(
        model=spec.model,
        gpu=device.name if device else CPU,
        gpu_total_bytes=(device.cuda_total_bytes or None) if device else None,
        engine=spec.engine.name,
        engine_version=version,
        settings=launched,
        env=dict(env),
        extra_args=spec.extra_args,
        compile_cache=compile_cache or asked_cache,
        workload=spec.workload,
    )
    try:
        return predict(request, config), None
    except InputError as error:
        return None, f"No prediction: {error}"
