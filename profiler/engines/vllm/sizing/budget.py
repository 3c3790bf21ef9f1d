"""Applies the constants and the release's budget rule: each rank's figures, and the outcome."""

from bisect import bisect_right
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

from profiler.core.calibration import Calibration, Linear
from profiler.core.figures import Outcome, RankFigures
from profiler.core.prediction import PredictedLoad
from profiler.core.settings import AUTO_FIT
from profiler.core.units import GIB, MIB, format_bytes
from profiler.core.workload import AnyWorkload, Workload
from profiler.engines.base.model import Headroom, Need
from profiler.engines.vllm.releases import BudgetRule
from profiler.engines.vllm.sizing.formulas import StageFormulas, Start
from profiler.engines.vllm.sizing.kv_in_use import blocks_needed
from profiler.engines.vllm.sizing.overheads import size_of
from profiler.engines.vllm.weights import context_limits

# vLLM's own numbers for an extensible pool, and the driver's mapping granule.
_MARGIN_FLOOR_BYTES = GIB
_MARGIN_SHARE_OF_PEAK = 0.75
_GRANULE_BYTES = 2 * MIB
_CHECKS_FREE_MEMORY = (BudgetRule.SNAPSHOT, BudgetRule.CONSUMED)
_BORROWED_CONTEXT_ERROR = 0.75
_OVERHEAD_FIGURES = (
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_estimate_bytes",
    "context_bytes",
)


class StageSizing(NamedTuple):
    formulas: StageFormulas
    sizes: Mapping[str, int]
    """The overheads, by figure."""
    budget_bytes: int | None
    charges: Mapping[str, int]
    """What is taken from the budget, by figure."""
    available_bytes: int

    @property
    def resident_bytes(self) -> int:
        """On the device before there is a pool or a graph."""
        sizes = self.sizes
        return self.formulas.weights_bytes + sizes["context_bytes"] + sizes["non_torch_bytes"]


class Pool(NamedTuple):
    blocks: int
    max_model_len: int
    concurrency: float
    logged_tokens: int


def size_stage(start: Start, stage: StageFormulas, calibration: Calibration) -> StageSizing:
    sizes = {
        figure: size_of(figure, formulas, calibration, start.setup)
        for figure, formulas in stage.overheads.items()
    }
    return apply_budget(start, stage, sizes)


def apply_budget(start: Start, stage: StageFormulas, sizes: Mapping[str, int]) -> StageSizing:
    resolved, fixed = start.resolved, start.request.settings.kv_cache_memory_bytes
    if fixed is not None or resolved.gpu is None:
        return StageSizing(stage, sizes, None, {}, fixed or 0)
    total = resolved.gpu.total_bytes
    budget = ceil(total * resolved.gpu_memory_utilization)
    charged = ["activation_bytes", "non_torch_bytes"]
    if resolved.subtracts_graph_estimate:
        charged.append("cuda_graph_estimate_bytes")
    if resolved.is_extensible:
        charged += ["cuda_graph_bytes", "warmup_bytes"]
    charges = {"weights_bytes": stage.weights_bytes}
    charges |= {figure: sizes[figure] for figure in charged if figure in sizes}
    if resolved.is_extensible:
        margin = max(_MARGIN_FLOOR_BYTES, int(_MARGIN_SHARE_OF_PEAK * sizes["activation_bytes"]))
        charges["margin_bytes"] = max(0, budget - (total - sizes["context_bytes"] - margin))
    return StageSizing(stage, sizes, budget, charges, budget - sum(charges.values()))


def pool_bytes(start: Start, stage: StageFormulas, blocks: int) -> int:
    if not start.resolved.is_extensible or not stage.block_bytes:
        return blocks * stage.block_bytes
    segments = start.layout.segments(stage.weights.layers)
    return segments * ceil(blocks * stage.block_bytes / segments / _GRANULE_BYTES) * _GRANULE_BYTES


def blocks_within(start: Start, stage: StageFormulas, available_bytes: int) -> int:
    if override := start.request.settings.num_gpu_blocks_override:
        return override
    room = max(available_bytes, 0)
    if start.resolved.is_extensible:
        whole = start.layout.segments(stage.weights.layers) * _GRANULE_BYTES
        room -= room % whole
    return room // stage.block_bytes


def limiting_stage(stages: tuple[StageSizing, ...]) -> int:
    def room(index: int) -> tuple[float, int]:
        stage = stages[index]
        blocks = stage.available_bytes / (stage.formulas.block_bytes or 1e-9)
        return blocks, -stage.formulas.weights_bytes

    return min(range(len(stages)), key=room)


def longest_context(start: Start, blocks: int) -> int:
    """The longest request that a pool of this size, and the model, can take."""
    resolved = start.resolved
    usable = blocks - resolved.traits.fit_leaves_out_null_block
    limit = max(context_limits(start.model, resolved.version).longest or 0, resolved.max_model_len)
    if start.layout.blocks_per_request(limit) <= usable:
        return limit
    return bisect_right(range(1, limit + 1), usable, key=start.layout.blocks_per_request)


def fill_pool(start: Start, blocks: int) -> Pool:
    layout, resolved = start.layout, start.resolved
    length = resolved.max_model_len
    if start.request.settings.max_model_len == AUTO_FIT:
        length = min(length, longest_context(start, blocks)) or length
    if resolved.is_v0 or not resolved.traits.groups_layers:
        concurrency = blocks * layout.block_size / length
    else:
        concurrency = blocks / layout.blocks_per_request(length)
    if resolved.traits.logs_tokens_from_concurrency:
        tokens = int(concurrency * length)
    else:
        tokens = blocks // len(layout.groups) * layout.block_size
        tokens *= resolved.features.decode_context_parallel_size
    return Pool(blocks, length, concurrency, tokens)


def failure_before_the_pool(
    start: Start, stages: tuple[StageSizing, ...], context_error: float
) -> tuple[Outcome, str] | None:
    """A failure is predicted only if it holds with a context that is smaller by `context_error`."""
    resolved = start.resolved
    if resolved.gpu is None:
        return None
    total = resolved.gpu.total_bytes
    for stage in stages:
        free = total - stage.sizes["context_bytes"]
        wanted = ceil(total * resolved.gpu_memory_utilization)
        is_checked = resolved.budget_rule in _CHECKS_FREE_MEMORY and not resolved.is_extensible
        if is_checked and wanted > free + context_error:
            return Outcome.INSUFFICIENT_FREE_MEMORY, (
                f"The budget of {format_bytes(wanted)} is above the {format_bytes(free)} that the "
                "CUDA context leaves free. Lower gpu_memory_utilization."
            )
        if stage.formulas.weights_bytes > free + context_error:
            return Outcome.OOM_LOAD, (
                f"The weights take {format_bytes(stage.formulas.weights_bytes)} on a GPU that has "
                f"{format_bytes(free)} free. Use more GPUs or quantized weights."
            )
    peak = max(stage.resident_bytes + stage.sizes["activation_bytes"] for stage in stages)
    if peak > total + context_error:
        return Outcome.OOM_PROFILE, (
            f"The profile run needs {format_bytes(peak)} of {format_bytes(total)}. "
            "Lower max_num_seqs or max_num_batched_tokens, or use more GPUs."
        )
    return None


def failure_of_the_pool(start: Start, stage: StageSizing, pool: Pool) -> tuple[Outcome, str] | None:
    resolved = start.resolved
    more = "Raise kv_cache_memory_bytes" if stage.budget_bytes is None else "Use more GPUs"
    if stage.budget_bytes is not None and resolved.gpu_memory_utilization < 0.95:
        more = "Raise gpu_memory_utilization, use more GPUs"
    if pool.blocks <= resolved.traits.fit_leaves_out_null_block:
        return Outcome.NO_MEMORY_FOR_CACHE, (
            f"{format_bytes(stage.available_bytes)} is left for the KV pool. "
            f"{more}, or lower max_num_seqs."
        )
    needed = start.layout.blocks_per_request(pool.max_model_len)
    if needed > pool.blocks - resolved.traits.fit_leaves_out_null_block:
        return Outcome.KV_CACHE_TOO_SMALL, (
            f"One request of {pool.max_model_len:,} tokens needs a KV pool of "
            f"{format_bytes(needed * stage.formulas.block_bytes)}. {more}, or lower max_model_len "
            f"to {longest_context(start, pool.blocks):,}."
        )
    has_state = any(group.kind.rule == "state" for group in start.layout.groups)
    is_checked = (
        resolved.traits.needs_a_state_block_per_request and "FULL" in resolved.cudagraph_mode
    )
    if has_state and is_checked and resolved.max_num_seqs > pool.blocks:
        return Outcome.KV_CACHE_TOO_SMALL, (
            f"Full graphs need a state block for each of {resolved.max_num_seqs:,} requests. "
            f"Lower max_num_seqs to {pool.blocks:,}."
        )
    return None


class Sizing(NamedTuple):
    start: Start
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
        stage = self.limiting_stage.formulas
        if not stage.overheads:
            return None
        return stage.largest("activation_bytes", calibration, self.start.setup)

    def pool_with(self, extra_bytes: float) -> Pool:
        """The pool if the limiting stage had that much more room."""
        stage = self.limiting_stage
        room = stage.available_bytes + round(extra_bytes)
        return fill_pool(self.start, blocks_within(self.start, stage.formulas, room))

    def device_bytes(self, stage: StageSizing) -> int | None:
        """What NVML shows once torch has cached a full step's activations."""
        if self.pool is None or not stage.sizes:
            return None
        on_top = ("activation_bytes", "cuda_graph_bytes", "warmup_bytes")
        pool = pool_bytes(self.start, stage.formulas, self.pool.blocks)
        return stage.resident_bytes + pool + sum(stage.sizes.get(name, 0) for name in on_top)

    def spare_bytes(self) -> int | None:
        """What stays free on the fullest device; negative if it overflows."""
        gpu = self.start.resolved.gpu
        if gpu is None or self.pool is None:
            return None
        return gpu.total_bytes - max(self.device_bytes(stage) or 0 for stage in self.stages)

    def headroom(self) -> Headroom:
        start, stage, gpu = self.start, self.limiting_stage, self.start.resolved.gpu
        length = self.pool.max_model_len if self.pool else start.resolved.max_model_len
        blocks = start.layout.blocks_per_request(length)
        blocks += start.resolved.traits.fit_leaves_out_null_block
        override = start.request.settings.num_gpu_blocks_override
        return Headroom(
            loaded=gpu.total_bytes - stage.resident_bytes if gpu else 0,
            activation=stage.sizes.get("activation_bytes", 0),
            spare=self.spare_bytes() or 0,
            pool=override * stage.formulas.block_bytes if override else stage.available_bytes,
            request=blocks * stage.formulas.block_bytes,
        )

    def need(self) -> Need:
        start = self.start
        model, resolved, layout = start.model, start.resolved, start.layout
        ranks = resolved.tensor_parallel_size * resolved.features.data_parallel_size
        context = self.pool.max_model_len if self.pool else resolved.max_model_len
        blocks = layout.blocks_per_request(context)
        per_rank = [
            stage.formulas.weights_bytes
            + sum(size for name, size in stage.sizes.items() if name != "cuda_graph_estimate_bytes")
            + blocks * stage.formulas.block_bytes
            for stage in self.stages
        ]
        online = {"fp8": 8, "bitsandbytes": 4}.get(start.request.settings.quantization or "")
        stored_bits = model.quantization.weight_bits if model.quantization else online
        return Need(
            parameters=model.parameter_count,
            bits=stored_bits or 8 * resolved.element_bytes,
            context=context,
            kv_bytes_per_token=layout.unsplit_bytes_per_token,
            device_bytes=ranks * sum(per_rank),
        )

    def stage_figures(self, index: int) -> RankFigures:
        start, stage, pool = self.start, self.stages[index], self.pool
        layers, block_bytes = stage.formulas.weights.layers, stage.formulas.block_bytes
        drafter = stage.formulas.drafter
        figures: dict[str, int | float | None] = {
            "rank": index * start.resolved.tensor_parallel_size,
            "weights_bytes": stage.formulas.weights_bytes,
            "parameter_bytes": sum(each.parameter_bytes for each in stage.formulas.loaded),
            "drafter_weights_bytes": drafter.total_bytes if drafter else None,
            "lora_bytes": stage.formulas.weights.lora_bytes or None,
            "budget_bytes": stage.budget_bytes,
            "kv_bytes_per_token": start.layout.bytes_per_token(layers),
            "kv_block_bytes": block_bytes,
            **{name: stage.sizes.get(name) for name in _OVERHEAD_FIGURES},
        }
        if stage.sizes:
            figures["cuda_graph_bytes"] = stage.sizes.get("cuda_graph_bytes", 0)
        if self.outcome is Outcome.NO_MEMORY_FOR_CACHE:
            figures["kv_cache_bytes"] = stage.available_bytes
        elif pool is not None:
            figures |= {
                "kv_cache_bytes": pool_bytes(start, stage.formulas, pool.blocks),
                "kv_cache_blocks": pool.blocks,
                "kv_cache_tokens": pool.logged_tokens,
                "max_concurrency": pool.concurrency,
                "kv_cache_used_peak_bytes": _highest_use(self.loads(index)),
                "device_peak_bytes": self.device_bytes(stage),
            }
        return RankFigures.of(figures)

    def loads(self, index: int) -> tuple[PredictedLoad | None, ...]:
        """What each workload takes of a stage's pool."""
        block_bytes = self.stages[index].formulas.block_bytes

        def load(workload: AnyWorkload) -> PredictedLoad | None:
            if not (self.pool and self.outcome is Outcome.OK and isinstance(workload, Workload)):
                return None
            needed, usable = blocks_needed(self.start, workload), self.pool.blocks - 1
            if needed is None:
                return None
            return PredictedLoad(
                kv_cache_used_peak_bytes=min(needed, usable) * block_bytes,
                kv_cache_needed_bytes=needed * block_bytes,
                exceeds_pool=needed > usable,
            )

        return tuple(map(load, self.start.request.all_workloads))


def _highest_use(loads: tuple[PredictedLoad | None, ...]) -> int | None:
    """The highest of some workloads could not be compared with the observed highest of all."""
    sizes = [load.kv_cache_used_peak_bytes for load in loads if load]
    return max(sizes, default=None) if len(sizes) == len(loads) else None


def evaluate(start: Start, calibration: Calibration) -> Sizing:
    stages = tuple(size_stage(start, stage, calibration) for stage in start.stages)
    limiting = limiting_stage(stages)
    if failure := failure_before_the_pool(start, stages, _context_error(start, calibration)):
        heaviest = max(range(len(stages)), key=lambda index: stages[index].formulas.weights_bytes)
        return Sizing(start, stages, heaviest, None, *failure)
    settings = start.request.settings
    is_fixed = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
    if start.resolved.gpu is None and not is_fixed:
        return Sizing(start, stages, limiting, None, None)

    stage = stages[limiting]
    pool = fill_pool(start, blocks_within(start, stage.formulas, stage.available_bytes))
    started = Sizing(start, stages, limiting, pool, Outcome.OK)
    failure = failure_of_the_pool(start, stage, pool) or _overflow(started, calibration)
    return Sizing(start, stages, limiting, pool, *failure) if failure else started


def _context_error(start: Start, calibration: Calibration) -> float:
    """A context that was measured on another GPU generation may be several times too large."""
    formulas = start.stages[0].overheads.get("context_bytes", ())
    found = (calibration.nearest(name, start.setup) for each in formulas for name in each.fitted)
    return _BORROWED_CONTEXT_ERROR * sum(
        constant.value
        for constant, _ in filter(None, found)
        if constant.setup.compute_capability != start.setup.compute_capability
    )


def _overflow(sizing: Sizing, calibration: Calibration) -> tuple[Outcome, str] | None:
    """Graphs and the context lie outside the budget of most releases, and may not fit beside it."""
    spare, sizes = sizing.spare_bytes(), sizing.limiting_stage.sizes
    margin = calibration.value("transfer_margin.cuda_graph_bytes", sizing.start.setup)
    margin = min(margin, sizes.get("cuda_graph_bytes", 0) / 2)
    if spare is None or -spare <= margin + _context_error(sizing.start, calibration):
        return None
    in_capture = 0 < -spare - sizes["activation_bytes"] <= sizes.get("cuda_graph_bytes", 0)
    is_fixed = sizing.limiting_stage.budget_bytes is None
    return Outcome.OOM_GRAPH_CAPTURE if in_capture else Outcome.OOM_WARMUP, (
        f"With the pool in place the device is {format_bytes(-spare)} short. "
        f"Lower {'kv_cache_memory_bytes' if is_fixed else 'gpu_memory_utilization'}."
    )
