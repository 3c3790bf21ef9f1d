"""The lines of vLLM's log that we understand, by the releases that print them.

vLLM means GiB even where it writes GB. Where a line's meaning changed and its words did not, the
release's `Traits` decide.
"""

import re
from functools import partial
from typing import TypeVar

from profiler.core.diagnosis import FailureCause
from profiler.core.figures import Outcome, Phase
from profiler.engines.base.log_format import LEVEL, LineRule, LogFormat, StartupStep
from profiler.engines.vllm.log_ranks import is_numbered

_Meaning = TypeVar("_Meaning")
_BEFORE_POOL = (Phase.STARTUP, Phase.LOAD, Phase.PROFILE)
# A capture during the profile run is only a trial.
_AFTER_POOL = (Phase.STARTUP, Phase.KV_ALLOCATION, Phase.WARMUP)
_VERSION = r"(?P<version>\d[\w.+!-]{1,80}|dev)"
_NUMBER = r"[\d.-]{1,30}"
_COLD = ("compile_cache", "cold")
_WARM = ("compile_cache", "warm")
_SERVER = ("is_server", "yes")
_STARTED = ("engine_started", "yes")
_FINAL = ("pool_is_final", "yes")
_OTHER_SAMPLER = ("VLLM_USE_FLASHINFER_SAMPLER", "0")

_figure = partial(LineRule, must_match=True)
_weights = partial(_figure, begins=Phase.PROFILE, only_in=_BEFORE_POOL, step=StartupStep.WEIGHTS)
_pool = partial(_figure, begins=Phase.KV_ALLOCATION, only_in=_BEFORE_POOL, step=StartupStep.POOL)
_capture = partial(LineRule, begins=Phase.GRAPH_CAPTURE, only_in=_AFTER_POOL)
_ready = partial(LineRule, begins=Phase.IDLE, step=StartupStep.END)
_loading = partial(LineRule, begins=Phase.LOAD, only_in=(Phase.STARTUP,))

_USAGE = "GPU KV cache usage: "

_EVERY_RELEASE = (
    LineRule("vLLM API server version ", _VERSION, states=_SERVER, step=StartupStep.BANNER),
    LineRule("args: Namespace(", states=_SERVER, step=StartupStep.ARGUMENTS),
    LineRule("LLM engine ", rf"(?:\(v{_VERSION}\))? with config", step=StartupStep.ENGINE),
    LineRule("Automatically detected platform ", "(?P<device>[a-z]{2,10})", is_fallback=True),
    LineRule("device_config=cpu", states=("device", "cpu")),
    LineRule("Using ROCm", states=("platform", "rocm")),
    LineRule("HIP out of memory", states=("platform", "rocm")),
    LineRule("device_name=", r"(?P<gpu>(?:NVIDIA|Tesla|AMD)[\w-]{1,80})"),
    LineRule(
        "Chunked prefill is enabled with max_num_batched_tokens=", r"<<max_num_batched_tokens>>\."
    ),
    _loading("Starting to load model"),
    _loading("Using model weights format"),
    _loading("checkpoint shards: "),
    _figure(
        "Maximum concurrency for ",
        "<<max_model_len>> tokens per request: <<max_concurrency>>x",
        Phase.KV_ALLOCATION,
        _BEFORE_POOL,
        step=StartupStep.POOL,
    ),
    _capture("Capturing CUDA graph"),
    _figure(
        "Graph capturing finished in ",
        rf"{_NUMBER} secs(?:\.|, took <<cuda_graph_gib>> GiB)",
        Phase.WARMUP,
        (Phase.STARTUP, Phase.KV_ALLOCATION, Phase.GRAPH_CAPTURE),
    ),
    LineRule("init engine (profile, create kv cache", "", Phase.WARMUP, states=_STARTED),
    LineRule(" total capacity of ", "<<device_total>> GiB", is_fallback=True),
    LineRule(
        " total capacty of ", "<<device_total>> GiB", is_fallback=True
    ),  # PyTorch 2.1's spelling
    LineRule("model's max seq len (", r"<<max_model_len>>\)"),
    _ready("Application startup complete"),
    _ready("Uvicorn running on"),
    _ready("Starting vLLM API server", r"\d* on http"),
    _ready("Processed prompts: "),
    LineRule(_USAGE, "<<kv_usage_percent>>%", Phase.IDLE),
    LineRule("EngineCore encountered a fatal error", states=("died", "yes")),
    LineRule("Engine background task failed", states=("died", "yes")),
)

_ENGINE_V0 = (
    LineRule("Initializing a V0 LLM engine", states=("VLLM_USE_V1", "0")),
    _weights("Loading model weights took ", "<<weights_gib>> GB"),
    _pool(
        "Memory profiling results: ",
        r"(?:duration=\S{1,30}?,?)?total_gpu_memory=<<device_total>>GiB.{0,300}?"
        r"non_torch_memory=<<non_torch_gib>>GiB,? kv_cache_size=<<kv_cache_gib>>GiB,? "
        r"gpu_memory_utilization=<<rounded_utilization>>",
    ),
    _figure(
        "total_gpu_memory (",
        r"<<device_total>>GiB\) x gpu_memory_utilization \(<<rounded_utilization>>\) = "
        "<<budget_gib>>GiB",
    ),
    LineRule("model weights take ", "<<weights_gib>>GiB", is_fallback=True),
    _pool(
        "; non_torch_memory takes ",
        "<<non_torch_gib>>GiB; PyTorch activation peak memory takes <<activation_gib>>GiB; "
        "the rest of the memory reserved for KV Cache is <<kv_cache_gib>>GiB",
    ),
    *(
        _pool(f"# {device} blocks: ", "<<kv_cache_blocks>>,? #", states=("is_v0", "yes"))
        for device in ("GPU", "CUDA", "cuda", "rocm", "cpu", "hpu", "xpu", "tpu")
    ),
    LineRule("# CPU blocks: ", "<<cpu_blocks>>$", is_fallback=True),
    _capture("Capturing the model for CUDA graphs"),
    _capture("Capturing cudagraphs"),
    LineRule("can be stored in KV cache (", r"<<kv_cache_tokens>>\)"),
)

_FROM_0_8 = (
    LineRule("non-default args: ", "{", step=StartupStep.ARGUMENTS),
    LineRule("Using max model len ", "<<max_model_len>>$", is_fallback=True),
    _loading("Loading model from scratch"),
    _weights("Model loading took ", "<<weights_gib>> Gi?B"),
    LineRule("Compiling a graph for", states=_COLD),
    LineRule("Cache the graph", states=_COLD),
    LineRule("Directly load", states=_WARM),
    LineRule("Using FlashInfer for top-p", states=("VLLM_USE_FLASHINFER_SAMPLER", "1")),
    LineRule("PyTorch-native implementation of top-p", states=_OTHER_SAMPLER),
    _pool("KV cache size: ", "<<kv_cache_tokens>> tokens"),
    LineRule("models's max seq len (", r"<<max_model_len>>\)"),
    LineRule(
        "larger than the available KV cache memory (", "<<kv_cache_gib>> GiB", is_fallback=True
    ),
    LineRule("after num_gpu_blocks is: ", "<<blocks_of_all_engines>>$", states=_STARTED),
)

_FROM_0_9 = (
    _figure("torch peak memory increase: ", "<<activation_gib>>GiB"),
    _figure("non-torch forward increase memory: ", "<<non_torch_gib>>GiB"),
    LineRule("; weights memory: ", "<<weights_gib>>GiB", is_fallback=True),
    LineRule("requested GPU memory: ", "<<budget_gib>> GiB"),
    LineRule("Requested memory: ", r"<<rounded_utilization>> \(util\), <<budget_gib>> GiB"),
    _pool("Available KV cache memory: ", "<<kv_cache_gib>> GiB"),
    _figure(
        "Free memory on device ",
        r"(?:[a-z]{2,5}(?::\d{1,3})?)?\(<<free_gib>>/<<device_total>> GiB\) on startup",
    ),
    LineRule("desired GPU memory utilization (", r"<<gpu_memory_utilization>>, <<budget_gib>> GiB"),
)

_FROM_0_10 = (
    LineRule(
        "setting cudagraph_mode=", r"(?P<cudagraph_mode>FULL_AND_PIECEWISE|FULL_DECODE_ONLY|[A-Z]+)"
    ),
    LineRule("Setting attention block size to ", "<<block_size>> tokens"),
    _figure(
        "Desired GPU memory utilization is (", "<<gpu_memory_utilization>>, <<budget_gib>> GiB"
    ),
    _figure(
        "Actual usage is ",
        r"(?:<<stated_weights_gib>> GiB for weight|<<consumed_gib>> GiB for consumed memory "
        r"\(weights \+ non-torch\)), <<stated_activation_gib>> GiB for peak activation, "
        r"(?:<<non_torch_gib>> GiB for non-torch memory, )?and <<cuda_graph_gib>> GiB for CUDA",
    ),
    LineRule("Current kv cache memory in use is ", "<<kv_cache_gib>> GiB", is_fallback=True),
    _pool("GiB, reserved ", "<<kv_cache_gib>> ?GiB memory for KV", states=_FINAL, must_match=False),
    LineRule("Initial free memory ", ":?<<startup_free>> GiB"),
    LineRule(
        "worker init memory snapshot: ",
        rf"torch_peak={_NUMBER}GiB, free_memory=<<free_gib>>GiB, total_memory=<<device_total>>GiB",
    ),
    LineRule("worker requested memory: ", "<<budget_gib>>GiB"),
)

_FROM_0_14 = (
    LineRule("█  version ", _VERSION, states=_SERVER, step=StartupStep.BANNER),
    LineRule("█  model ", r"(?P<model>\S{1,300})"),
    LineRule("vLLM server version ", _VERSION + "(?=,)", states=_SERVER, step=StartupStep.BANNER),
    _ready("Starting vLLM server on http"),
    LineRule("Auto-fit max_model_len: reduced from ", r"\d+ to <<max_model_len>> to"),
    LineRule("Using V2 Model Runner", states=("VLLM_USE_V2_MODEL_RUNNER", "1")),
    *(
        _pool(f"{how} set (", rf"<<kv_cache_gib>>/{_NUMBER}\) GiB for KV", states=("device", "cpu"))
        for how in ("Explicitly", "Auto")
    ),
)

_FROM_0_18 = (
    _figure("Estimated CUDA graph memory: ", "<<cuda_graph_estimate_gib>> GiB"),
    _figure(
        "CUDA graph pool memory: ",
        r"<<cuda_graph_gib>> GiB \(actual\), <<cuda_graph_estimate_gib>> GiB \(estimated\)",
    ),
    LineRule(
        "graph memory profiling is enabled",
        states=("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "1"),
    ),
    LineRule(
        "graph memory profiling is disabled",
        states=("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "0"),
    ),
    LineRule("The current --gpu-memory-utilization=", "<<gpu_memory_utilization>> is"),
    LineRule("FlashInfer top-p/top-k sampling disabled", states=_OTHER_SAMPLER),
    LineRule(
        "FlashInfer top-p/top-k sampling unavailable",
        ".{0,300}?; falling back",
        states=_OTHER_SAMPLER,
    ),
)

_FROM_0_34 = (
    LineRule(
        "FlashInfer kernels are disabled: ",
        warning="vLLM ran without FlashInfer, since it found no nvcc or no ninja. A host that has "
        "them, or vLLM's image, may choose another sampler and attention backend, and so have "
        "another pool.",
    ),
    LineRule("Disabling the extensible KV cache", states=("enable_extensible_kv_cache", "false")),
    # The pool is sized again after warm-up, and these figures are the final ones.
    _figure(
        "Memory after warmup: ",
        r".{0,80}?, <<final_activation_gib>> GiB kept for transient activations"
        r"(?:.{0,200}?; <<kv_cache_blocks>> KV cache blocks \(<<kv_cache_gib>> GiB\))?",
        Phase.KV_ALLOCATION,
        states=_FINAL,
    ),
    _figure(
        "Extended KV cache to ",
        r"<<kv_cache_blocks>> blocks \(<<kv_cache_gib>> GiB\)",
        Phase.WARMUP,
        states=_FINAL,
    ),
)


def _frames(meaning: _Meaning, *functions: str) -> dict[str, _Meaning]:
    """How a traceback shows the functions whose names begin so."""
    return {f", in {name}": meaning for name in functions}


LOG_FORMAT = LogFormat(
    engine="vllm",
    rules=(
        *_EVERY_RELEASE,
        *_ENGINE_V0,
        *_FROM_0_8,
        *_FROM_0_9,
        *_FROM_0_10,
        *_FROM_0_14,
        *_FROM_0_18,
        *_FROM_0_34,
    ),
    prefix=re.compile(
        rf"{LEVEL} (?:\d{{4}}-)?(?P<clock>\d\d-\d\d \d\d:\d\d:\d\d)[.,\d]* \[?[^\s\]]{{1,200}}\] ?"
    ),
    process_names=re.compile(
        r"A(?:PI|pi)Server|MainProcess|EngineCore|(?:Vllm|Ray)?Worker|DPCoordinator|raylet"
    ),
    is_unique_process=is_numbered,
    usage_keyword=_USAGE,
    progress_marks=("% Completed",),
    failures={
        "on startup is less than desired": Outcome.INSUFFICIENT_FREE_MEMORY,
        "allocation is less than requested memory for kv": Outcome.INSUFFICIENT_FREE_MEMORY,
        "No available memory for the cache blocks": Outcome.NO_MEMORY_FOR_CACHE,
        "leaving none for the KV cache": Outcome.NO_MEMORY_FOR_CACHE,
        "Cannot auto-fit max_model_len": Outcome.NO_MEMORY_FOR_CACHE,
        "larger than the available KV cache memory": Outcome.KV_CACHE_TOO_SMALL,
        "maximum number of tokens that can be stored in KV cache": Outcome.KV_CACHE_TOO_SMALL,
        "exceeds available Mamba cache blocks": Outcome.KV_CACHE_TOO_SMALL,
        "must be divisible by tensor parallel size": Outcome.INVALID_SETTINGS,
        "must be divisible by pipeline parallel size": Outcome.INVALID_SETTINGS,
        "is not divisible by": Outcome.INVALID_SETTINGS,
        "is not aligned with the quantized weight shape": Outcome.INVALID_SETTINGS,
        "is greater than the derived max_model_len": Outcome.INVALID_SETTINGS,
        "is smaller than max_model_len": Outcome.INVALID_SETTINGS,
        "must be greater than or equal to max_num_seqs": Outcome.INVALID_SETTINGS,
        "Bfloat16 is only supported on GPUs": Outcome.INVALID_SETTINGS,
        "is not supported for the current GPU": Outcome.INVALID_SETTINGS,
        "is not supported for quantization method": Outcome.INVALID_SETTINGS,
        "Unknown quantization method": Outcome.INVALID_SETTINGS,
        "does not match the quantization method": Outcome.INVALID_SETTINGS,
        "No valid attention backend found": Outcome.INVALID_SETTINGS,
        "Pipeline parallelism is not supported": Outcome.INVALID_SETTINGS,
        "required GPUs exceeds the total number": Outcome.INVALID_SETTINGS,
        "is larger than the number of available GPUs": Outcome.INVALID_SETTINGS,
        "error: unrecognized arguments": Outcome.INVALID_SETTINGS,
        "error: argument ": Outcome.INVALID_SETTINGS,
        "Error in memory profiling": Outcome.ERROR,
    },
    traces={
        "EngineCore failed to start": Phase.STARTUP,
        "Failed to load model": Phase.LOAD,
        **_frames(Phase.LOAD, "init_device", "load_model", "initialize_model", "create_weights"),
        **_frames(Phase.LOAD, "load_weights", "process_weights_after_loading"),
        **_frames(Phase.PROFILE, "determine_available_memory", "determine_num_available_blocks"),
        **_frames(Phase.PROFILE, "profile_run", "profile_num_", "profile_cudagraph", "profile_enc"),
        **_frames(Phase.KV_ALLOCATION, "initialize_from_config", "initialize_cache"),
        **_frames(Phase.KV_ALLOCATION, "initialize_kv_cache", "_allocate_kv_cache"),
        **_frames(
            Phase.KV_ALLOCATION, "_init_cache_engine", "allocate_gpu_cache", "extend_kv_cache"
        ),
        **_frames(Phase.WARMUP, "compile_or_warm_up_model", "_warm_up_model", "kernel_warmup"),
        **_frames(Phase.WARMUP, "_compile_or_warm_up_model", "warmup_kernels", "_warmup_kernels"),
        **_frames(Phase.GRAPH_CAPTURE, "capture_model", "_capture_cudagraphs"),
        **_frames(Phase.IDLE, "execute_model", "sample_tokens", "execute_dummy_batch"),
    },
    serving_traces=(
        "Dumping input data",
        "EngineCore encountered a fatal error",
        "Engine background task failed",
        *_frames(Phase.IDLE, "run_busy_loop", "_process_engine_step", "step_with_batch_queue"),
        *_frames(Phase.IDLE, "_run_engine", "run_engine_loop", "engine_step", "step_async"),
    ),
    components={
        **dict.fromkeys(
            ("Loading drafter model", "/spec_decode/", "_mtp.py", "_eagle.py", "_eagle3.py"),
            FailureCause.DRAFTER,
        ),
        **_frames(FailureCause.MEDIA_ENCODER, "embed_multimodal", "get_multimodal_embeddings"),
        **_frames(FailureCause.MEDIA_ENCODER, "_process_image_input", "_process_video_input"),
        **_frames(FailureCause.MEDIA_ENCODER, "_execute_mm_encoder"),
    },
    secondary_errors=(
        "See root cause above",
        "the stack trace above",
        "See stack trace",
        "Cancelled",
    ),
    signature="/vllm/",
    extra_keywords=("GiB", " GB", " blocks: ", "KV cache size"),
    error_numbers=(
        r"\(<<device_free_bytes>>/<<device_total_bytes>>\)",
        r"memory utilization \(<<gpu_memory_utilization>>, <<budget_bytes>>",
        "<<kv_needed_bytes>> KV cache is needed",
        r"available KV cache memory \(<<kv_available_bytes>>",
        r"max seq len \(<<max_model_len>>",
        "maximum model length is <<longest_request_tokens>>",
        r"stored in KV cache \(<<longest_request_tokens>>",
        r"derived max_model_len \(\w{1,40}=<<model_limit_tokens>>",
        "with <<max_num_seqs>> dummy requests",
        r"max_num_seqs \(<<max_num_seqs>>",
        r"Mamba cache blocks \(<<state_blocks>>",
        r"attention heads \(<<attention_heads>>",
        r"tensor parallel size \(<<tensor_parallel_size>>",
    ),
    error_causes={"Error in memory profiling": FailureCause.MEMORY_FREED_DURING_PROFILING},
)
