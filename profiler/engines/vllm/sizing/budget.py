"""Applies the constants and the release's budget rule, and so sizes the pool."""

from bisect import bisect_right
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

from profiler.core.constants import Calibration
from profiler.core.figures import Outcome
from profiler.core.settings import AUTO_FIT
from profiler.core.units import GIB, MIB, format_bytes
from profiler.engines.vllm.releases import BudgetRule
from profiler.engines.vllm.sizing.problem import Problem, StageProblem
from profiler.engines.vllm.weights import context_limits

# vLLM's own numbers for an extensible pool, and the driver's mapping granule.
_MARGIN_FLOOR_BYTES = GIB
_MARGIN_SHARE_OF_PEAK = 0.75
_GRANULE_BYTES = 2 * MIB
_CHECKS_FREE_MEMORY = (BudgetRule.SNAPSHOT, BudgetRule.CONSUMED)


class StageSizing(NamedTuple):
    problem: StageProblem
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
        return self.problem.weights_bytes + sizes["context_bytes"] + sizes["non_torch_bytes"]


class Pool(NamedTuple):
    blocks: int
    max_model_len: int
    concurrency: float
    logged_tokens: int


def size_stage(problem: Problem, stage: StageProblem, calibration: Calibration) -> StageSizing:
    sizes = {
        figure: max(0, *(formula.evaluate(calibration, problem.setup) for formula in formulas))
        for figure, formulas in stage.overheads.items()
    }
    return apply_budget(problem, stage, sizes)


def apply_budget(problem: Problem, stage: StageProblem, sizes: Mapping[str, int]) -> StageSizing:
    resolved, fixed = problem.resolved, problem.request.settings.kv_cache_memory_bytes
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


def pool_bytes(problem: Problem, stage: StageProblem, blocks: int) -> int:
    if not problem.resolved.is_extensible or not stage.block_bytes:
        return blocks * stage.block_bytes
    segments = problem.layout.segments(stage.weights.layers)
    return segments * ceil(blocks * stage.block_bytes / segments / _GRANULE_BYTES) * _GRANULE_BYTES


def blocks_within(problem: Problem, stage: StageProblem, available_bytes: int) -> int:
    if override := problem.request.settings.num_gpu_blocks_override:
        return override
    room = max(available_bytes, 0)
    if problem.resolved.is_extensible:
        whole = problem.layout.segments(stage.weights.layers) * _GRANULE_BYTES
        room -= room % whole
    return room // stage.block_bytes


def limiting_stage(stages: tuple[StageSizing, ...]) -> int:
    def room(index: int) -> tuple[float, int]:
        stage = stages[index]
        blocks = stage.available_bytes / (stage.problem.block_bytes or 1e-9)
        return blocks, -stage.problem.weights_bytes

    return min(range(len(stages)), key=room)


def longest_context(problem: Problem, blocks: int) -> int:
    """The longest request that a pool of this size, and the model, can take."""
    resolved = problem.resolved
    usable = blocks - resolved.traits.fit_leaves_out_null_block
    limit = max(
        context_limits(problem.model, resolved.version).longest or 0, resolved.max_model_len
    )
    if problem.layout.blocks_per_request(limit) <= usable:
        return limit
    return bisect_right(range(1, limit + 1), usable, key=problem.layout.blocks_per_request)


def fill_pool(problem: Problem, blocks: int) -> Pool:
    layout, resolved = problem.layout, problem.resolved
    length = resolved.max_model_len
    if problem.request.settings.max_model_len == AUTO_FIT:
        length = min(length, longest_context(problem, blocks)) or length
    if resolved.is_v0 or not resolved.traits.groups_layers:
        concurrency = blocks * layout.block_size / length
    else:
        concurrency = blocks / layout.blocks_per_request(length)
    if resolved.traits.logs_tokens_from_concurrency:
        tokens = int(concurrency * length)
    else:
        tokens = blocks // len(layout.groups) * layout.block_size
    return Pool(blocks, length, concurrency, tokens)


def failure_before_the_pool(
    problem: Problem, stages: tuple[StageSizing, ...], doubt_bytes: float
) -> tuple[Outcome, str] | None:
    """A failure is foretold only if it holds with a context that is smaller by `doubt_bytes`."""
    resolved = problem.resolved
    if resolved.gpu is None:
        return None
    total = resolved.gpu.total_bytes
    for stage in stages:
        free = total - stage.sizes["context_bytes"]
        wanted = ceil(total * resolved.gpu_memory_utilization)
        is_checked = resolved.budget_rule in _CHECKS_FREE_MEMORY and not resolved.is_extensible
        if is_checked and wanted > free + doubt_bytes:
            return Outcome.INSUFFICIENT_FREE_MEMORY, (
                f"The budget of {format_bytes(wanted)} is above the {format_bytes(free)} that the "
                "CUDA context leaves free. Lower gpu_memory_utilization."
            )
        if stage.problem.weights_bytes > free + doubt_bytes:
            return Outcome.OOM_LOAD, (
                f"The weights take {format_bytes(stage.problem.weights_bytes)} on a GPU that has "
                f"{format_bytes(free)} free. Use more GPUs or quantized weights."
            )
    peak = max(stage.resident_bytes + stage.sizes["activation_bytes"] for stage in stages)
    if peak > total + doubt_bytes:
        return Outcome.OOM_PROFILE, (
            f"The profile run needs {format_bytes(peak)} of {format_bytes(total)}. "
            "Lower max_num_seqs or max_num_batched_tokens, or use more GPUs."
        )
    return None


def failure_of_the_pool(
    problem: Problem, stage: StageSizing, pool: Pool
) -> tuple[Outcome, str] | None:
    resolved = problem.resolved
    more = "Raise kv_cache_memory_bytes" if stage.budget_bytes is None else "Use more GPUs"
    if stage.budget_bytes is not None and resolved.gpu_memory_utilization < 0.95:
        more = "Raise gpu_memory_utilization, use more GPUs"
    if pool.blocks <= resolved.traits.fit_leaves_out_null_block:
        return Outcome.NO_MEMORY_FOR_CACHE, (
            f"{format_bytes(stage.available_bytes)} is left for the KV pool. "
            f"{more}, or lower max_num_seqs."
        )
    needed = problem.layout.blocks_per_request(pool.max_model_len)
    if needed > pool.blocks - resolved.traits.fit_leaves_out_null_block:
        return Outcome.KV_CACHE_TOO_SMALL, (
            f"One request of {pool.max_model_len:,} tokens needs a KV pool of "
            f"{format_bytes(needed * stage.problem.block_bytes)}. {more}, or lower max_model_len "
            f"to {longest_context(problem, pool.blocks):,}."
        )
    has_state = any(group.kind.rule == "state" for group in problem.layout.groups)
    is_checked = (
        resolved.traits.needs_a_state_block_per_request and "FULL" in resolved.cudagraph_mode
    )
    if has_state and is_checked and resolved.max_num_seqs > pool.blocks:
        return Outcome.KV_CACHE_TOO_SMALL, (
            f"Full graphs need a state block for each of {resolved.max_num_seqs:,} requests. "
            f"Lower max_num_seqs to {pool.blocks:,}."
        )
    return None
