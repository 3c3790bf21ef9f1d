"""Reads a request, and hands it to its engine's memory model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR

from profiler.architecture import Architecture, Config, load_config, read_architecture
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.machine import Machine
from profiler.core.prediction import Prediction
from profiler.core.request import CPU, Request, parse_request
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.core.units import counted
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.engines.base.model import Estimate
from profiler.engines.registry import ENGINES, get_engine
from profiler.estimate.calibration_file import OwnCalibration, shipped_calibration
from profiler.estimate.rules import baselines_of
from profiler.hardware import Gpu, find_gpu, split_count

_CERTAIN = (
    Outcome.INVALID_SETTINGS,
    Outcome.OOM_LOAD,
    Outcome.OOM_PROFILE,
    Outcome.NO_MEMORY_FOR_CACHE,
    Outcome.KV_CACHE_TOO_SMALL,
)
"""The later failures turn on the CUDA context and on fragmentation, which have no interval."""
_CHARGES = ("weights_bytes", "activation_bytes", "non_torch_bytes", "cuda_graph_bytes")
_CHOSEN_BY_THE_CARD = ("max_num_seqs", "max_num_batched_tokens")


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
    return estimate._replace(prediction=with_calibration_warning(prediction, gpu, calibration))


def with_calibration_warning(
    prediction: Prediction, gpu: Gpu | None, calibration: Calibration | None
) -> Prediction:
    """Someone who gives a calibration would otherwise believe that it had been used."""
    if not (gpu and isinstance(calibration, OwnCalibration) and prediction.engine_version):
        return prediction
    engine = get_engine(prediction.engine)
    if engine.calibrator is None:
        warning: str | None = f"Your calibration does not apply: it is not for {engine.title}."
    else:
        warning = calibration.mismatch(prediction.engine_version, gpu.calibrated_as)
    return replace(prediction, warnings=(warning, *prediction.warnings)) if warning else prediction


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


def read_request(data: object) -> Request:
    """Its settings may be any arguments of the default engine. Raises InputError."""
    request = _with_settings(data)
    count, name = split_count(request.gpu)
    if count is None:
        return request
    _check_gpu_count(request, count, name)
    return request.replace(gpu=name)


def _check_gpu_count(request: Request, count: int, name: str) -> None:
    settings = request.settings
    with suppress(InputError):  # what the model refuses, a simulation may still answer
        settings = get_engine(request.engine).memory_model.prepare(request).settings
    used = settings.device_count
    if used == count:
        return
    factors = " × ".join(f"{key} {size}" for key, size in settings.device_factors.items())
    others = used // (settings.tensor_parallel_size or 1)
    change = "Change the layout"
    if count % others == 0:
        change = f"Set tensor_parallel_size to {count // others}"
    raise InputError(
        f"'{request.gpu}' is {counted(count, 'GPU')}, but the settings use {used}"
        f"{f' ({factors})' if factors else ''}. {change}, or give the GPU as '{name}'."
    )


def _with_settings(data: object) -> Request:
    if not isinstance(data, dict) or not isinstance(data.get("settings"), dict):
        return parse_request(data, ENGINES)
    faults = []
    try:
        request = parse_request(data | {"settings": None}, ENGINES)
        version = request.engine_version
    except InputError as error:
        faults, version = [str(error)], None
    try:
        settings = get_engine(DEFAULT_ENGINE).arguments.read_settings(data["settings"], version)
    except ValueError as error:
        faults.append(str(error))
    if faults:
        raise InputError(" ".join(faults))
    return request.replace(settings=settings)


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
        workloads=spec.workloads,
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


def certain_failure(
    request: Request, config: Config | None, calibration: Calibration | None = None
) -> str | None:
    """None if it may start, or if the model cannot be sure."""
    version = request.engine_version
    if not (version and get_engine(request.engine).memory_model.has_measured_intervals(version)):
        return None
    prediction, _ = predict_run(request, config, calibration)
    if prediction is None or prediction.outcome not in _CERTAIN:
        return None
    has_flags = request.extra_args or request.settings.others
    if has_flags or not architecture_of(request, config).is_exact:
        return None  # a flag can make room that the model knows nothing of
    best_case, _ = predict_run(_with_more_room(request, prediction), config, calibration)
    if best_case is None or best_case.outcome not in _CERTAIN:
        return None
    return f"Predicted {prediction.outcome}, even at best. {prediction.reason}"


def _with_more_room(request: Request, prediction: Prediction) -> Request:
    """The same start on a card that is larger by all that the interval allows."""
    if prediction.gpu_total_bytes is None:
        return request
    known, interval = prediction.predicted.known(), prediction.interval
    lighter = sum(known[name] - interval[name][0] for name in _CHARGES if name in interval)
    pool = interval.get("kv_cache_bytes")
    gain = max(lighter, pool[1] - known["kv_cache_bytes"] if pool else 0)
    share = prediction.settings["gpu_memory_utilization"]
    return request.replace(
        gpu_total_bytes=prediction.gpu_total_bytes + round(gain / share),
        settings=request.settings.replace(
            **{name: prediction.settings[name] for name in _CHOSEN_BY_THE_CARD}
        ),
    )
