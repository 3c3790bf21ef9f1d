"""A problem with its constants applied: the figures of every rank, and whether it starts."""

from typing import NamedTuple

from profiler.core.constants import Calibration, Linear
from profiler.core.figures import Outcome, RankFigures
from profiler.core.units import format_bytes
from profiler.engines.base.model import Headroom, Need
from profiler.engines.vllm.sizing import budget
from profiler.engines.vllm.sizing.budget import Pool, StageSizing
from profiler.engines.vllm.sizing.problem import Problem

_BORROWED_CONTEXT_DOUBT = 0.75
_OVERHEAD_FIGURES = (
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_estimate_bytes",
    "context_bytes",
)


class Solution(NamedTuple):
    problem: Problem
    stages: tuple[StageSizing, ...]
    limiting: int
    pool: Pool | None
    """None if the start ends before there is one, or if its size cannot be told."""
    outcome: Outcome | None
    reason: str | None = None

    @property
    def limiting_stage(self) -> StageSizing:
        return self.stages[self.limiting]

    def peak(self, calibration: Calibration) -> Linear | None:
        """The formula that sets the limiting stage's activation; None on a CPU."""
        stage = self.limiting_stage.problem
        if not stage.overheads:
            return None
        return stage.largest("activation_bytes", calibration, self.problem.setup)

    def pool_with(self, extra_bytes: float) -> Pool:
        """The pool if the limiting stage had that much more room."""
        stage = self.limiting_stage
        room = stage.available_bytes + round(extra_bytes)
        return budget.fill_pool(
            self.problem, budget.blocks_within(self.problem, stage.problem, room)
        )

    def device_bytes(self, stage: StageSizing) -> int | None:
        """What NVML shows once torch has cached a full step's activations."""
        if self.pool is None or not stage.sizes:
            return None
        on_top = ("activation_bytes", "cuda_graph_bytes", "warmup_bytes")
        pool = budget.pool_bytes(self.problem, stage.problem, self.pool.blocks)
        return stage.resident_bytes + pool + sum(stage.sizes.get(name, 0) for name in on_top)

    def spare_bytes(self) -> int | None:
        """What stays free on the fullest device; negative if it overflows."""
        gpu = self.problem.resolved.gpu
        if gpu is None or self.pool is None:
            return None
        return gpu.total_bytes - max(self.device_bytes(stage) or 0 for stage in self.stages)

    def headroom(self) -> Headroom:
        problem, stage, gpu = self.problem, self.limiting_stage, self.problem.resolved.gpu
        length = self.pool.max_model_len if self.pool else problem.resolved.max_model_len
        blocks = problem.layout.blocks_per_request(length)
        blocks += problem.resolved.traits.fit_leaves_out_null_block
        override = problem.request.settings.num_gpu_blocks_override
        return Headroom(
            loaded=gpu.total_bytes - stage.resident_bytes if gpu else 0,
            activation=stage.sizes.get("activation_bytes", 0),
            spare=self.spare_bytes() or 0,
            pool=override * stage.problem.block_bytes if override else stage.available_bytes,
            request=blocks * stage.problem.block_bytes,
        )

    def need(self) -> Need:
        problem = self.problem
        model, resolved, layout = problem.model, problem.resolved, problem.layout
        tp = resolved.tensor_parallel_size
        context = self.pool.max_model_len if self.pool else resolved.max_model_len
        blocks = layout.blocks_per_request(context)
        per_rank = [
            stage.problem.weights_bytes
            + sum(size for name, size in stage.sizes.items() if name != "cuda_graph_estimate_bytes")
            + blocks * stage.problem.block_bytes
            for stage in self.stages
        ]
        on_line = {"fp8": 8, "bitsandbytes": 4}.get(problem.request.settings.quantization or "")
        stored_bits = model.quantization.weight_bits if model.quantization else on_line
        return Need(
            parameters=model.parameter_count,
            bits=stored_bits or 8 * resolved.element_bytes,
            context=context,
            kv_bytes_per_token=layout.unsplit_bytes_per_token,
            device_bytes=tp * sum(per_rank),
        )

    def stage_figures(self, index: int) -> RankFigures:
        problem, stage, pool = self.problem, self.stages[index], self.pool
        layers, block_bytes = stage.problem.weights.layers, stage.problem.block_bytes
        figures: dict[str, int | float | None] = {
            "rank": index * problem.resolved.tensor_parallel_size,
            "weights_bytes": stage.problem.weights_bytes,
            "parameter_bytes": stage.problem.weights.parameter_bytes,
            "budget_bytes": stage.budget_bytes,
            "kv_bytes_per_token": problem.layout.bytes_per_token(layers),
            "kv_block_bytes": block_bytes,
            **{name: stage.sizes.get(name) for name in _OVERHEAD_FIGURES},
        }
        if stage.sizes:
            figures["cuda_graph_bytes"] = stage.sizes.get("cuda_graph_bytes", 0)
        if self.outcome is Outcome.NO_MEMORY_FOR_CACHE:
            figures["kv_cache_bytes"] = stage.available_bytes
        elif pool is not None:
            used = self._used_blocks(pool)
            figures |= {
                "kv_cache_bytes": budget.pool_bytes(problem, stage.problem, pool.blocks),
                "kv_cache_blocks": pool.blocks,
                "kv_cache_tokens": pool.logged_tokens,
                "max_concurrency": pool.concurrency,
                "kv_cache_used_peak_bytes": None if used is None else used * block_bytes,
                "device_peak_bytes": self.device_bytes(stage),
            }
        return RankFigures.of(figures)

    def _used_blocks(self, pool: Pool) -> int | None:
        """With the longest requests that fit a batch all at their last token."""
        workload = self.problem.request.workload
        if workload is None or self.outcome is not Outcome.OK:
            return None
        running = sorted(workload.prompt_lengths, reverse=True)[
            : self.problem.resolved.max_num_seqs
        ]
        # The last token is returned without being cached.
        lengths = [prompt + workload.output_tokens - 1 for prompt in running]
        blocks = {
            length: self.problem.layout.blocks_while_decoding(length) for length in set(lengths)
        }
        return min(sum(blocks[length] for length in lengths), pool.blocks - 1)


def solve(problem: Problem, calibration: Calibration) -> Solution:
    stages = tuple(budget.size_stage(problem, stage, calibration) for stage in problem.stages)
    limiting = budget.limiting_stage(stages)
    if failure := budget.failure_before_the_pool(
        problem, stages, _context_doubt(problem, calibration)
    ):
        heaviest = max(range(len(stages)), key=lambda index: stages[index].problem.weights_bytes)
        return Solution(problem, stages, heaviest, None, *failure)
    settings = problem.request.settings
    is_fixed = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
    if problem.resolved.gpu is None and not is_fixed:
        return Solution(problem, stages, limiting, None, None)

    stage = stages[limiting]
    pool = budget.fill_pool(
        problem, budget.blocks_within(problem, stage.problem, stage.available_bytes)
    )
    started = Solution(problem, stages, limiting, pool, Outcome.OK)
    failure = budget.failure_of_the_pool(problem, stage, pool) or _overflow(started, calibration)
    return Solution(problem, stages, limiting, pool, *failure) if failure else started


def _context_doubt(problem: Problem, calibration: Calibration) -> float:
    """A context that was measured on another GPU generation may be several times too large."""
    formulas = problem.stages[0].overheads.get("context_bytes", ())
    found = (calibration.nearest(name, problem.setup) for each in formulas for name in each.fitted)
    return _BORROWED_CONTEXT_DOUBT * sum(
        constant.value
        for constant, _ in filter(None, found)
        if constant.setup.compute_capability != problem.setup.compute_capability
    )


def _overflow(solution: Solution, calibration: Calibration) -> tuple[Outcome, str] | None:
    """Graphs and the context lie outside the budget of most releases, and may not fit beside it."""
    spare, sizes = solution.spare_bytes(), solution.limiting_stage.sizes
    doubt = calibration.value("transfer_margin.cuda_graph_bytes", solution.problem.setup)
    doubt = min(doubt, sizes.get("cuda_graph_bytes", 0) / 2)
    if spare is None or -spare <= doubt + _context_doubt(solution.problem, calibration):
        return None
    in_capture = 0 < -spare - sizes["activation_bytes"] <= sizes.get("cuda_graph_bytes", 0)
    is_fixed = solution.limiting_stage.budget_bytes is None
    return Outcome.OOM_GRAPH_CAPTURE if in_capture else Outcome.OOM_WARMUP, (
        f"With the pool in place the device is {format_bytes(-spare)} short. "
        f"Lower {'kv_cache_memory_bytes' if is_fixed else 'gpu_memory_utilization'}."
    )
