"""From a request to a prediction."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR

from profiler.architecture import Architecture, Config, load_config, read_architecture
from profiler.core.constants import Calibration
from profiler.core.errors import InputError
from profiler.core.figures import Figures, Outcome
from profiler.core.prediction import Prediction, Sizing
from profiler.core.request import CPU, Request, parse_request
from profiler.engines import size_without_fitting
from profiler.engines.vllm.releases import NEWEST_RELEASE, OLDEST_RELEASE, release_of
from profiler.engines.vllm.serve_line import effects_in, parse_serve_line
from profiler.engines.vllm.sizing.budget import longest_context
from profiler.engines.vllm.sizing.problem import (
    Problem,
    RefusedSettingsError,
    at_its_kindest,
    pose,
    rests_on_assumed_cold_cache,
)
from profiler.engines.vllm.sizing.solution import Solution, solve
from profiler.estimate.calibration_file import shipped_calibration
from profiler.estimate.intervals import doubts_about, intervals
from profiler.estimate.rules import baselines_of, need_of
from profiler.hardware import Gpu, find_gpu

_OLDEST_CPU_RELEASE = "0.34.0"


def predict(
    request: Request, config: Config | None = None, calibration: Calibration | None = None
) -> Prediction:
    """Raises InputError for a bad request, and for one that is not modelled."""
    if request.engine != "vllm":
        return sizing_of(request, config, calibration).prediction
    try:
        problem = problem_of(request, config)
    except RefusedSettingsError as refusal:
        return Prediction(
            outcome=Outcome.INVALID_SETTINGS,
            reason=str(refusal),
            predicted=Figures(),
            engine_version=request.engine_version or NEWEST_RELEASE,
            gpu=request.gpu,
            settings=request.settings.given(),
        )
    return prediction_of(problem, calibration or shipped_calibration())


def sizing_of(
    request: Request, config: Config | None = None, calibration: Calibration | None = None
) -> Sizing:
    """For any engine but vLLM."""
    gpu = _gpu_of(request)
    sizing = size_without_fitting(
        request, architecture_of(request, config), gpu, calibration or shipped_calibration()
    )
    baselines = baselines_of(sizing.need) if sizing.need else None
    prediction = replace(sizing.prediction, engine=request.engine, baselines=baselines)
    return sizing._replace(prediction=prediction)


def _gpu_of(request: Request) -> Gpu | None:
    if re.search(r"\b(amd|radeon|instinct|mi\d{3}|gaudi|tpu)", request.gpu, re.I):
        raise InputError(f"Only NVIDIA GPUs are modelled, and '{request.gpu}' is not one.")
    return None if request.on_cpu else find_gpu(request.gpu, request.gpu_total_bytes)


def problem_of(request: Request, config: Config | None = None, gpu: Gpu | None = None) -> Problem:
    """Raises RefusedSettingsError where the engine would refuse the settings.

    `gpu` is for a card that the catalogue cannot find by the request's name.
    """
    if request.extra_args:  # a setting may hide among the flags, as -O0 or -tp 2
        line = parse_serve_line([request.model, *request.extra_args])
        request = parse_request(
            dict(request)
            | {"settings": request.settings.given() | line.settings, "extra_args": line.extra_args}
        )
    _refuse_what_is_not_modelled(request)
    gpu = gpu or _gpu_of(request)
    return pose(request, architecture_of(request, config), gpu, request.compile_cache != "warm")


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


def _refuse_what_is_not_modelled(request: Request) -> None:
    version = request.engine_version or NEWEST_RELEASE
    oldest = _OLDEST_CPU_RELEASE if request.on_cpu else OLDEST_RELEASE
    if release_of(version) < release_of(oldest):
        where = " on a CPU" if request.on_cpu else ""
        raise InputError(f"vLLM {version}{where} is not modelled; the oldest that is, is {oldest}.")
    for flag, effect in effects_in(request).items():
        if flag == "--config":
            raise InputError("--config is not read. Give the file's settings as flags.")
        if effect in ("changes_layout", "adds_ranks"):
            raise InputError(
                f"{flag} changes how memory is laid out, and is not modelled. "
                "Leave it out to see the plain layout."
            )


def prediction_of(problem: Problem, calibration: Calibration) -> Prediction:
    solution = solve(problem, calibration)
    resolved = problem.resolved
    peak = solution.peak(calibration)
    is_open = peak and (resolved.sampler_is_assumed or rests_on_assumed_cold_cache(problem, peak))
    kindest = solve(at_its_kindest(problem), calibration) if is_open else None
    doubts = doubts_about(solution, kindest, calibration)
    by_stage = [solution.stage_figures(index) for index in range(len(solution.stages))]
    figures = Figures.of(vars(by_stage[solution.limiting]))
    return Prediction(
        outcome=solution.outcome,
        reason=solution.reason,
        predicted=figures,
        interval=intervals(solution, figures, doubts),
        longest_context=_longest_context(solution),
        is_calibrated=doubts.is_calibrated,
        engine_version=resolved.version,
        gpu=resolved.gpu.name if resolved.gpu else CPU,
        gpu_total_bytes=resolved.gpu.total_bytes if resolved.gpu else None,
        settings=_settings(solution),
        ranks=tuple(
            replace(stage, rank=stage.rank + shard) if shard else stage
            for stage in by_stage
            for shard in range(resolved.tensor_parallel_size)
        ),
        baselines=baselines_of(need_of(solution)),
        warnings=tuple(doubts.warnings),
    )


def _longest_context(solution: Solution) -> int | None:
    return longest_context(solution.problem, solution.pool.blocks) if solution.pool else None


def _settings(solution: Solution) -> dict[str, object]:
    problem = solution.problem
    settings = problem.request.settings.given() | problem.resolved.settings()
    settings["cudagraph_capture_sizes"] = list(problem.resolved.cudagraph_capture_sizes)
    settings["block_size"] = problem.layout.block_size
    if solution.pool:
        settings["max_model_len"] = solution.pool.max_model_len
    return settings
