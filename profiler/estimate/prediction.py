"""Hands a request to its engine's memory model."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR

from profiler.architecture import Architecture, Config, load_config, read_architecture
from profiler.core.constants import Calibration
from profiler.core.errors import InputError
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.engines.base.model import Estimate
from profiler.engines.registry import get_engine
from profiler.estimate.calibration_file import shipped_calibration
from profiler.estimate.rules import baselines_of
from profiler.hardware import Gpu, find_gpu


def predict(
    request: Request, config: Config | None = None, calibration: Calibration | None = None
) -> Prediction:
    """Raises InputError for a bad request, and for one that is not modelled."""
    return estimate_of(request, config, calibration).prediction


def estimate_of(
    request: Request,
    config: Config | None = None,
    calibration: Calibration | None = None,
    gpu: Gpu | None = None,
) -> Estimate:
    """Like `predict`, with the details. `gpu` is for a card that the catalogue lacks."""
    memory_model = get_engine(request.engine).memory_model
    request = memory_model.prepare(request)
    gpu = gpu or gpu_of(request)
    estimate = memory_model.predict(
        request, architecture_of(request, config), gpu, calibration or shipped_calibration()
    )
    baselines = baselines_of(estimate.need) if estimate.need else None
    prediction = replace(estimate.prediction, engine=request.engine, baselines=baselines)
    return estimate._replace(prediction=prediction)


def gpu_of(request: Request) -> Gpu | None:
    """None on a CPU."""
    if re.search(r"\b(amd|radeon|instinct|mi\d{3}|gaudi|tpu)", request.gpu, re.I):
        raise InputError(f"Only NVIDIA GPUs are modelled, and '{request.gpu}' is not one.")
    return None if request.on_cpu else find_gpu(request.gpu, request.gpu_total_bytes)


def architecture_of(request: Request, config: Config | None = None) -> Architecture:
    settings = request.settings
    if config is None and not settings.hf_overrides:
        return _architecture(request.model, settings.revision, _modified_ns(request.model))
    if config is None:
        config = load_config(request.model, settings.revision)
    return read_architecture(config, settings.hf_overrides)


@lru_cache(maxsize=256)
def _architecture(model: str, revision: str | None, modified_ns: int | None) -> Architecture:
    return read_architecture(load_config(model, revision))


def _modified_ns(model: str) -> int | None:
    """A notebook outlives edits to a config, so the cache is keyed on this too."""
    try:
        path = Path(model).expanduser()
        status = path.stat()
        return ((path / "config.json").stat() if S_ISDIR(status.st_mode) else status).st_mtime_ns
    except (OSError, ValueError, RuntimeError):
        return None
