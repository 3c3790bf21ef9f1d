"""The lines of vLLM's log that we understand.

A group's name is the fact that it states. A name that ends in `_gib` is a size on the rank that
printed the line; vLLM means GiB even where it writes GB.
"""

import re
from dataclasses import dataclass

from profiler.core.figures import Outcome, Phase

_PLACEHOLDER = re.compile(r"<<(\w+)>>")


@dataclass(frozen=True)
class Rule:
    keyword: str
    """Plain text that the line must hold. The pattern is matched from its end."""
    pattern: re.Pattern[str]
    begins: Phase | None = None
    only_in: tuple[Phase, ...] = ()
    """The phases from which `begins` is entered; any if empty."""
    states: tuple[str, str] | None = None


def _rule(
    keyword: str,
    rest: str = "",
    begins: Phase | None = None,
    only_in: tuple[Phase, ...] = (),
    states: tuple[str, str] | None = None,
) -> Rule:
    """`<<name>>` in `rest` stands for a number."""
    pattern = _PLACEHOLDER.sub(r"(?P<\1>-?\\d[\\d,]{0,20}(?:\\.\\d{1,20})?)", rest)
    return Rule(keyword, re.compile(pattern), begins, only_in, states)


_BEFORE_POOL = (Phase.STARTUP, Phase.LOAD, Phase.PROFILE)
# A capture during the profile run is only a trial.
_AFTER_POOL = (Phase.KV_ALLOCATION, Phase.WARMUP)
_COLD = ("compile_cache", "cold")
_WARM = ("compile_cache", "warm")

RULES = (
    _rule("LLM engine (v", r"(?P<version>[^)\s]{1,60})\) with config"),
    _rule("max_seq_len=", "<<max_model_len>>,"),
    _rule("dtype=torch.", r"(?P<dtype>\w{1,20}), max_seq_len"),
    _rule("device_config=", r"(?P<device>\w{1,10}),"),
    _rule("'cudagraph_mode': <CUDAGraphMode.", r"(?P<cudagraph_mode>[A-Z_]{1,30})"),
    _rule("setting cudagraph_mode=", r"(?P<cudagraph_mode>[A-Z_]{1,30})"),
    _rule("Chunked prefill is enabled with max_num_batched_tokens=", "<<max_num_batched_tokens>>"),
    _rule("Starting to load model", begins=Phase.LOAD, only_in=(Phase.STARTUP,)),
    _rule("Loading model from scratch", begins=Phase.LOAD, only_in=(Phase.STARTUP,)),
    _rule("Loading model weights took ", "<<weights_gib>> GB", Phase.PROFILE, _BEFORE_POOL),
    _rule("Model loading took ", "<<weights_gib>> Gi?B", Phase.PROFILE, _BEFORE_POOL),
    _rule("Compiling a graph for", states=_COLD),
    _rule("Cache the graph", states=_COLD),
    _rule("Directly load", states=_WARM),
    # Engine V0
    _rule("x gpu_memory_utilization (", r"[\d.]{1,20}\) = <<budget_gib>>GiB"),
    _rule(
        "; non_torch_memory takes ",
        "<<non_torch_gib>>GiB; PyTorch activation peak memory takes <<activation_gib>>GiB; "
        "the rest of the memory reserved for KV Cache is <<kv_cache_gib>>GiB",
        Phase.KV_ALLOCATION,
        _BEFORE_POOL,
    ),
    *(
        _rule(f"# {device} blocks: ", "<<kv_cache_blocks>>, #", Phase.KV_ALLOCATION, _BEFORE_POOL)
        for device in ("GPU", "CUDA", "cuda")
    ),
    # Engine V1
    _rule("torch peak memory increase: ", "<<activation_gib>>GiB"),
    _rule("non-torch forward increase memory: ", "<<non_torch_gib>>GiB"),
    _rule("Free memory on device (", r"<<free_gib>>/<<total_gib>> GiB\) on startup\."),
    _rule(
        "worker init memory snapshot: ",
        r"torch_peak=[\d.]{1,20}GiB, free_memory=<<free_gib>>GiB, total_memory=<<total_gib>>GiB",
    ),
    _rule("worker requested memory: ", "<<budget_gib>>GiB"),
    _rule("Estimated CUDA graph memory: ", "<<cuda_graph_estimate_gib>> GiB"),
    _rule("GiB (actual), ", r"<<cuda_graph_estimate_gib>> GiB \(estimated\)"),
    _rule("CUDA graph memory profiling is enabled", states=("graph_estimate_applied", "yes")),
    _rule("Available KV cache memory: ", "<<kv_cache_gib>> GiB", Phase.KV_ALLOCATION, _BEFORE_POOL),
    _rule(
        "GiB, reserved ", "<<kv_cache_gib>> GiB memory for KV", Phase.KV_ALLOCATION, _BEFORE_POOL
    ),
    *(
        _rule(f"{how} set (", r"<<kv_cache_gib>>/[\d.]+\) GiB for KV", Phase.KV_ALLOCATION)
        for how in ("Explicitly", "Auto")
    ),
    _rule("KV cache size: ", "<<kv_cache_tokens>> tokens", Phase.KV_ALLOCATION, _BEFORE_POOL),
    _rule("Maximum concurrency for ", "<<max_model_len>> tokens per request: <<max_concurrency>>x"),
    _rule("Capturing CUDA graph", begins=Phase.GRAPH_CAPTURE, only_in=_AFTER_POOL),
    _rule("Capturing cudagraphs", begins=Phase.GRAPH_CAPTURE, only_in=_AFTER_POOL),
    _rule(
        "Graph capturing finished in ",
        r"[\d.]{1,30} secs(?:, took <<cuda_graph_gib>> GiB)?",
        Phase.WARMUP,
        (Phase.KV_ALLOCATION, Phase.GRAPH_CAPTURE),
    ),
    _rule("Desired GPU memory utilization is (", r"[\d.]{1,20}, <<budget_gib>> GiB\)"),
    _rule("GiB for weight, ", r"[\d.-]{1,20} GiB for peak activation, <<non_torch_gib>> GiB"),
    _rule("Actual usage is ", "<<consumed_gib>> GiB for consumed memory"),
    _rule("GiB for weight, ", "<<stated_activation_gib>> GiB for peak activation"),
    _rule("(weights + non-torch), ", "<<stated_activation_gib>> GiB for peak activation"),
    _rule(", and ", "<<cuda_graph_gib>> GiB for CUDAGraph memory"),
    # From 0.34 the pool is sized again after warm-up, and these figures are the final ones.
    _rule(
        "GiB committed to the KV cache, ",
        "<<final_activation_gib>> GiB kept for transient activations",
        Phase.KV_ALLOCATION,
    ),
    _rule(
        "Extended KV cache to ",
        r"<<kv_cache_blocks>> blocks \(<<kv_cache_gib>> GiB\)",
        Phase.WARMUP,
    ),
    _rule("init engine (profile, create kv cache, warmup model)", begins=Phase.WARMUP),
    _rule("Application startup complete", begins=Phase.IDLE),
)

OUT_OF_MEMORY = (
    "out of memory.",
    "error: out of memory",
    "out of memory occurred",
    "OutOfMemoryError: ",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "not enough GPU memory",
    "can't allocate memory",
    "std::bad_alloc",
)

OUT_OF_MEMORY_OUTCOMES = {
    Phase.STARTUP: Outcome.OOM_LOAD,
    Phase.LOAD: Outcome.OOM_LOAD,
    Phase.PROFILE: Outcome.OOM_PROFILE,
    Phase.KV_ALLOCATION: Outcome.OOM_WARMUP,
    Phase.GRAPH_CAPTURE: Outcome.OOM_GRAPH_CAPTURE,
    Phase.WARMUP: Outcome.OOM_WARMUP,
    Phase.IDLE: Outcome.OOM_SERVING,
}

FAILURES = {
    "on startup is less than desired": Outcome.INSUFFICIENT_FREE_MEMORY,
    "allocation is less than requested memory for kv": Outcome.INSUFFICIENT_FREE_MEMORY,
    "No available memory for the cache blocks": Outcome.NO_MEMORY_FOR_CACHE,
    "leaving none for the KV cache": Outcome.NO_MEMORY_FOR_CACHE,
    "larger than the available KV cache memory": Outcome.KV_CACHE_TOO_SMALL,
    "maximum number of tokens that can be stored in KV cache": Outcome.KV_CACHE_TOO_SMALL,
    "exceeds available Mamba cache blocks": Outcome.KV_CACHE_TOO_SMALL,
    "must be divisible by tensor parallel size": Outcome.INVALID_SETTINGS,
    "is not divisible by": Outcome.INVALID_SETTINGS,
    "is greater than the derived max_model_len": Outcome.INVALID_SETTINGS,
    "is smaller than max_model_len": Outcome.INVALID_SETTINGS,
    "must be greater than or equal to max_num_seqs": Outcome.INVALID_SETTINGS,
    "Bfloat16 is only supported on GPUs": Outcome.INVALID_SETTINGS,
    "is not supported for the current GPU": Outcome.INVALID_SETTINGS,
    "Unknown quantization method": Outcome.INVALID_SETTINGS,
    "does not match the quantization method": Outcome.INVALID_SETTINGS,
    "No valid attention backend found": Outcome.INVALID_SETTINGS,
    "Pipeline parallelism is not supported": Outcome.INVALID_SETTINGS,
    "error: unrecognized arguments": Outcome.INVALID_SETTINGS,
    "error: argument ": Outcome.INVALID_SETTINGS,
    "Error in memory profiling": Outcome.ERROR,
}

AFTERMATH = ("See root cause above", "check the stack trace above", "See stack trace", "Cancelled")
"""Exceptions that only report an earlier one."""
