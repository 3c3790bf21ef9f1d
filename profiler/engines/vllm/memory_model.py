"""Predicts a start of vLLM, from the arithmetic in `sizing` and `weights`."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from profiler.architecture.model import Architecture, ContextLimits
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, NotModelledError
from profiler.core.figures import Figures, Outcome
from profiler.core.prediction import Prediction, verdict
from profiler.core.request import CPU, Request, parse_request
from profiler.engines.base.model import Accounting, BlockUse, Estimate, MemoryModel
from profiler.engines.vllm.arguments import REFUSED
from profiler.engines.vllm.command_line import flags_of, parse_serve_line, unmodelled
from profiler.engines.vllm.releases import NEWEST_RELEASE, OLDEST_RELEASE, release_of, traits_of
from profiler.engines.vllm.sizing.budget import Sizing, evaluate, longest_context
from profiler.engines.vllm.sizing.explanation import explain
from profiler.engines.vllm.sizing.formulas import (
    RefusedSettingsError,
    Start,
    assumes_cold_cache,
    best_case,
    build_formulas,
)
from profiler.engines.vllm.sizing.uncertainty import intervals, uncertainty_of
from profiler.engines.vllm.weights import context_limits
from profiler.hardware import Gpu

if TYPE_CHECKING:
    from profiler.core.record import Record

_OLDEST_CPU_RELEASE = "0.34.0"
_LAST_WITHOUT_A_FULL_WARM_UP = (0, 11)
_SHOWN_FEATURES = {"data_parallel_size", "decode_context_parallel_size", "enable_expert_parallel"}
_GRAPH_ESTIMATE_VARIABLE = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"


class VllmModel(MemoryModel):
    def prepare(self, request: Request) -> Request:
        """The formulas then find the fields of `Settings` there, and all else among the flags."""
        others = request.settings.others
        if others or request.extra_args:
            flags = [*flags_of(others), *request.extra_args]
            line = parse_serve_line([request.model, *flags])  # it finds -O0 or -tp 2
            settings = request.settings.given() | dict.fromkeys(others) | line.settings
            request = parse_request(
                dict(request) | {"settings": settings, "extra_args": line.extra_args},
                [request.engine],
            )
        _refuse_what_is_not_modelled(request)
        return request

    def predict(
        self, request: Request, model: Architecture, gpu: Gpu | None, calibration: Calibration
    ) -> Estimate:
        try:
            start = build_formulas(request, model, gpu)
        except RefusedSettingsError as refusal:
            return Estimate(
                Prediction(
                    outcome=Outcome.INVALID_SETTINGS,
                    reason=str(refusal),
                    predicted=Figures(),
                    engine_version=request.engine_version or NEWEST_RELEASE,
                    gpu=request.gpu,
                    settings=request.settings.given(),
                )
            )
        sizing = evaluate(start, calibration)
        return Estimate(
            _prediction(sizing, calibration),
            sizing.need(),
            sizing.headroom(),
            _block_use(start),
            partial(explain, sizing, calibration),
        )

    def context_limits(self, request: Request, model: Architecture) -> ContextLimits:
        limits = context_limits(model, request.engine_version or NEWEST_RELEASE)
        may_exceed = request.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1"
        return limits._replace(longest=None) if may_exceed else limits

    def longest_context(
        self, request: Request, model: Architecture, gpu: Gpu | None, blocks: int
    ) -> int | None:
        with suppress(RefusedSettingsError):
            return longest_context(build_formulas(request, model, gpu), blocks)
        return None

    def has_measured_intervals(self, version: str) -> bool:
        return release_of(version) <= release_of(NEWEST_RELEASE)

    def accounting(self, record: "Record") -> Accounting:
        """A record with no version is given the rules of the oldest release."""
        version = record.release
        traits = traits_of(str(version or OLDEST_RELEASE))
        is_off = record.setting("enable_extensible_kv_cache") is False or record.on_cpu
        is_extensible = traits.has_extensible_kv_cache and not is_off
        utilization = 1.0 if is_extensible else traits.utilization
        switch = (record.env | record.detected_env).get(_GRAPH_ESTIMATE_VARIABLE)
        return Accounting(
            default_utilization=utilization if version else None,
            subtracts_graphs=is_extensible,
            subtracts_graph_estimate=(
                traits.subtracts_graph_estimate if switch is None else switch != "0"
            ),
            caches_warm_up_without_graphs=(
                not (is_extensible and record.setting("kv_cache_memory_bytes") is None)
                and (version is None or version.release[:2] > _LAST_WITHOUT_A_FULL_WARM_UP)
            ),
            states_only_blocks=bool(version) and not traits.groups_layers,
            leaves_padding_out_of_tokens=traits.logs_tokens_from_concurrency,
            token_count_caveat=(
                None
                if traits.logs_tokens_from_concurrency
                else "which before vLLM 0.21 is not a hybrid's capacity"
            ),
        )


def _refuse_what_is_not_modelled(request: Request) -> None:
    version = request.engine_version or NEWEST_RELEASE
    oldest = _OLDEST_CPU_RELEASE if request.on_cpu else OLDEST_RELEASE
    if release_of(version) < release_of(oldest):
        where = " on a CPU" if request.on_cpu else ""
        raise InputError(f"vLLM {version}{where} is not modelled; the oldest that is, is {oldest}.")
    for flag, row in unmodelled(request.settings, request.extra_args, request.env).items():
        if flag == "--config":
            raise InputError("--config is not read. Give the file's settings as flags.")
        if row and row.support is REFUSED:
            raise NotModelledError(
                f"{flag} changes how memory is laid out, and is not modelled. "
                "Leave it out to see the plain layout."
            )


def _prediction(sizing: Sizing, calibration: Calibration) -> Prediction:
    start, pool = sizing.start, sizing.pool
    resolved = start.resolved
    peak = sizing.peak(calibration)
    is_open = peak and (resolved.sampler_is_assumed or assumes_cold_cache(start, peak))
    best = evaluate(best_case(start), calibration) if is_open else None
    uncertainty = uncertainty_of(sizing, best, calibration)
    by_stage = [sizing.stage_figures(index) for index in range(len(sizing.stages))]
    figures = Figures.of(vars(by_stage[sizing.limiting]))
    ranks = resolved.ranks_per_engine * resolved.features.data_parallel_size
    outcome, reason = verdict(sizing.outcome, sizing.reason, uncertainty.risks)
    return Prediction(
        outcome=outcome,
        reason=reason,
        predicted=figures,
        interval=intervals(sizing, figures, uncertainty),
        longest_context=longest_context(start, pool.blocks) if pool else None,
        is_calibrated=uncertainty.is_calibrated,
        engine_version=resolved.version,
        gpu=resolved.gpu.name if resolved.gpu else CPU,
        gpu_total_bytes=resolved.gpu.total_bytes if resolved.gpu else None,
        settings=_settings(sizing),
        ranks=tuple(
            replace(stage, rank=first + stage.rank + shard) if first + shard else stage
            for first in range(0, ranks, resolved.ranks_per_engine)
            for stage in by_stage
            for shard in range(resolved.tensor_parallel_size)
        ),
        workloads=sizing.loads(sizing.limiting),
        warnings=tuple(uncertainty.warnings),
        risks=tuple(uncertainty.risks),
    )


def _settings(sizing: Sizing) -> dict[str, object]:
    start = sizing.start
    settings = start.request.settings.given() | start.resolved.settings()
    settings |= start.resolved.features.model_dump(include=_SHOWN_FEATURES, exclude_defaults=True)
    settings["cudagraph_capture_sizes"] = list(start.resolved.cudagraph_capture_sizes)
    settings["block_size"] = start.layout.block_size
    if sizing.pool:
        settings["max_model_len"] = sizing.pool.max_model_len
    return settings


def _block_use(start: Start) -> BlockUse:
    null_block = start.resolved.traits.fit_leaves_out_null_block
    return BlockUse(
        start.layout.blocks_per_request,
        lambda blocks: longest_context(start, blocks + null_block),
        reserved=not start.resolved.is_v0,
    )
