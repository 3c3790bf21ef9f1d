"""The formulas for what a rank holds beside its weights and its pool."""

from collections.abc import Iterable
from math import prod

from profiler.architecture.model import Attention, LatentAttention, Layer, Moe
from profiler.core.calibration import Calibration, Factors, Linear, Setup
from profiler.core.units import GIB, MIB
from profiler.engines.vllm.releases import BudgetRule
from profiler.engines.vllm.sizing.activation import (
    EXPERT_WORKSPACE,
    ONCE,
    Stage,
    forward_width,
    kept_in_profile_run,
    peaks,
)

HOST_USE_BYTES = 6 * GIB
"""Judgement, from one log of a DGX Spark: what the host's own processes take of unified memory."""
LARGEST_MEASURED_CAPTURE = 1024
"""Tokens beyond it are taken to add one forward pass to the graphs, and no fitted multiple."""
_FLASHINFER_WORKSPACE_BYTES = 394 * MIB
_FLASHINFER_BYTES_PER_QUERY_ELEMENT = 16

Overheads = dict[str, tuple[Linear, ...]]
"""By figure. A figure is the largest of its formulas."""


def overheads_of(stage: Stage) -> Overheads:
    resolved = stage.resolved
    width, kept = forward_width(stage), kept_in_profile_run(stage)
    counts_as_consumed = resolved.budget_rule is BudgetRule.CONSUMED
    outside_torch = _runner_buffers(stage) | kept if counts_as_consumed else {}
    non_torch = {"non_torch_bytes": ONCE}
    # Under the oldest V1 rule the context is part of the non-torch memory.
    context = {} if resolved.budget_rule is BudgetRule.DEVICE else {"context_bytes": ONCE}
    if resolved.communicating_ranks * resolved.pipeline_parallel_size > 1:
        non_torch["communication_bytes"] = ONCE
        if resolved.traits.sets_up_nccl_before_counting:
            context["communication_context_bytes"] = ONCE
    is_unified = resolved.is_extensible and resolved.gpu and resolved.gpu.shares_host_memory
    host: dict[str, Factors] = {"the host's own use": (HOST_USE_BYTES,)} if is_unified else {}

    overheads: Overheads = {
        "activation_bytes": peaks(stage, width, kept),
        "non_torch_bytes": (Linear("non-torch", outside_torch, non_torch),),
        "context_bytes": (Linear("context", host, context),),
    }
    if resolved.cudagraph_capture_sizes:
        overheads["cuda_graph_bytes"] = (_graphs("graph", stage, width),)
    if resolved.estimates_graphs and resolved.cudagraph_capture_sizes:
        estimate = _graphs("graph_estimate", stage, width)
        if resolved.captures_twice and resolved.attention_backend == "TRITON":
            # The profile run skips attention, so its kernels are first loaded here.
            estimate = estimate._replace(fitted={**estimate.fitted, "triton_attention_bytes": ONCE})
        overheads["cuda_graph_estimate_bytes"] = (estimate,)
    if resolved.is_extensible:
        warmup = Linear("warm-up", _attention_workspaces(stage), {"warmup_bytes": ONCE})
        overheads["warmup_bytes"] = (warmup,)
    return overheads


def size_of(figure: str, formulas: Iterable[Linear], calibration: Calibration, setup: Setup) -> int:
    """Warm-up may be negative, since it also corrects the figures that were charged before it."""
    largest = max((formula.evaluate(calibration, setup) for formula in formulas), default=0)
    return largest if figure == "warmup_bytes" else max(largest, 0)


def expert_workspace_bytes(overheads: Overheads) -> int:
    either = (*overheads["non_torch_bytes"], *overheads["activation_bytes"])
    return max(prod(each.exact.get(EXPERT_WORKSPACE, (0,))) for each in either)


def _runner_buffers(stage: Stage) -> dict[str, Factors]:
    if not (stage.resolved.uses_runner_v2 and stage.is_last):
        return {}
    return {"penalty counts": (stage.resolved.max_num_seqs, stage.model.vocab_size, 4)}


def _attention_workspaces(stage: Stage) -> dict[str, Factors]:
    """FlashInfer allocates these at the first real step. A drafter's backend has its own."""
    resolved = stage.resolved
    mixers = [each.mixer for each in stage.distinct_layers if isinstance(each.mixer, Attention)]
    if not (mixers and resolved.attention_backend == "FLASHINFER"):
        return {}
    queries = max(each.heads * each.head_size for each in mixers) // resolved.tensor_parallel_size
    size = resolved.max_num_batched_tokens * queries * _FLASHINFER_BYTES_PER_QUERY_ELEMENT
    copies = 1 + bool(stage.is_last and resolved.drafter and resolved.drafter.layers)
    found: dict[str, Factors] = {
        "FlashInfer's workspace": (copies, max(size, _FLASHINFER_WORKSPACE_BYTES))
    }
    if resolved.generation >= 9:
        found["its decoding workspace"] = (_FLASHINFER_WORKSPACE_BYTES,)
    return found


def _graphs(prefix: str, stage: Stage, width: int) -> Linear:
    resolved = stage.resolved
    sizes, decode = resolved.cudagraph_capture_sizes, resolved.decode_capture_sizes
    by_mode = {"FULL_DECODE_ONLY": decode, "FULL_AND_PIECEWISE": (*sizes, *decode)}
    captured = by_mode.get(resolved.cudagraph_mode, sizes)
    # With LoRA, each size is captured with adapters and without.
    count = len(captured) * (1 + resolved.features.enable_lora)
    drafted = resolved.drafter.layers if resolved.drafter and stage.is_last else ()
    own, kinds = stage.own_layers, {_kernels(each) for each in stage.distinct_layers}
    layers = kinds.pop() * len(own) if len(kinds) == 1 else sum(map(_kernels, own))
    layers += 2 * sum(map(_kernels, drafted))  # a drafter has two kinds of step
    largest, element = max(captured, default=0), resolved.element_bytes
    fitted_size = min(largest, LARGEST_MEASURED_CAPTURE)
    return Linear(
        "graphs",
        {"larger steps": (largest - fitted_size, width, element)} if largest > fitted_size else {},
        {
            f"{prefix}_fixed_bytes": ONCE,
            f"{prefix}_bytes_per_layer": (count, round(layers)),
            f"{prefix}_pool_factor": (fitted_size, width, element),
        },
    )


def _kernels(layer: Layer) -> float:
    """A graph grows with its kernels. Each of these parts has about half those of a dense layer."""
    mlp = layer.mlp
    routed, shared = isinstance(mlp, Moe), isinstance(mlp, Moe) and mlp.shared_width > 0
    return 1 + (routed + shared + isinstance(layer.mixer, LatentAttention)) / 2
