"""The engine settings that shape memory, under vLLM's argument names."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

from profiler.core.fields import Count, Size, Switch, Utilization, as_list, choice, typed_or_text
from profiler.core.units import parse_count

AUTO_FIT = -1
ALIASES = {
    "batch_size": "max_num_seqs",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "kv_cache_memory": "kv_cache_memory_bytes",
}
GRAPH_SETTINGS = ("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size")
GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
KV_CACHE_DTYPES = (
    "auto",
    "float16",
    "bfloat16",
    "fp8",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_ds_mla",
    "nvfp4",
    "nvfp4_ds_mla",
    "fp8_per_token_head",
    "int8_per_token_head",
    "int4_per_token_head",
    "fp8_inc",
    "nvfp4_4over6",
    "mxfp4_mla",
    "turboquant_k8v4",
    "turboquant_4bit_nc",
    "turboquant_k3v4_nc",
    "turboquant_3bit_nc",
    "octave_k3v4",
    "octave_k3v3",
    "octave_k3v3_compact",
    "ultraquant_4bit",
)
_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
_FLOAT32_ALIASES = {"float": "float32", "fp32": "float32"}


def canonical_name(key: str) -> str:
    """Turn `--max-model-len` or `batch_size` into the name of a `Settings` field."""
    name = key.strip().lstrip("-").replace("-", "_").lower()
    return ALIASES.get(name, name)


def _context_length(value: object) -> int:
    length = AUTO_FIT if str(value).strip().lower() == "auto" else parse_count(value)
    if length != AUTO_FIT and not 0 < length < 2**40:
        raise ValueError(f"must be a positive number of tokens or 'auto', got {value}")
    return length


ContextLength = Annotated[
    int,
    BeforeValidator(_context_length),
    typed_or_text("integer", "^(auto|[0-9][0-9,_.]*[kKmM]?)$"),
]
Dtype = Annotated[
    str, choice("auto", "float16", "bfloat16", "float32", aliases=_DTYPE_ALIASES | _FLOAT32_ALIASES)
]
KvCacheDtype = Annotated[str, choice(*KV_CACHE_DTYPES, aliases=_DTYPE_ALIASES)]
GraphMode = Annotated[str, choice(*GRAPH_MODES, aliases={"off": "NONE", "false": "NONE"})]
CaptureSizes = Annotated[
    tuple[Count, ...],
    Field(min_length=1),
    BeforeValidator(as_list),
    AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
]
Word = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]


class Settings(BaseModel):
    """None means the engine's own default, and is left out of the JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    max_model_len: ContextLength | None = Field(None, description="Longest request, in tokens.")
    max_num_seqs: Count | None = Field(None, description="Batch size: most requests in one step.")
    max_num_batched_tokens: Count | None = Field(None, description="Most tokens in one step.")
    gpu_memory_utilization: Utilization | None = Field(
        None, description="Share of the device that the engine may budget."
    )
    kv_cache_memory_bytes: Size | None = Field(
        None, description="Fixed KV pool per device. vLLM then skips its profiling."
    )
    num_gpu_blocks_override: Count | None = Field(None, description="Fixed number of KV blocks.")
    block_size: Count | None = Field(None, description="Tokens per KV block.")
    dtype: Dtype | None = Field(None, description="auto, float16, bfloat16 or float32.")
    kv_cache_dtype: KvCacheDtype | None = Field(None, description="auto, fp8, and so on.")
    quantization: Word | None = Field(None, description="Weight quantization method.")
    tensor_parallel_size: Count | None = Field(None, description="Devices that split each layer.")
    pipeline_parallel_size: Count | None = Field(None, description="Pipeline stages.")
    cudagraph_mode: GraphMode | None = Field(None, description=", ".join(GRAPH_MODES) + ".")
    cudagraph_capture_sizes: CaptureSizes | None = Field(
        None, description="Batch sizes to capture graphs for."
    )
    max_cudagraph_capture_size: Count | None = Field(
        None, description="Largest batch size to capture a graph for."
    )
    enforce_eager: Switch | None = Field(None, description="No graphs and no torch.compile.")
    enable_prefix_caching: Switch | None = Field(None, description="Reuse shared prefixes.")
    enable_chunked_prefill: Switch | None = Field(None, description="Split long prompts.")
    enable_extensible_kv_cache: Switch | None = Field(
        None, description="Size the pool after graph capture (vLLM 0.34 and later)."
    )
    load_format: Word | None = Field(None, description="`dummy` skips the weight download.")
    revision: str | None = Field(None, description="Branch, tag or commit of a Hub model.")
    hf_overrides: dict[str, JsonValue] | None = Field(
        None, description="Values that replace those in the model's config."
    )
    trust_remote_code: Switch | None = Field(None, description="Let the model run its own code.")
    skip_tokenizer_init: Switch | None = Field(None, description="For a model with no tokenizer.")

    @model_validator(mode="before")
    @classmethod
    def _canonical_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        renamed = {canonical_name(str(key)): value for key, value in given.items()}
        if len(renamed) < len(given):
            raise ValueError("one setting is given twice, under two spellings")
        return renamed

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}

    def given(self) -> dict[str, Any]:
        """The settings that are set, as JSON values."""
        return self.model_dump(mode="json")

    def replace(self, **changes: object) -> Self:
        """A validated copy with `changes` applied; None unsets."""
        return self.model_validate(self.given() | changes)

    @property
    def device_count(self) -> int:
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)


SWITCHES = frozenset(
    {
        "enforce_eager",
        "enable_prefix_caching",
        "enable_chunked_prefill",
        "enable_extensible_kv_cache",
        "trust_remote_code",
        "skip_tokenizer_init",
    }
)
"""The settings whose flags take no value."""
