"""The table of vLLM's arguments and variables: what the memory model does with each."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from profiler.core.settings import SETTING_NAMES


class Support(Enum):
    MODELLED = auto()
    IGNORED = auto()
    """It does not change memory."""
    LEFT_OUT = auto()
    """It takes memory that the model leaves out. A prediction says so, and widens its interval."""
    REFUSED = auto()
    """It changes how memory is laid out, so the model must not answer."""


MODELLED, IGNORED, LEFT_OUT, REFUSED = Support


class Argument(NamedTuple):
    name: str
    """With underscores. A regular expression stands for a family of arguments."""
    support: Support
    short: str | None = None
    neutral: object = None
    """The value that asks for nothing, in every release."""
    needs: str | None = None
    """The field of `releases.Traits` that says whether a release has the argument."""
    adds_ranks: bool = False
    """It starts ranks that a run cannot follow."""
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
    Argument("scheduling_policy", IGNORED),
    # Other kinds of parallelism
    Argument("data_parallel_size", REFUSED, "dp", 1, adds_ranks=True, enables_feature=True),
    Argument("prefill_context_parallel_size", REFUSED, "pcp", 1, adds_ranks=True),
    Argument("nnodes", REFUSED, neutral=1, adds_ranks=True),
    Argument("decode_context_parallel_size", REFUSED, "dcp", 1, enables_feature=True),
    Argument("enable_expert_parallel", REFUSED, "ep", False, enables_feature=True),
    Argument("distributed_executor_backend", IGNORED),
    # Offloading, and other layouts of the cache
    Argument("cpu_offload_gb", REFUSED, neutral=0, enables_feature=True),
    Argument(r"offload_\w+", REFUSED),
    Argument("disable_hybrid_kv_cache_manager", REFUSED),
    Argument("disable_sliding_window", REFUSED, enables_feature=True),
    Argument("kv_cache_dtype_skip_layers", REFUSED),
    Argument(r"mamba_\w+", REFUSED),
    Argument("swap_space", IGNORED),
    # What the model is, and where it comes from
    Argument("runner", REFUSED, neutral="generate"),
    Argument("task", REFUSED, neutral="generate", enables_feature=True),
    Argument("convert", REFUSED),
    Argument("rope_scaling", REFUSED, enables_feature=True),
    Argument("config", REFUSED),
    Argument("config_format|code_revision|download_dir|hf_token", IGNORED),
    Argument("generation_config|override_generation_config|seed", IGNORED),
    # Speculative decoding and LoRA
    Argument("speculative_config|speculative_model", LEFT_OUT, enables_feature=True),
    Argument(r"speculative_\w+|num_speculative_tokens", LEFT_OUT),
    Argument("enable_lora", LEFT_OUT, enables_feature=True),
    Argument(r"\w*loras?(_\w+)?", LEFT_OUT),
    # The API server
    Argument(r"host|port|uds|root_path|api_key|ssl_\w+|allow\w+|api_server_count", IGNORED),
    Argument(r"served_model_name|tokenizer\w*|chat_template\w*|response_role", IGNORED),
    Argument(r"\w*_parser\w*|enable_auto_tool_choice|enable_prompt_tokens_details", IGNORED),
    Argument(r"\w*_log(_\w+)?|log_\w+|otlp_traces_endpoint|worker_extension_cls", IGNORED),
)
"""The first row that matches counts. A prediction warns of an argument that has no row."""

VARIABLES = (
    Argument("VLLM_MLA_DISABLE|VLLM_PP_LAYER_PARTITION", REFUSED),
    Argument("VLLM_USE_(V1|V2_MODEL_RUNNER|FLASHINFER_SAMPLER)", MODELLED),
    Argument("VLLM_ALLOW_LONG_MAX_MODEL_LEN|VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", MODELLED),
    Argument(r"VLLM_\w*(USAGE|LOGGING|TIMEOUT|MULTIPROC|_ROOT|_DIR|_PATH)\w*", IGNORED),
    Argument(r"VLLM_(HOST_IP|PORT|API_KEY|CPU_\w+|SERVER_DEV_MODE)", IGNORED),
    Argument("VLLM_DO_NOT_TRACK|VLLM_USE_MODELSCOPE", IGNORED),
)

_BY_NAME = {row.name: row for row in ARGUMENTS}
_BY_SHORT_NAME = {row.short: row for row in ARGUMENTS if row.short}


def setting_row(name: str) -> Argument:
    """A setting needs a row of its own, or a new one would pass for modelled."""
    if name not in _BY_NAME:
        raise LookupError(f"The setting {name} has no row in {__name__}.ARGUMENTS. Add one.")
    return _BY_NAME[name]


SETTING_ROWS = {name: setting_row(name) for name in SETTING_NAMES}


def long_name(name: str) -> str:
    return _BY_SHORT_NAME[name].name if name in _BY_SHORT_NAME else name


@cache
def argument_named(name: str) -> Argument | None:
    return _BY_NAME.get(long_name(name)) or _first_match(ARGUMENTS, name)


def variable_named(name: str) -> Argument | None:
    return _first_match(VARIABLES, name)


def _first_match(rows: tuple[Argument, ...], name: str) -> Argument | None:
    return next((row for row in rows if re.fullmatch(row.name, name)), None)
