"""vLLM's arguments and variables: what the memory model does with each, and their types."""

import re
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from profiler.core.settings import GRAPH_SETTINGS, SETTING_NAMES
from profiler.engines.vllm.releases import NEWEST_RELEASE

if TYPE_CHECKING:
    from profiler.engines.base.arguments import ArgumentTable


class Support(Enum):
    MODELLED = auto()
    IGNORED = auto()
    """It does not change memory."""
    UNCERTAIN = auto()
    """It may move memory either way, as another kernel does. A prediction warns of it."""
    LEFT_OUT = auto()
    """It takes memory that the model leaves out. A prediction says so, and gives no verdict."""
    REFUSED = auto()
    """It changes how memory is laid out, so the model must not answer."""


MODELLED, IGNORED, UNCERTAIN, LEFT_OUT, REFUSED = Support


class Argument(NamedTuple):
    name: str
    """With underscores. A regular expression stands for a family of arguments."""
    support: Support
    short: str | None = None
    neutral: object = None
    """The value that asks for nothing, in every release."""
    needs: str | None = None
    """The field of `releases.Traits` that says whether a release has the argument."""
    enables_feature: bool = False
    """A log that prints every argument has many defaults; of those, only these are kept."""


ARGUMENTS = (
    # The fields of `Settings`
    Argument("max_model_len", MODELLED),
    Argument("max_num_seqs", MODELLED),
    Argument("max_num_batched_tokens", MODELLED),
    Argument("gpu_memory_utilization", MODELLED),
    Argument("kv_cache_memory_bytes", MODELLED, needs="has_fixed_kv_size"),
    Argument("num_gpu_blocks_override", MODELLED),
    Argument("block_size", MODELLED),
    Argument("dtype", MODELLED),
    Argument("kv_cache_dtype", MODELLED),
    Argument("quantization", MODELLED, short="q"),
    Argument("tensor_parallel_size", MODELLED, neutral=1),
    Argument("pipeline_parallel_size", MODELLED, neutral=1),
    Argument("cudagraph_mode", MODELLED),
    Argument("cudagraph_capture_sizes", MODELLED, needs="has_capture_sizes_key"),
    Argument("max_cudagraph_capture_size", MODELLED, needs="has_capture_sizes_key"),
    Argument("enforce_eager", MODELLED, neutral=False),
    Argument("enable_prefix_caching", MODELLED),
    Argument("enable_chunked_prefill", MODELLED),
    Argument("enable_extensible_kv_cache", MODELLED, needs="has_extensible_kv_cache"),
    Argument("load_format", IGNORED),
    Argument("revision", MODELLED),
    Argument("hf_overrides", MODELLED),
    Argument("trust_remote_code", IGNORED, neutral=False),
    Argument("skip_tokenizer_init", IGNORED, neutral=False),
    # Scheduling
    Argument("async_scheduling", MODELLED),
    Argument("performance_mode", MODELLED),
    Argument("optimization_level", MODELLED),
    Argument(
        "scheduling_policy|scheduler_(delay_factor|reserve_full_isl)|preemption_mode", IGNORED
    ),
    Argument(r"max_num_queued_\w+|cache_aware_admission_\w+|prefill_schedule_interval", IGNORED),
    Argument(r"long_prefill_token_threshold\w*|max_(num|long)_partial_prefills", IGNORED),
    Argument("max_num_inflight_kv_loads|max_async_kv_loads_per_step|watermark", IGNORED),
    Argument("prefix_caching_hash_algo|stream_interval|multi_step_stream_outputs", IGNORED),
    Argument("max_num_(scheduled_tokens|active_seqs)|async_scheduling_depth", UNCERTAIN),
    Argument("scheduler_cls|num_scheduler_steps|num_lookahead_slots", UNCERTAIN),
    Argument("pp_microbatch_min_tokens|use_v2_block_manager|disable_async_output_proc", UNCERTAIN),
    # Other kinds of parallelism
    Argument("data_parallel_size", MODELLED, "dp", 1, enables_feature=True),
    Argument("prefill_context_parallel_size", REFUSED, "pcp", 1),
    Argument("nnodes", MODELLED, "n", 1),
    Argument("decode_context_parallel_size", MODELLED, "dcp", 1, enables_feature=True),
    Argument("enable_expert_parallel", MODELLED, "ep", False, enables_feature=True),
    Argument(
        "distributed_executor_backend|(engine|worker)_use_ray|ray_workers_use_nsight", IGNORED
    ),
    Argument(r"data_parallel_(address|backend|\w+_(lb|port|seconds))|dp_\w+|master_\w+", IGNORED),
    Argument(r"(cpu_)?distributed_timeout_seconds|numa_bind\w*|device_ids", IGNORED),
    Argument(r"max_parallel_loading_workers|headless\w*|\w*fault_tolerance\w*", IGNORED),
    Argument(r"data_parallel_\w+|node_rank|d?cp_kv_cache_interleave_size", IGNORED),
    Argument(r"expert_placement_\w+|enable_ep_weight_filter", IGNORED),
    Argument("all2all_backend", LEFT_OUT, neutral="allgather_reducescatter"),
    Argument("enable_(dbo|eplb|elastic_ep)|num_redundant_experts|ubatch_size", LEFT_OUT),
    Argument(r"(dbo|eplb|elastic_ep)_\w+", IGNORED),  # they need one of the switches above
    Argument(r"d?cp_\w+|enable_(hc_sp|batch_sharded_sampling)", UNCERTAIN),
    Argument(r"disable_(custom_all_reduce|nccl_for_dp_\w+)|enable_shm_tensor_arena", IGNORED),
    # Offloading, and other layouts of the cache
    Argument("cpu_offload_gb", MODELLED, neutral=0, enables_feature=True),
    Argument(r"offload_\w+|cpu_offload_params", REFUSED),
    Argument("disable_hybrid_kv_cache_manager", MODELLED),
    Argument("disable_sliding_window", REFUSED, enables_feature=True),
    Argument("kv_cache_dtype_skip_layers", REFUSED),
    Argument("mamba_((ssm_)?cache_dtype|cache_mode|block_size)", MODELLED),
    Argument(r"mamba_(cache_philox_rounds|ssu_algorithm)|\w+_stochastic_rounding", IGNORED),
    Argument(r"mamba_\w+", UNCERTAIN),
    Argument("swap_space", IGNORED),
    Argument(r"kv_offloading_\w+", IGNORED),  # that cache is in the host's memory
    Argument("(kv|ec)_transfer_config", UNCERTAIN),
    Argument(r"kv_sharing_fast_prefill|swa_bounded_replay|calculate_kv_scales", UNCERTAIN),
    Argument(
        r"enable_mamba_\w+|\w*replayssm\w*|prefix_(match_unit|cache_retention_\w+)", UNCERTAIN
    ),
    # Kernels, compilation and the allocator
    Argument(
        r"(attention|moe|linear|sparse_indexer_topk|gdn_\w+|kda_\w+)_backend",
        UNCERTAIN,
        neutral="auto",
    ),
    Argument("(compilation|attention|kernel|additional)_config|ir_op_priority", UNCERTAIN),
    Argument("monokernel|enable_(flashinfer_autotune|bf16x3_router_gemm)", UNCERTAIN),
    Argument("disable_cascade_attn", IGNORED),
    Argument("override_attention_dtype|worker_cls", UNCERTAIN),
    Argument("device", UNCERTAIN, neutral="cuda"),
    Argument("cuda_graph_sizes|max_(seq|context)_len_to_capture", UNCERTAIN),
    Argument(r"(enable_)?sleep_\w+|enable_(cumem_allocator|nccl_comm_suspend)", UNCERTAIN),
    Argument("checkpoint_prepare_on_startup|(weight_transfer|profiler)_config", UNCERTAIN),
    # Sampling, and what a request can ask for
    Argument("max_logprobs|logits_processor_pattern", IGNORED),
    Argument("logprobs_mode|logits_processors|use_fp64_gumbel", UNCERTAIN),
    Argument("return_sampling_mask|masked_token_ids|(watermark|aux_output)_config", UNCERTAIN),
    Argument("enable_(return_routed_experts|trace_replay|prompt_embeds)", UNCERTAIN),
    Argument("(structured_outputs|reasoning)_config|guided_decoding_backend", IGNORED),
    # Images, audio and video
    Argument(r"mm_(processor_cache|shm_cache|hasher)_\w+|disable_mm_preprocessor_cache", IGNORED),
    Argument("interleave_mm_strings|mm_tensor_refs_config|ec_events_config", IGNORED),
    Argument("limit_mm_per_prompt|mm_encoder_tp_mode|skip_mm_profiling", MODELLED),
    Argument("language_model_only", MODELLED, neutral=False, enables_feature=True),
    Argument(r"mm_\w+", UNCERTAIN),
    Argument(r"media_io_kwargs|video_pruning_\w+|encoder_cache_size|ec_manager_config", UNCERTAIN),
    Argument(r"enable_(mm_embeds|multimodal_encoder_\w+)|disable_chunked_mm_input", UNCERTAIN),
    # What the model is, and where it comes from
    Argument("runner", REFUSED, neutral="generate"),
    Argument("task", REFUSED, neutral="generate", enables_feature=True),
    Argument("convert", REFUSED),
    Argument("rope_scaling", REFUSED, enables_feature=True),
    Argument("config", REFUSED),
    Argument("config_format|code_revision|download_dir|hf_token", IGNORED),
    Argument("generation_config|override_generation_config|seed", IGNORED),
    Argument(
        r"safetensors_\w+|shuffle_safetensors_files|ignore_patterns|use_tqdm_on_load", IGNORED
    ),
    Argument("model_impl", UNCERTAIN, neutral="auto"),
    Argument("hf_config_path|model_(class_overrides|loader_extra_config)", UNCERTAIN),
    Argument("quantization_(config|param_path)|pt_load_map_location|rope_theta", UNCERTAIN),
    Argument("(pooler|diffusion|engram|override_pooler|override_neuron)_config", UNCERTAIN),
    # Speculative decoding and LoRA
    Argument("speculative_config", MODELLED, "sc", enables_feature=True),
    Argument("speculative_model", MODELLED, enables_feature=True),
    Argument("spec_(method|model|tokens)|num_speculative_tokens", MODELLED),
    Argument("speculative_(draft_tensor_parallel_size|model_quantization)", MODELLED),
    Argument(r"ngram_prompt_lookup_\w+|typical_acceptance_sampler_\w+", IGNORED),
    Argument(r"spec(ulative)?_\w+", LEFT_OUT),
    Argument(r"\w*prompt_adapter\w*", LEFT_OUT),
    Argument("disable_logprobs_during_spec_decoding|qlora_adapter_name_or_path", UNCERTAIN),
    Argument("enable_lora", MODELLED, neutral=False, enables_feature=True),
    Argument("max_(loras|(expert_)?lora_rank)|fully_sharded_loras|lora_target_modules", MODELLED),
    Argument("enable_lora_embedding_modules", MODELLED),
    Argument("lora_(modules|dtype|split_k_reduction)|max_cpu_loras|default_mm_loras", IGNORED),
    Argument("lora_extra_vocab_size|enable_moe_shared_loras|max_lora_cls_labels", UNCERTAIN),
    Argument(r"\w*loras?(_\w+)?", LEFT_OUT),
    # The API server
    Argument(r"host|port|uds|root_path|api_key|ssl_\w+|allow\w+|api_server_count", IGNORED),
    Argument(r"served_model_name|tokenizer\w*|chat_template\w*|response_role", IGNORED),
    Argument(r"\w*_parser\w*|enable_auto_tool_choice|enable_prompt_tokens_details", IGNORED),
    Argument(r"\w*_log(_\w+)?|log_\w+|otlp_traces_endpoint|worker_extension_cls", IGNORED),
    Argument(r"grpc(_port)?|h11_\w+|sse_keep_alive_interval|middleware|shutdown_timeout", IGNORED),
    Argument(r"tool_\w+|exclude_tools_\w+|trust_request_\w+|default_chat_template_kwargs", IGNORED),
    Argument(r"reasoning_effort_map|cohere_\w+|anthropic_\w+|fingerprint_\w+", IGNORED),
    Argument("return_tokens_as_token_ids|tokens_only|max_tokenize_tokens", IGNORED),
    Argument("io_processor_plugin|renderer_num_workers|fail_on_environ_validation", IGNORED),
    Argument("enable_(force_include_usage|tokenizer_info_endpoint|request_id_headers)", IGNORED),
    Argument("enable_(ssl_refresh|offline_docs|scale_out|flash_late_interaction)", IGNORED),
    Argument("enable_reasoning|disable_(fastapi_docs|frontend_multiprocessing)", IGNORED),
    # Logs and metrics
    Argument(r"\w*_metrics(_\w+)?|\w*logging\w*|custom_histogram_buckets|jit_monitor_\w+", IGNORED),
    Argument(
        "collect_detailed_traces|enable_(layerwise_nvtx_tracing|server_load_tracking)", IGNORED
    ),
    Argument("(kv_events|watchdog)_config", IGNORED),
)
"""The first row that matches counts. A prediction warns of an argument that has no row."""

VARIABLES = (
    Argument("VLLM_MLA_DISABLE|VLLM_PP_LAYER_PARTITION", REFUSED),
    Argument("VLLM_ALL2ALL_BACKEND", LEFT_OUT),
    Argument("VLLM_USE_(V1|V2_MODEL_RUNNER|FLASHINFER_SAMPLER|BREAKABLE_CUDAGRAPH)", MODELLED),
    Argument("VLLM_ALLOW_LONG_MAX_MODEL_LEN|VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", MODELLED),
    Argument(r"VLLM_\w*(USAGE|LOGGING|TIMEOUT|MULTIPROC|_ROOT|_DIR|_PATH)\w*", IGNORED),
    Argument(r"VLLM_(HOST_IP|PORT|API_KEY|CPU_\w+|SERVER_DEV_MODE)", IGNORED),
    Argument("VLLM_DO_NOT_TRACK|VLLM_USE_MODELSCOPE|VLLM_FLOAT32_MATMUL_PRECISION", IGNORED),
    Argument(r"VLLM_(ALLOW_(RUNTIME_LORA_UPDATING|INSECURE_\w+)|NIXL_SIDE_CHANNEL_\w+)", IGNORED),
    Argument(r"VLLM_(LOG_\w+|TRACE_FUNCTION|SKIP_P2P_CHECK|SLEEP_WHEN_IDLE|\w+_URL)", IGNORED),
    Argument(r"VLLM_(ENABLE_RESPONSES_API_STORE|MEDIA_\w+|KEEP_ALIVE_ON_ENGINE_DEATH)", IGNORED),
)

_BY_NAME = {row.name: row for row in ARGUMENTS}
_BY_SHORT_NAME = {row.short: row for row in ARGUMENTS if row.short}


def setting_row(name: str) -> Argument:
    """A setting needs a row of its own, or a new one would pass for modelled."""
    if name not in _BY_NAME:
        raise LookupError(f"The setting {name} has no row in {__name__}.ARGUMENTS. Add one.")
    return _BY_NAME[name]


SETTING_ROWS = {name: setting_row(name) for name in SETTING_NAMES}


@cache
def serve_arguments() -> "ArgumentTable":
    """scripts/list_vllm_arguments.py writes the file."""
    from profiler.engines.base.arguments import ArgumentTable

    own_names = {f"compilation_config.{name}": name for name in GRAPH_SETTINGS}
    return ArgumentTable(Path(__file__).with_name("serve_arguments.csv"), NEWEST_RELEASE, own_names)


def long_name(name: str) -> str:
    return _BY_SHORT_NAME[name].name if name in _BY_SHORT_NAME else name


@cache
def argument_named(name: str) -> Argument | None:
    return _BY_NAME.get(long_name(name)) or _first_match(ARGUMENTS, name)


def variable_named(name: str) -> Argument | None:
    return _first_match(VARIABLES, name)


def _first_match(rows: tuple[Argument, ...], name: str) -> Argument | None:
    return next((row for row in rows if re.fullmatch(row.name, name)), None)
