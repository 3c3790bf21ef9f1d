"""The prediction that stands beside a run."""

from collections.abc import Mapping

from profiler.architecture import Config
from profiler.core.constants import Calibration
from profiler.core.errors import InputError
from profiler.core.machine import Machine
from profiler.core.prediction import Prediction
from profiler.core.request import CPU, Request
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.estimate.prediction import predict


def request_of_run(
    spec: RunSpec,
    launched: Settings,
    version: str | None,
    machine: Machine,
    env: Mapping[str, str],
    seen_compile_cache: str | None = None,
) -> Request:
    """It holds what was asked for, and no figure that the run measured."""
    device = machine.devices[0] if machine.devices else None
    asked_cache = None if spec.compile_cache == "shared" else spec.compile_cache
    return Request.model_construct(
        model=spec.model,
        gpu=device.name if device else CPU,
        gpu_total_bytes=(device.cuda_total_bytes or None) if device else None,
        engine=spec.engine.name,
        engine_version=version,
        settings=launched,
        env=dict(env),
        extra_args=spec.extra_args,
        compile_cache=seen_compile_cache or asked_cache,
        workload=spec.workload,
    )


def predict_run(
    request: Request, config: Config | None, calibration: Calibration | None = None
) -> tuple[Prediction | None, str | None]:
    """A prediction, or the reason that there is none."""
    if config is None:
        return None, "No prediction: the model's config is not at hand."
    try:
        return predict(request, config, calibration), None
    except InputError as error:
        return None, f"No prediction: {error}"
