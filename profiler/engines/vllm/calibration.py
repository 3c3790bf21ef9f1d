"""Turns a measured start of vLLM into equations for the constants of its formulas."""

from dataclasses import dataclass

from profiler.architecture import Architecture
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError
from profiler.core.figures import FIGURE_NAMES, Outcome, RankFigures
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.engines.base.calibration import Calibrator, Equation, Observation, Scored
from profiler.engines.vllm.command_line import unmodelled
from profiler.engines.vllm.sizing.budget import apply_budget, evaluate, fill_pool
from profiler.engines.vllm.sizing.formulas import (
    RefusedSettingsError,
    StageFormulas,
    Start,
    assumes_cold_cache,
    build_formulas,
)
from profiler.engines.vllm.sizing.overheads import CONSTANTS
from profiler.hardware import Gpu

_LARGEST_GAP_BYTES = 5 * GIB
_LARGEST_GAP_SHARE = 0.12
# A figure that is inferred from the pool's size comes after those that are taken from the pool.
# Further passes settle which formula is the largest, and the values of undetermined constants.
_PASSES = {
    "context_bytes": 2,
    "activation_bytes": 3,
    "cuda_graph_bytes": 1,
    "cuda_graph_estimate_bytes": 1,
    "non_torch_bytes": 2,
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
    ) -> Observation:
        try:
            start = build_formulas(request, model, gpu)
        except RefusedSettingsError as error:
            raise InputError("the model takes the settings for invalid.") from error
        stage = None
        if knows_its_rank or len(start.stages) == 1:
            stage = start.stages[figures.rank // start.resolved.tensor_parallel_size]
        observation = VllmObservation(model, start.setup, outcome, start, figures, stage)
        if observation.is_implausible(shipped):
            raise InputError(
                "the pool is far from what the settings allow; check them, and the figures' units."
            )
        return observation


@dataclass(frozen=True, eq=False)
class VllmObservation(Observation):
    constants = CONSTANTS
    passes = _PASSES

    start: Start
    figures: RankFigures
    """Of the rank that limits capacity."""
    stage: StageFormulas | None
    """The pipeline stage that the figures are of, if that is known."""

    @property
    def constants_used(self) -> set[str]:
        figures = (each for stage in self.start.stages for each in stage.overheads.values())
        return {name for formulas in figures for formula in formulas for name in formula.fitted}

    def equation(self, figure: str, current: Calibration) -> Equation | None:
        size = getattr(self.figures, figure, None)
        # The context is the same on every stage.
        stage = self.start.stages[0] if figure == "context_bytes" else self.stage
        if size is not None and size > 0 and stage is not None and figure in stage.overheads:
            largest = stage.largest(figure, current, self.setup)
            is_assumed = assumes_cold_cache(self.start, largest)
            return None if is_assumed else Equation(largest, size)
        remainder = "warmup_bytes" if self.start.resolved.is_extensible else "non_torch_bytes"
        return self._implied(figure, current) if figure == remainder else None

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
        return Scored(pairs, sizing.need())

    def is_implausible(self, shipped: Calibration) -> bool:
        """No constant explains such a gap, and fitting one to it would spoil other predictions."""
        stage = evaluate(self.start, shipped).limiting_stage
        room = self._room_for_pool(stage.formulas.block_bytes)
        if room is None or stage.budget_bytes is None:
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
