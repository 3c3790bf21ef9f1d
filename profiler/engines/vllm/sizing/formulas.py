"""A request as the formulas of each pipeline stage, before any fitted constant is applied."""

from typing import NamedTuple

from profiler.architecture.model import Architecture
from profiler.core.calibration import Calibration, Linear, Setup
from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.core.settings import GRAPH_SETTINGS
from profiler.core.units import MIB
from profiler.engines.vllm.command_line import missing_from_release
from profiler.engines.vllm.features import NO_FEATURES
from profiler.engines.vllm.releases import release_of
from profiler.engines.vllm.sizing.activation import Stage
from profiler.engines.vllm.sizing.constants import CONSTANTS
from profiler.engines.vllm.sizing.defaults import Resolved, resolve
from profiler.engines.vllm.sizing.kv_layout import KvLayout, lay_out
from profiler.engines.vllm.sizing.overheads import Overheads, overheads_of
from profiler.engines.vllm.weights import (
    AttentionOptions,
    BatchTokens,
    Loading,
    StageWeights,
    context_limits,
    layout_problem,
    stage_weights,
    with_batch_buffers,
)
from profiler.engines.vllm.weights.drafter import drafter_problem, drafter_weights
from profiler.engines.vllm.weights.rules import predates
from profiler.hardware import Gpu

_CPU_BLOCK_MULTIPLE = 32
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_NOT_BEFORE = {"decode_context_parallel_size": "0.10.2", "language_model_only": "0.16.0"}
"""The arguments that would promise a larger pool on a release that does not have them."""


class RefusedSettingsError(Exception):
    """vLLM would not accept these settings. That is a prediction, not a fault of the request."""


class StageFormulas(NamedTuple):
    weights: StageWeights
    block_bytes: int
    overheads: Overheads
    drafter: StageWeights | None = None

    @property
    def weights_bytes(self) -> int:
        """As vLLM logs them, with the drafter's."""
        return self.weights.total_bytes + (self.drafter.total_bytes if self.drafter else 0)

    @property
    def loaded(self) -> tuple[StageWeights, ...]:
        return (self.weights, self.drafter) if self.drafter else (self.weights,)

    def largest(self, figure: str, calibration: Calibration, setup: Setup) -> Linear:
        return max(self.overheads[figure], key=lambda formula: formula.evaluate(calibration, setup))


class Start(NamedTuple):
    request: Request
    model: Architecture
    resolved: Resolved
    layout: KvLayout
    stages: tuple[StageFormulas, ...]
    setup: Setup


def build_formulas(request: Request, model: Architecture, gpu: Gpu | None) -> Start:
    """Raises RefusedSettingsError, or InputError for what is not modelled."""
    resolved = resolve(request, model, gpu)
    if predates(resolved.version, model):
        raise InputError(
            f"vLLM {resolved.version} has no code for {model.name}. Use a later release."
        )
    loading = Loading(
        version=resolved.version,
        dtype=resolved.dtype,
        tp=resolved.tensor_parallel_size,
        pp=resolved.pipeline_parallel_size,
        max_model_len=resolved.max_model_len,
        quantization=request.settings.quantization,
        compute_capability=gpu.compute_capability if gpu else None,
        on_cpu=gpu is None,
    )
    features, drafter = resolved.features, resolved.drafter
    if refusal := (
        _refusal(request, model, resolved)
        or _feature_refusal(resolved)
        or layout_problem(model, loading, features)
        or (drafter and drafter_problem(drafter, model, loading))
    ):
        raise RefusedSettingsError(refusal)
    of_drafter = drafter and drafter_weights(
        drafter, model, loading, features, resolved.max_num_seqs
    )
    layout, is_cold = lay_out(model, resolved), request.compile_cache != "warm"
    if refusal := _state_refusal(resolved, layout):
        raise RefusedSettingsError(refusal)
    decoding = resolved.max_num_seqs * (1 + resolved.speculative_tokens)
    batch = BatchTokens(resolved.max_num_batched_tokens, decoding)
    attention = AttentionOptions(resolved.kv_cache_dtype, features.attention_backend)
    stages = tuple(
        StageFormulas(
            weights,
            layout.block_bytes(weights.layers),
            _overheads(model, resolved, weights, is_cold) if gpu else {},
            of_drafter if weights.layers.stop == len(model.layers) else None,
        )
        for bare in stage_weights(model, loading, features)
        for weights in [with_batch_buffers(bare, model, loading, batch, attention)]
    )
    return Start(request, model, resolved, layout, stages, setup_of(resolved))


def _overheads(
    model: Architecture, resolved: Resolved, weights: StageWeights, is_cold: bool
) -> Overheads:
    shared = sum(term.bytes for term in weights.terms if term.label == "attention workspace")
    return overheads_of(Stage(model, resolved, weights.layers, is_cold, shared))


def assumes_cold_cache(start: Start, formula: Linear) -> bool:
    is_cold_only = any(CONSTANTS[name].needs_cold_cache for name in formula.fitted)
    return is_cold_only and start.request.compile_cache is None


def best_case(start: Start) -> Start:
    """The same start, with the lighter case of all that the request leaves open."""
    resolved = start.resolved
    if resolved.sampler_is_assumed:
        resolved = resolved._replace(sampler="flashinfer")
    is_cold = start.request.compile_cache == "cold"
    stages = (
        stage._replace(overheads=_overheads(start.model, resolved, stage.weights, is_cold))
        for stage in start.stages
    )
    return start._replace(stages=tuple(stages))


def setup_of(resolved: Resolved) -> Setup:
    gpu, tp, pp = resolved.gpu, resolved.communicating_ranks, resolved.pipeline_parallel_size
    return Setup(
        version=resolved.version,
        budget_rule=resolved.budget_rule.value,
        gpu=gpu.calibrated_as if gpu else None,
        compute_capability=gpu.compute_capability if gpu else None,
        # Logs round the total to 0.01 GiB, and drivers differ by more than this.
        total_mib=round(gpu.total_bytes / (64 * MIB)) * 64 if gpu else None,
        layout=f"tp{tp}" if tp > 1 else f"pp{pp}" if pp > 1 else None,
        captures_twice=resolved.captures_twice,
    )


def _refusal(request: Request, model: Architecture, resolved: Resolved) -> str | None:
    # The oldest releases have no flag for the capture sizes, but their logs state them.
    asked = {k: v for k, v in request.settings.given().items() if k not in GRAPH_SETTINGS}
    if lack := missing_from_release(asked, resolved.version):
        return lack
    length, tokens = resolved.max_model_len, resolved.max_num_batched_tokens
    limit = context_limits(model, resolved.version).longest or length
    if length > limit and request.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        return f"max_model_len {length:,} is above the model's {limit:,}. Lower it."
    if tokens < resolved.max_num_seqs:
        return (
            f"max_num_batched_tokens {tokens:,} is below max_num_seqs {resolved.max_num_seqs:,}. "
            "Raise the one or lower the other."
        )
    if tokens < length and not resolved.enable_chunked_prefill and resolved.gpu:
        return (
            f"Without chunked prefill, max_num_batched_tokens {tokens:,} must reach "
            f"max_model_len {length:,}."
        )
    asked_block = request.settings.block_size
    if resolved.gpu is None and resolved.block_size == asked_block:
        is_latent = resolved.enable_chunked_prefill is False and asked_block == 16
        if asked_block % _CPU_BLOCK_MULTIPLE and not is_latent:
            return f"On a CPU, block_size must be a multiple of {_CPU_BLOCK_MULTIPLE}."
    return None


def _feature_refusal(resolved: Resolved) -> str | None:
    features, version = resolved.features, resolved.version
    for name, first in _NOT_BEFORE.items():
        is_asked = getattr(features, name) != getattr(NO_FEATURES, name)
        if is_asked and release_of(version) < release_of(first):
            return f"vLLM {version} has no {name}. Leave it out, or use a later release."
    if features.enable_lora and features.max_lora_rank not in _LORA_RANKS:
        return (
            f"vLLM takes no max_lora_rank of {features.max_lora_rank}. "
            f"Choose from {', '.join(map(str, _LORA_RANKS))}."
        )
    has_state_blocks = features.mamba_block_size not in (None, resolved.max_model_len)
    if has_state_blocks and not resolved.enable_prefix_caching:
        return "mamba_block_size needs enable_prefix_caching. Turn that on, or leave it out."
    return None


def _state_refusal(resolved: Resolved, layout: KvLayout) -> str | None:
    has_state = any(group.kind.rule == "state" for group in layout.groups)
    is_hybrid = has_state and layout.unsplit_bytes_per_token
    is_checked = resolved.traits.batch_must_hold_a_state_block and is_hybrid
    tokens = resolved.max_num_batched_tokens
    if is_checked and resolved.state_cache_mode == "align" and layout.block_size > tokens:
        return (
            f"With prefix caching, a batch must hold one of this model's blocks. Raise "
            f"max_num_batched_tokens from {tokens:,} to at least {layout.block_size:,}."
        )
    return None
