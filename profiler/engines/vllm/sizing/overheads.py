"""The formulas for what a rank holds beside its weights and its pool, and their constants."""

from typing import NamedTuple

from profiler.architecture.model import (
    Architecture,
    Attention,
    DenseMlp,
    LatentAttention,
    Layer,
    Moe,
)
from profiler.core.calibration import ConstantSpec, Factors, Linear
from profiler.core.units import MIB
from profiler.engines.vllm.releases import BudgetRule
from profiler.engines.vllm.sizing.defaults import Resolved

_SETUP = ("version", "budget_rule", "gpu", "compute_capability")
_DRIVER = (*_SETUP, "total_mib")
_LAYOUT = (*_SETUP, "layout")
_ANY_RUN = "any start with the default KV size and a stated compile_cache"
_FULL_SORT_BELOW = 128
"""With fewer rows than this, torch sorts by a method that needs more memory."""
_TRITON_SAMPLER_ROWS = 128
"""It keeps a float32 row for each multiprocessor, of which data-centre GPUs have about so many."""
_PROMPT_LOGITS_ROWS = 1024
_LIVE_HIDDEN_STATES = 4
_PATCH_ELEMENTS = 3 * 14 * 14
"""Nearly every tower cuts an image into colour patches of this size."""
_ONCE: Factors = ()

Overheads = dict[str, tuple[Linear, ...]]
"""By figure. A figure is the largest of its formulas."""


def _sampler_constant(needs: str, first_guess: float) -> ConstantSpec:
    return ConstantSpec("activation_bytes", (), f"two values of max_num_seqs {needs}", first_guess)


def _graph_constants(prefix: str, figure: str) -> dict[str, ConstantSpec]:
    needs = "six lists of capture sizes that differ in length and in their largest size"
    return {
        f"{prefix}_bytes_per_layer": ConstantSpec(figure, _DRIVER, needs, 200_000),
        f"{prefix}_fixed_bytes": ConstantSpec(figure, _DRIVER, needs, 100 * MIB),
        f"{prefix}_pool_factor": ConstantSpec(figure, _DRIVER, needs, 1),
    }


CONSTANTS = {
    "library_workspace_bytes": ConstantSpec("activation_bytes", _SETUP, _ANY_RUN),
    "sort_bytes_per_logit": _sampler_constant("of 128 or more, on vLLM before 0.17", 32),
    "small_sort_bytes_per_logit": _sampler_constant("from 32 to 127, on vLLM before 0.17", 48),
    "triton_bytes_per_logit": _sampler_constant("of 256 or more, on vLLM 0.17 to 0.20", 12),
    "flashinfer_bytes_per_logit": _sampler_constant(
        "of 256 or more, with FlashInfer's sampler", 12
    ),
    "forward_factor": ConstantSpec(
        "activation_bytes", (), "two values of max_num_batched_tokens, with max_num_seqs 8", 1
    ),
    "compile_embedding_factor": ConstantSpec(
        "activation_bytes",
        (),
        "compile_cache cold with max_num_seqs 8, on vLLM 0.13 or later",
        1,
        needs_cold_cache=True,
    ),
    "autotune_bytes": ConstantSpec(
        "activation_bytes",
        ("gpu", "compute_capability"),
        "compile_cache cold and warm with max_num_seqs 8, on vLLM before 0.13",
        64 * MIB,
        needs_cold_cache=True,
    ),
    "non_torch_bytes": ConstantSpec("non_torch_bytes", _SETUP, f"{_ANY_RUN}, on one GPU"),
    "communication_bytes": ConstantSpec(
        "non_torch_bytes", _LAYOUT, "starts on one GPU and in this layout", may_be_negative=True
    ),
    "warmup_bytes": ConstantSpec(
        "warmup_bytes", _SETUP, f"{_ANY_RUN}, on vLLM 0.34 or later", may_be_negative=True
    ),
    "context_bytes": ConstantSpec("context_bytes", _SETUP, "any start on a GPU that is not shared"),
    "communication_context_bytes": ConstantSpec(
        "context_bytes", _LAYOUT, "starts on one GPU and in this layout"
    ),
    **_graph_constants("graph", "cuda_graph_bytes"),
    **_graph_constants("graph_estimate", "cuda_graph_estimate_bytes"),
}
"""Within a figure, an earlier constant is preferred where the data cannot tell two apart."""


class Stage(NamedTuple):
    model: Architecture
    resolved: Resolved
    layers: range
    is_cold: bool

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @property
    def distinct_layers(self) -> list[Layer]:
        own = self.model.layers[self.layers.start : self.layers.stop]
        return list({id(layer): layer for layer in own}.values())


def overheads_of(stage: Stage) -> Overheads:
    resolved = stage.resolved
    layers = stage.distinct_layers
    width = max(_forward_width(layer, stage) for layer in layers)
    kept = _kept_in_profile_run(stage, layers)
    counts_as_consumed = resolved.budget_rule is BudgetRule.CONSUMED
    outside_torch = _runner_buffers(stage) | kept if counts_as_consumed else {}
    non_torch = {"non_torch_bytes": _ONCE}
    # Under the oldest V1 rule the context is part of the non-torch memory.
    context = {} if resolved.budget_rule is BudgetRule.DEVICE else {"context_bytes": _ONCE}
    if resolved.tensor_parallel_size * resolved.pipeline_parallel_size > 1:
        non_torch["communication_bytes"] = _ONCE
        if resolved.traits.sets_up_nccl_before_counting:
            context["communication_context_bytes"] = _ONCE

    overheads: Overheads = {
        "activation_bytes": _peaks(stage, width, {} if counts_as_consumed else kept),
        "non_torch_bytes": (Linear("non-torch", outside_torch, non_torch),),
        "context_bytes": (Linear("context", {}, context),),
    }
    if resolved.cudagraph_capture_sizes:
        overheads["cuda_graph_bytes"] = (_graphs("graph", stage, width),)
    if resolved.estimates_graphs and resolved.cudagraph_capture_sizes:
        overheads["cuda_graph_estimate_bytes"] = (_graphs("graph_estimate", stage, width),)
    if resolved.is_extensible:
        overheads["warmup_bytes"] = (Linear("warm-up", {}, {"warmup_bytes": _ONCE}),)
    return overheads


def _forward_width(layer: Layer, stage: Stage) -> int:
    """Elements per token that are alive at once in a layer."""
    tp, mlp, mixer = stage.resolved.tensor_parallel_size, layer.mlp, layer.mixer
    inner = 0
    if isinstance(mlp, DenseMlp):
        # Compilation applies a plain activation function in place.
        copies = 3 if mlp.gated else 1 if stage.resolved.is_compiled else 2
        inner = copies * mlp.width // tp
    elif isinstance(mlp, Moe):
        inner = 3 * mlp.shared_width // tp
        if not stage.resolved.traits.keeps_expert_workspace:
            inner = max(inner, _expert_width(mlp, stage))
    if isinstance(mixer, Attention):
        inner = max(inner, 2 * (mixer.heads + mixer.kv_heads) * mixer.head_size // tp)
    return inner + _LIVE_HIDDEN_STATES * stage.model.hidden_size


def _expert_width(experts: Moe, stage: Stage) -> int:
    quantization = stage.model.quantization
    if quantization and "mxfp4" in quantization.method:
        return 0  # these kernels bring their own, smaller buffers
    width, hidden = experts.width // stage.resolved.tensor_parallel_size, stage.model.hidden_size
    return experts.top_k * (max(width, hidden) + max((1 + experts.gated) * width, hidden))


def _kept_in_profile_run(stage: Stage, layers: list[Layer]) -> dict[str, Factors]:
    """What the profile run allocates for good."""
    resolved = stage.resolved
    tokens, element = resolved.max_num_batched_tokens, resolved.element_bytes
    kept: dict[str, Factors] = {}
    if resolved.traits.keeps_expert_workspace:
        widths = [_expert_width(each.mlp, stage) for each in layers if isinstance(each.mlp, Moe)]
        if any(widths):
            kept["expert workspace"] = tokens, max(widths), element
    if not stage.is_first:
        kept |= {"inputs from the stage before": (2, tokens, stage.model.hidden_size, element)}
    return kept


def _runner_buffers(stage: Stage) -> dict[str, Factors]:
    if not (stage.resolved.uses_runner_v2 and stage.is_last):
        return {}
    return {"penalty counts": (stage.resolved.max_num_seqs, stage.model.vocab_size, 4)}


def _peaks(stage: Stage, width: int, kept: dict[str, Factors]) -> tuple[Linear, ...]:
    resolved, model = stage.resolved, stage.model
    tokens, element = resolved.max_num_batched_tokens, resolved.element_bytes
    workspace = {"library_workspace_bytes": _ONCE}
    images, encoder = _vision(stage)
    held = kept | images
    forward = workspace | {"forward_factor": (tokens, width, element)}
    peaks = []
    if stage.is_cold and resolved.is_compiled:
        if not resolved.traits.compile_copies_embedding:
            forward["autotune_bytes"] = _ONCE
        elif stage.is_first:
            rows = model.vocab_size // resolved.tensor_parallel_size + 2 * tokens
            copy = {"compile_embedding_factor": (rows, model.hidden_size, element)}
            peaks.append(Linear("cold compile", images, copy))
    peaks.append(Linear("forward pass", held, forward))
    if expanded := _latent_context(stage):
        hidden = {"hidden states": (tokens, _LIVE_HIDDEN_STATES * model.hidden_size, element)}
        peaks.append(Linear("latent attention", held | hidden | expanded, workspace))
    if encoder:
        peaks.append(Linear("vision encoder", images | encoder, workspace))
    if stage.is_last:
        held = held | {"hidden states": (tokens, model.hidden_size, element)}
        peaks.append(_sampler(stage, held))
        if resolved.is_extensible:
            rows = min(tokens, _PROMPT_LOGITS_ROWS)
            logits = {"logits": (rows, model.vocab_size, element)}
            peaks.append(Linear("prompt logprobs", held | logits, workspace))
    return tuple(peaks)


def _latent_context(stage: Stage) -> dict[str, Factors]:
    """The profile run sets aside room to expand a chunk of cached tokens into full heads."""
    resolved = stage.resolved
    mixers = (layer.mixer for layer in stage.distinct_layers)
    mixer = next((each for each in mixers if isinstance(each, LatentAttention)), None)
    if mixer is None or not resolved.traits.latent_context_tokens:
        return {}
    batch = resolved.max_num_seqs * resolved.block_size
    wanted = max(8 * resolved.max_model_len, 4 * batch)
    tokens = max(min(wanted, resolved.traits.latent_context_tokens), batch)
    heads = mixer.heads // resolved.tensor_parallel_size
    width = mixer.nope_head_size + mixer.value_head_size
    return {"expanded context": (tokens, heads, width, resolved.element_bytes)}


def _sampler(stage: Stage, held: dict[str, Factors]) -> Linear:
    resolved, vocabulary = stage.resolved, stage.model.vocab_size
    rows, kind = min(resolved.max_num_seqs, resolved.max_num_batched_tokens), resolved.sampler
    exact = held | {"logits": (rows, vocabulary, resolved.element_bytes)}
    fitted = {"library_workspace_bytes": _ONCE}
    if kind == "sort" and rows < _FULL_SORT_BELOW:
        kind = "small_sort"
    if kind == "triton":
        exact |= {"top-p buffer": (min(rows, _TRITON_SAMPLER_ROWS), vocabulary, 4)}
    if kind != "logits_only":
        fitted[f"{kind}_bytes_per_logit"] = (rows, vocabulary)
    return Linear("sampler", exact, fitted)


def _vision(stage: Stage) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """What the encoder's test run leaves in memory, and what it needs while it runs."""
    tower, resolved = stage.model.vision, stage.resolved
    if tower is None or not (stage.is_first and tower.tokens_per_item and tower.patches_per_item):
        return {}, {}
    element = resolved.element_bytes
    items = max(
        1, min(resolved.max_num_batched_tokens // tower.tokens_per_item, resolved.max_num_seqs)
    )
    patches = items * tower.patches_per_item
    width = 2 * tower.mlp_width // resolved.tensor_parallel_size
    width += _LIVE_HIDDEN_STATES * tower.hidden_size
    return (
        {"pixels": (patches, _PATCH_ELEMENTS, element)}
        | {"image tokens": (items * tower.tokens_per_item, stage.model.hidden_size, element)},
        {"encoder layer": (patches, width, element)},
    )


def _graphs(prefix: str, stage: Stage, width: int) -> Linear:
    resolved = stage.resolved
    sizes, mode = resolved.cudagraph_capture_sizes, resolved.cudagraph_mode
    decode = [size for size in sizes if size <= resolved.max_num_seqs]
    captured = {"FULL_DECODE_ONLY": decode, "FULL_AND_PIECEWISE": [*sizes, *decode]}.get(
        mode, sizes
    )
    return Linear(
        "graphs",
        fitted={
            f"{prefix}_fixed_bytes": _ONCE,
            f"{prefix}_bytes_per_layer": (len(captured), len(stage.layers)),
            f"{prefix}_pool_factor": (max(captured, default=0), width, resolved.element_bytes),
        },
    )
