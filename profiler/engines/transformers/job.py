"""What vLLM's settings mean to Transformers. A run and its prediction both start from this."""

from collections.abc import Sequence
from typing import NamedTuple

from profiler.core.errors import InputError
from profiler.core.settings import AUTO_FIT, Settings
from profiler.core.workload import AnyWorkload, Workload

PINNED_RELEASE = "5.27.1"
"""The one that kvscope installs, and that the prediction is checked against."""

_DEFAULT_LENGTH = 1024
_DEFAULT_DECODE_TOKENS = 16
_QUANTIZATIONS = {"bitsandbytes": "nf4", "bitsandbytes-fp4": "fp4", "bitsandbytes-8bit": "int8"}
_SUPPORTED = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
    *("dtype", "quantization", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("enforce_eager", "revision", "hf_overrides", "trust_remote_code", "skip_tokenizer_init"),
)
# Any other setting is refused, unless it is turned off or has one of these values.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "kv_cache_dtype": ("auto",),
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "load_format": ("auto", "dummy"),
    "cudagraph_mode": ("NONE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"),
}


class Job(NamedTuple):
    batch: int
    prompt: int
    length: int
    """Tokens that each sequence has cached at the end."""
    quantization: str | None
    """nf4, fp4 or int8."""
    capture_sizes: tuple[int, ...]


def with_workload(settings: Settings, workloads: Sequence[AnyWorkload]) -> Settings:
    """The workload gives the batch and the length where the settings do not."""
    if not workloads:
        return settings
    workload = workloads[0]
    if len(workloads) > 1 or not isinstance(workload, Workload) or workload.shared_prefix_tokens:
        raise InputError(
            "Transformers serves no requests, so it takes one workload, with no command and no "
            "shared prefix. Sweep max_num_seqs and max_model_len instead, or use vLLM."
        )
    batch, prompt = settings.max_num_seqs or workload.concurrency, max(workload.prompt_lengths)
    settings = settings.replace(max_num_seqs=batch)
    if settings.max_model_len is not None:
        return settings
    return settings.replace(
        max_model_len=workload.longest_request,
        max_num_batched_tokens=settings.max_num_batched_tokens or batch * prompt,
    )


def job_of(settings: Settings, extra_args: Sequence[str], has_gpu: bool) -> Job:
    """Raises InputError, naming what has no meaning here."""
    _refuse_what_is_lacking(settings, extra_args)
    batch, length = settings.max_num_seqs or 1, settings.max_model_len or _DEFAULT_LENGTH
    if length == AUTO_FIT or length < 2:
        raise InputError("Transformers needs max_model_len as a number of tokens, 2 or more.")
    prompt = max(1, length - _DEFAULT_DECODE_TOKENS)
    if settings.max_num_batched_tokens is not None:
        prompt = min(settings.max_num_batched_tokens // batch, length - 1)
    if not prompt:
        raise InputError(f"max_num_batched_tokens must be at least max_num_seqs, {batch}.")
    has_graphs = has_gpu and settings.cudagraph_mode != "NONE" and not settings.enforce_eager
    sizes = _capture_sizes(settings, batch) if has_graphs else ()
    return Job(batch, prompt, length, _QUANTIZATIONS.get(settings.quantization or ""), sizes)


def _refuse_what_is_lacking(settings: Settings, extra_args: Sequence[str]) -> None:
    lacking = [
        name if name in settings.others else f"{name}={value}"  # such a value may be a secret
        for name, value in settings.given().items()
        if not (name in _SUPPORTED or value is False or value in _SUPPORTED_VALUES.get(name, ()))
    ]
    if lacking := [*lacking, *extra_args[:1]]:
        raise InputError(
            f"The Transformers engine has nothing like {' or '.join(lacking)}. "
            "Leave that out, or use vLLM."
        )
    if settings.quantization not in (None, *_QUANTIZATIONS):
        raise InputError(
            f"Transformers cannot apply quantization={settings.quantization}. Use one of "
            f"{', '.join(_QUANTIZATIONS)}; a quantized checkpoint needs no setting."
        )


def _capture_sizes(settings: Settings, batch: int) -> tuple[int, ...]:
    largest = min(batch, settings.max_cudagraph_capture_size or batch)
    sizes = tuple(each for each in settings.cudagraph_capture_sizes or [largest] if each <= largest)
    if not sizes:
        raise InputError(
            f"Every size in cudagraph_capture_sizes is above the batch of {largest}. "
            "Add a smaller one, or raise max_num_seqs."
        )
    return sizes
