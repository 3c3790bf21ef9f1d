"""Fills in the settings that a request leaves out, as that release of `vllm serve` would."""

from collections.abc import Mapping
from typing import NamedTuple

from profiler.architecture.model import Architecture, LatentAttention, Moe, StateSpace
from profiler.core.request import Request
from profiler.core.settings import AUTO_FIT, SETTING_NAMES, Settings
from profiler.core.units import GIB
from profiler.engines.vllm.drafter import Drafter, drafter_of
from profiler.engines.vllm.features import Features, features_of
from profiler.engines.vllm.releases import NEWEST_RELEASE, BudgetRule, Traits, traits_of
from profiler.engines.vllm.sizing.capture_sizes import Batch, CaptureSizes, capture_sizes
from profiler.engines.vllm.weights import context_limits
from profiler.engines.vllm.weights.rules import rules_of
from profiler.hardware import Gpu

_V0_RULES = (BudgetRule.V0_DEVICE, BudgetRule.V0)
_FLASHINFER_VARIABLE = "VLLM_USE_FLASHINFER_SAMPLER"
_V0_BATCH = (2048, 256)
_V0_CHUNKS_ABOVE = 32768
_CPU_BATCH_PER_RANK = (2048, 128)
_CPU_BLOCK_SIZE = 128
_CPU_LATENT_BLOCK_SIZE = 16
_AMPERE, _HOPPER = 8.0, 9.0
_MODALITIES = ("image", "video", "audio")
_VIDEO_FRAMES, _FRAME_TOKENS = 32, 78
_TRITON_ATTENTION = ("gpt_oss", "gemma4_text")
_RUNNER_V2_MOE = ("deepseek_v2", "qwen2_moe", "granitemoe")
_RUNNER_V2_FAMILIES = {"qwen3": ("qwen3",), "llama": ("qwen3", "llama", "mistral")}


class Resolved(NamedTuple):
    """A request with nothing left to a default."""

    version: str
    traits: Traits
    gpu: Gpu | None
    """None on a CPU."""
    budget_rule: BudgetRule
    is_extensible: bool
    uses_runner_v2: bool
    estimates_graphs: bool
    subtracts_graph_estimate: bool
    sampler: str
    sampler_is_assumed: bool
    """FlashInfer's would be taken if it were installed, which the request does not say."""
    batch_limits_are_assumed: bool
    """vLLM asks NVML for the card's memory, and on MIG gets it only with the right permissions."""
    is_compiled: bool
    schedules_ahead: bool
    features: Features
    drafter: Drafter | None
    state_cache_mode: str
    """`none`, `align` or `all`, as in `mamba_cache_mode`."""
    speculative_tokens: int
    communicating_ranks: int
    """Those that work on one layer together. The engines of an MoE model share its experts."""
    attention_backend: str
    """`FLASHINFER`, `TRITON`, or another name where the backend takes no memory of its own."""
    decode_capture_sizes: tuple[int, ...]
    """The token counts of the full graphs for decoding."""

    dtype: str
    kv_cache_dtype: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    block_size: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    cudagraph_mode: str
    cudagraph_capture_sizes: tuple[int, ...]

    @property
    def is_v0(self) -> bool:
        return self.budget_rule in _V0_RULES

    @property
    def ranks_per_engine(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def captures_twice(self) -> bool:
        """Model runner V1 estimates from two graphs, and V2 from nearly all of them."""
        return self.estimates_graphs and self.uses_runner_v2

    @property
    def generation(self) -> int:
        return _generation(self.gpu)

    @property
    def is_hopper_or_later(self) -> bool:
        """Among data-centre GPUs, which have kernels of their own."""
        return self.generation in (9, 10)

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def settings(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name in SETTING_NAMES}


def resolve(
    request: Request, model: Architecture, gpu: Gpu | None, features: Features | None = None
) -> Resolved:
    """`features` replace those of the request."""
    asked, version = request.settings, request.engine_version or NEWEST_RELEASE
    traits, features = traits_of(version), features or features_of(request)
    drafter = drafter_of(features.speculative_config, model, version)
    dtype, kv_cache_dtype = _dtype(asked, model, gpu, version), _kv_cache_dtype(asked, model)
    rule = _budget_rule(traits, request.env, gpu, dtype, kv_cache_dtype)
    is_v0 = rule in _V0_RULES
    length = asked.max_model_len
    if length is None or length == AUTO_FIT:
        length = context_limits(model, version).default
    has_latent = any(isinstance(layer.mixer, LatentAttention) for layer in model.distinct_layers)
    has_state = any(isinstance(layer.mixer, StateSpace) for layer in model.distinct_layers)

    is_chunked = asked.enable_chunked_prefill
    if is_chunked is None:
        is_chunked = length > _V0_CHUNKS_ABOVE and model.vision is None if is_v0 else True
    is_chunked |= traits.forces_chunked_prefill and not is_v0
    if gpu is None and has_latent:
        is_chunked = False
    tokens, seqs = _batch_limits(request, features, model, gpu, length, is_v0, is_chunked)
    caches_prefixes = asked.enable_prefix_caching
    if caches_prefixes is None:
        mixers = [layer.mixer for layer in model.distinct_layers if layer.mixer]
        is_hybrid = not all(isinstance(mixer, StateSpace) for mixer in mixers)
        caches_states = traits.caches_state_prefixes and is_hybrid
        caches_prefixes = not is_v0 and (caches_states or not has_state)

    mode = asked.cudagraph_mode or ("FULL_DECODE_ONLY" if is_v0 else traits.graph_mode)
    if gpu is None or asked.enforce_eager:
        mode = "NONE"
    is_extensible = (
        traits.has_extensible_kv_cache
        and gpu is not None
        and asked.enable_extensible_kv_cache is not False
        and asked.kv_cache_memory_bytes is None
        and asked.num_gpu_blocks_override is None
    )
    runner_v2 = _uses_runner_v2(traits, request.env, model, has_state)
    runner_v2 &= drafter is None or drafter.runs_on_runner_v2(version)
    estimates = traits.estimates_graphs and mode != "NONE" and not is_extensible
    estimates &= traits.runner_v2_estimates_graphs or not runner_v2
    subtracts = _switch(request.env, "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS")
    is_breakable = _switch(request.env, "VLLM_USE_BREAKABLE_CUDAGRAPH")
    if is_breakable is None:
        is_breakable = model.name.startswith(tuple(traits.uncompiled))
    speculative_tokens = drafter.tokens if drafter else 0
    sizes = CaptureSizes()
    if gpu is not None and mode != "NONE":
        is_interactive = features.performance_mode == "interactivity"
        batch = Batch(seqs if is_v0 else tokens, seqs, 1 + speculative_tokens, is_interactive)
        sizes = capture_sizes(asked, traits, model, gpu, batch)
    return Resolved(
        version=version,
        traits=traits,
        gpu=gpu,
        budget_rule=rule,
        is_extensible=is_extensible,
        uses_runner_v2=runner_v2,
        estimates_graphs=estimates,
        subtracts_graph_estimate=estimates
        and (traits.subtracts_graph_estimate if subtracts is None else subtracts),
        sampler=_sampler(traits, request.env, runner_v2),
        sampler_is_assumed=traits.takes_flashinfer_if_installed
        and not is_v0
        and _switch(request.env, _FLASHINFER_VARIABLE) is None,
        batch_limits_are_assumed=not is_v0
        and "MIG" in request.gpu.upper().split()
        and None in (asked.max_num_batched_tokens, asked.max_num_seqs),
        schedules_ahead=gpu is not None
        and features.async_scheduling
        and (drafter is None or drafter.allows_async_scheduling(version)),
        features=features,
        drafter=drafter,
        state_cache_mode=_state_cache_mode(features, traits, model, caches_prefixes),
        speculative_tokens=speculative_tokens,
        communicating_ranks=(asked.tensor_parallel_size or 1)
        * (features.data_parallel_size if _is_moe(model) else 1),
        attention_backend=_attention_backend(features, model, gpu, kv_cache_dtype),
        decode_capture_sizes=sizes.decode,
        is_compiled=not (is_v0 or asked.enforce_eager or is_breakable),
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel_size=asked.tensor_parallel_size or 1,
        pipeline_parallel_size=asked.pipeline_parallel_size or 1,
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        gpu_memory_utilization=asked.gpu_memory_utilization
        or (1.0 if is_extensible else traits.utilization),
        block_size=_block_size(asked, traits, gpu, has_latent),
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=caches_prefixes,
        cudagraph_mode=mode,
        cudagraph_capture_sizes=sizes.mixed,
    )


def _switch(env: Mapping[str, str], name: str) -> bool | None:
    value = env.get(name, "").strip().lower()
    return value not in ("0", "false") if value else None


def _generation(gpu: Gpu | None) -> int:
    """Hopper is assumed for a GPU that is known only by its size."""
    return int((gpu.compute_capability or _HOPPER) if gpu else 0)


def _is_moe(model: Architecture) -> bool:
    return any(isinstance(layer.mlp, Moe) for layer in model.distinct_layers)


def _attention_backend(
    features: Features, model: Architecture, gpu: Gpu | None, kv_cache_dtype: str
) -> str:
    """Outside Hopper, FlashAttention takes no FP8 cache, attention sinks, large heads or MLA."""
    asked, generation = (features.attention_backend or "auto").upper(), _generation(gpu)
    if asked != "AUTO":
        return asked.removesuffix("_ATTN").replace("TRITON_MLA", "TRITON")
    if generation in (9, 10):
        return "FLASHINFER" if generation == 10 else "FLASH"
    has_latent = any(isinstance(layer.mixer, LatentAttention) for layer in model.distinct_layers)
    if has_latent or model.text_model_type in _TRITON_ATTENTION:
        return "TRITON"
    return "FLASHINFER" if kv_cache_dtype.startswith("fp8") else "FLASH"


def _is_older_than(gpu: Gpu | None, capability: float) -> bool:
    return gpu is not None and (gpu.compute_capability or capability) < capability


def _budget_rule(
    traits: Traits, env: Mapping[str, str], gpu: Gpu | None, dtype: str, kv_cache_dtype: str
) -> BudgetRule:
    wants_v1 = _switch(env, "VLLM_USE_V1")
    if traits.budget_rule in _V0_RULES or not traits.can_fall_back_to_v0:
        return traits.budget_rule
    generation = int((gpu and gpu.compute_capability) or 0)
    v1_cannot = (
        _is_older_than(gpu, _AMPERE)
        or (dtype == "float32" and not traits.v1_runs_float32)
        or (kv_cache_dtype != "auto" and generation not in traits.v1_fp8_cache_generations)
    )
    if wants_v1 is False or (wants_v1 is None and v1_cannot):
        return BudgetRule.V0
    return traits.budget_rule


def _batch_limits(
    request: Request,
    features: Features,
    model: Architecture,
    gpu: Gpu | None,
    length: int,
    is_v0: bool,
    is_chunked: bool,
) -> tuple[int, int]:
    asked, traits = request.settings, traits_of(request.engine_version)
    if gpu is None:
        tokens, seqs = (limit * asked.device_count for limit in _CPU_BATCH_PER_RANK)
    elif is_v0:
        tokens, seqs = _V0_BATCH
    elif gpu.total_bytes >= 160 * GIB and traits.largest_gpu_batch:
        tokens, seqs = traits.largest_gpu_batch
    elif _counts_as_small(gpu, traits):
        tokens, seqs = traits.small_gpu_batch
    else:
        tokens, seqs = traits.large_gpu_batch
    if features.performance_mode == "throughput":
        tokens, seqs = 2 * tokens, 2 * seqs
    seqs = asked.max_num_seqs or seqs
    if not is_chunked:
        tokens = max(tokens, length)
    if traits.fits_video_in_batch:
        tokens = max(tokens, _video_tokens(model, features))
    if traits.caps_batched_tokens:
        tokens = min(tokens, seqs * length)
    tokens = asked.max_num_batched_tokens or tokens
    if asked.max_num_seqs is None and traits.caps_batched_tokens:
        seqs = min(seqs, tokens)
    return tokens, seqs


def _counts_as_small(gpu: Gpu, traits: Traits) -> bool:
    """vLLM asks NVML, which reports no total for unified memory."""
    is_named = any(name in gpu.calibrated_as.lower() for name in traits.counted_as_small)
    return gpu.total_bytes < 70 * GIB or is_named or gpu.shares_host_memory


def _uses_runner_v2(
    traits: Traits, env: Mapping[str, str], model: Architecture, has_state: bool
) -> bool:
    chosen = _switch(env, "VLLM_USE_V2_MODEL_RUNNER")
    if chosen is not None and traits.can_choose_runner:
        return chosen
    if traits.runner_v2_models == "dense":
        return not has_state and (not _is_moe(model) or model.model_type in _RUNNER_V2_MOE)
    families = _RUNNER_V2_FAMILIES.get(traits.runner_v2_models, ())
    is_listed = model.model_type in families and model.quantization is None
    return traits.runner_v2_models == "all" or is_listed


def _sampler(traits: Traits, env: Mapping[str, str], runner_v2: bool) -> str:
    if runner_v2 and not traits.runner_v2_samples_in_full:
        return "logits_only"
    flashinfer = _switch(env, _FLASHINFER_VARIABLE)
    if flashinfer:
        return "flashinfer"
    return "triton" if flashinfer is False and traits.sampler == "flashinfer" else traits.sampler


def _dtype(asked: Settings, model: Architecture, gpu: Gpu | None, version: str) -> str:
    if asked.dtype not in (None, "auto"):
        return str(asked.dtype)
    if _is_older_than(gpu, _AMPERE):
        return "float32" if model.model_type in rules_of(version).no_float16 else "float16"
    return "float16" if model.dtype == "float16" else "bfloat16"


def _kv_cache_dtype(asked: Settings, model: Architecture) -> str:
    if asked.kv_cache_dtype not in (None, "auto"):
        return str(asked.kv_cache_dtype)
    return (model.quantization and model.quantization.kv_cache_dtype) or "auto"


def _block_size(asked: Settings, traits: Traits, gpu: Gpu | None, has_latent: bool) -> int:
    if gpu is None:
        return _CPU_LATENT_BLOCK_SIZE if has_latent else asked.block_size or _CPU_BLOCK_SIZE
    if has_latent and traits.latent_block_size and (gpu.compute_capability or 0) >= _HOPPER:
        return traits.latent_block_size
    return asked.block_size or traits.block_size


def _state_cache_mode(
    features: Features, traits: Traits, model: Architecture, caches_prefixes: bool
) -> str:
    if not caches_prefixes:
        return "none"
    if not traits.takes_mamba_cache_mode:
        return "align"
    mixers = (layer.mixer for layer in model.distinct_layers)
    is_mamba = any(isinstance(each, StateSpace) and "mamba" in each.kind for each in mixers)
    is_default = features.mamba_cache_mode in (None, "none")
    wants_all = (
        traits.caches_every_mamba_state if is_default else features.mamba_cache_mode == "all"
    )
    return "all" if wants_all and is_mamba else "align"


def _video_tokens(model: Architecture, features: Features) -> int:
    """Gemma 4 attends both ways within a video, so one batch must hold the longest."""
    attention = model.config.get("text_config", {}).get("use_bidirectional_attention")
    if not (model.vision and attention == "vision" and features.takes_any(_MODALITIES)):
        return 0
    frames = min(features.media_limit("video").num_frames or _VIDEO_FRAMES, _VIDEO_FRAMES)
    return frames * _FRAME_TOKENS
