"""Turns a measured start of vLLM into equations for the constants of its formulas."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, isclose
from typing import Self

from profiler.architecture import Architecture
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError
from profiler.core.figures import FIGURE_NAMES, Outcome, RankFigures
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.engines.base.calibration import (
    OTHER_PROCESSES,
    Calibrator,
    Equation,
    Observation,
    Scored,
)
from profiler.engines.vllm.command_line import unmodelled
from profiler.engines.vllm.sizing.budget import apply_budget, evaluate, fill_pool
from profiler.engines.vllm.sizing.constants import CONSTANTS
from profiler.engines.vllm.sizing.formulas import (
    RefusedSettingsError,
    StageFormulas,
    Start,
    assumes_cold_cache,
    build_formulas,
)
from profiler.engines.vllm.sizing.margins import transfer_margins
from profiler.hardware import Gpu

_LARGEST_GAP_BYTES = 5 * GIB
_LARGEST_GAP_SHARE = 0.12
_LOG_ROUNDING_BYTES = 0.01 * GIB
_SAME_SHARE = 0.002
_LARGEST_CONTEXT_GAP_BYTES = GIB
_POOL_FIGURES = frozenset({"kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens"})
# A figure that is inferred from the pool's size comes after those that are taken from the pool.
# Further passes settle which formula is the largest, and the values of undetermined constants.
_PASSES = {
    "context_bytes": 2,
    "activation_bytes": 3,
    "cuda_graph_bytes": 1,
    "non_torch_bytes": 2,
    "cuda_graph_estimate_bytes": 1,
    "warmup_bytes": 1,
}


class VllmCalibrator(Calibrator):
    def why_unusable(self, request: Request) -> str | None:
        if request.on_cpu:
            return "a CPU has no fitted constants."
        if request.engine_version is None:
            return "the engine's version is not given."
        flags = unmodelled(request.settings, request.extra_args, {})
        left_out = (flag for flag, row in flags.items() if row)
        return next((f"{flag} takes memory that is not modelled." for flag in left_out), None)

    def observe(
        self,
        request: Request,
        model: Architecture,
        gpu: Gpu | None,
        outcome: Outcome,
        figures: RankFigures,
        knows_its_rank: bool,
        shipped: Calibration,
        unshown: Collection[str] = (),
    ) -> Observation:
        try:
            start = build_formulas(request, model, gpu)
        except RefusedSettingsError as error:
            raise InputError("the model takes the settings for invalid.") from error
        observation = _observation(start, outcome, figures, knows_its_rank)
        if OTHER_PROCESSES in unshown and not (gpu and gpu.shares_host_memory):
            observation = observation.without_other_processes(shipped)
        for name in set(unshown) - {OTHER_PROCESSES}:
            others = _with_other_values(start, name, gpu)
            observation = observation.where_it_agrees(
                [_observation(each, outcome, figures, knows_its_rank) for each in others], shipped
            )
        if observation.is_implausible(shipped):
            raise InputError(
                "the pool is far from what the settings allow; check them, and the figures' units."
            )
        return observation


def _observation(
    start: Start, outcome: Outcome, figures: RankFigures, knows_its_rank: bool
) -> "VllmObservation":
    resolved, stage = start.resolved, None
    if knows_its_rank or len(start.stages) == 1:
        rank = figures.rank % resolved.ranks_per_engine
        stage = start.stages[rank // resolved.tensor_parallel_size]
    return VllmObservation(start.model, start.setup, outcome, start, figures, stage)


def _with_other_values(start: Start, name: str, gpu: Gpu | None) -> Iterator[Start]:
    """The same start with a setting far from its default, as far as vLLM would accept."""
    resolved, request = start.resolved, start.request
    tokens, seqs = resolved.max_num_batched_tokens, resolved.max_num_seqs
    values = {
        "max_num_seqs": (1, min(8 * seqs, tokens)),
        "max_num_batched_tokens": (max(tokens // 8, seqs), 8 * tokens),
        "max_model_len": (max(resolved.max_model_len // 8, 1),),
        "gpu_memory_utilization": (resolved.gpu_memory_utilization / 2,),
    }
    for value in values.get(name, ()):
        other = request.replace(settings=request.settings.replace(**{name: value}))
        with suppress(RefusedSettingsError):
            yield build_formulas(other, start.model, gpu)


@dataclass(frozen=True, eq=False)
class VllmObservation(Observation):
    constants = CONSTANTS
    passes = _PASSES

    start: Start
    figures: RankFigures
    """Of the rank that limits capacity."""
    stage: StageFormulas | None
    """The pipeline stage that the figures are of, if that is known."""
    unfitted: frozenset[str] = frozenset()
    unscored: frozenset[str] = frozenset()
    """Both are figures that depend on a setting which the evidence does not show."""

    def where_it_agrees(self, others: Sequence[Self], shipped: Calibration) -> Self:
        """Keep the figures that are the same in all of `others`. With no others, keep none."""
        residuals, scores = self._residuals(shipped), self.score(shipped).figures
        fitted, scored = (set(residuals), set(scores)) if others else (set(), set())
        for other in others:
            fitted &= {
                figure
                for figure, residual in other._residuals(shipped).items()
                if abs(residual - residuals.get(figure, inf)) < _LOG_ROUNDING_BYTES
            }
            scored &= {
                figure
                for figure, (_, predicted) in other.score(shipped).figures.items()
                if figure in scores and isclose(predicted, scores[figure][1], rel_tol=_SAME_SHARE)
            }
        return replace(
            self,
            unfitted=self.unfitted | (residuals.keys() - fitted),
            unscored=self.unscored | (scores.keys() - scored),
        )

    def without_other_processes(self, shipped: Calibration) -> Self:
        """All that is not free at the start reads as the CUDA context, whoever holds it."""
        excess = self._residuals(shipped).get("context_bytes", 0)
        if excess < max(_LARGEST_CONTEXT_GAP_BYTES, (self.figures.context_bytes or 0) / 2):
            return self
        # Only an extensible pool is sized by what is free, and warm-up is fitted to that pool.
        pool = _POOL_FIGURES if self.start.resolved.is_extensible else frozenset()
        return replace(
            self,
            unfitted=self.unfitted | {"context_bytes", "warmup_bytes"},
            unscored=self.unscored | pool,
        )

    def _residuals(self, calibration: Calibration) -> dict[str, float]:
        equations = {figure: self.equation(figure, calibration) for figure in self.passes}
        return {
            figure: each.size_bytes - each.formula.evaluate(calibration, self.setup)
            for figure, each in equations.items()
            if each
        }

    @property
    def constants_used(self) -> set[str]:
        figures = (each for stage in self.start.stages for each in stage.overheads.values())
        return {name for formulas in figures for formula in formulas for name in formula.fitted}

    def equation(self, figure: str, current: Calibration) -> Equation | None:
        if figure in self.unfitted:
            return None
        size = getattr(self.figures, figure, None)
        # The context is the same on every stage.
        stage = self.start.stages[0] if figure == "context_bytes" else self.stage
        if size is not None and size > 0 and stage is not None and figure in stage.overheads:
            largest = stage.largest(figure, current, self.setup)
            is_assumed = assumes_cold_cache(self.start, largest)
            return None if is_assumed else Equation(largest, size)
        return self._implied(figure, current) if figure == self._remainder else None

    @property
    def _remainder(self) -> str:
        """Of the charges that were not observed, the one that varies most between set-ups."""
        resolved = self.start.resolved
        if resolved.is_extensible and self.figures.non_torch_bytes:
            return "warmup_bytes"
        is_unseen = resolved.subtracts_graph_estimate and not self.figures.cuda_graph_estimate_bytes
        return "cuda_graph_estimate_bytes" if is_unseen else "non_torch_bytes"

    def rests_on_a_guess(self, calibration: Calibration) -> bool:
        peak = evaluate(self.start, calibration).peak(calibration)
        return peak is not None and assumes_cold_cache(self.start, peak)

    def transfer_margin(self, figure: str) -> str:
        return transfer_margins(figure, self.start.resolved, self.setup)[-1]

    def score(self, calibration: Calibration) -> Scored:
        sizing = evaluate(self.start, calibration)
        seen = {name: value for name, value in self.figures.known().items() if value > 0}
        pairs: dict[str, tuple[float, float]] = {}
        if self.stage is not None:
            predicted = sizing.stage_figures(self.start.stages.index(self.stage)).known()
            pairs = {
                name: (seen[name], predicted.get(name, 0)) for name in FIGURE_NAMES if name in seen
            }
        elif tokens := seen.get("kv_cache_tokens"):
            pairs["kv_cache_tokens"] = tokens, sizing.pool.logged_tokens if sizing.pool else 0
        # The pool is scored by the room that there was for it, which need not all be in blocks.
        pairs.pop("kv_cache_bytes", None)
        stage = sizing.limiting_stage
        room = self._room_for_pool(stage.formulas.block_bytes)
        if room is not None and stage.budget_bytes is not None:
            pairs["kv_cache_bytes"] = room, stage.available_bytes
        return Scored({k: v for k, v in pairs.items() if k not in self.unscored}, sizing.need())

    def is_implausible(self, shipped: Calibration) -> bool:
        """No constant explains such a gap, and fitting one to it would spoil other predictions."""
        stage = evaluate(self.start, shipped).limiting_stage
        room = self._room_for_pool(stage.formulas.block_bytes)
        if room is None or stage.budget_bytes is None or "kv_cache_bytes" in self.unscored:
            return False
        limit = max(_LARGEST_GAP_BYTES, _LARGEST_GAP_SHARE * stage.budget_bytes)
        is_overridden = self.start.request.settings.num_gpu_blocks_override is not None
        return not is_overridden and abs(room - stage.available_bytes) > limit

    def _implied(self, figure: str, current: Calibration) -> Equation | None:
        """What the budget leaves over after the pool and all else that is charged to it."""
        start, seen = self.start, self.figures
        stage = evaluate(start, current).limiting_stage
        pool = self._room_for_pool(stage.formulas.block_bytes)
        if (
            pool is None
            or stage.budget_bytes is None
            or start.request.settings.num_gpu_blocks_override
        ):
            return None
        known = seen.known() if self.stage is stage.formulas else {}
        peak = stage.formulas.largest("activation_bytes", current, start.setup)
        if "activation_bytes" not in known and assumes_cold_cache(start, peak):
            return None
        sizes = {name: int(known.get(name, size)) for name, size in stage.sizes.items()} | {
            figure: 0
        }
        room = apply_budget(start, stage.formulas, sizes).available_bytes
        room += stage.formulas.weights_bytes - int(
            known.get("weights_bytes", stage.formulas.weights_bytes)
        )
        return Equation(stage.formulas.overheads[figure][0], room - pool)

    def _room_for_pool(self, block_bytes: int) -> float | None:
        """The bytes that the limiting stage had for its pool."""
        start, seen = self.start, self.figures
        if seen.kv_cache_bytes is not None and self.stage is not None:
            return seen.kv_cache_bytes
        if seen.kv_cache_blocks is not None:
            return seen.kv_cache_blocks * block_bytes
        if seen.kv_cache_tokens is None:
            return None
        many = 2**20
        return seen.kv_cache_tokens / fill_pool(start, many).logged_tokens * many * block_bytes
