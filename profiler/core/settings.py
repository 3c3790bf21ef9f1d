"""An engine's settings, under vLLM's argument names.

Those that shape memory are typed fields. Any other argument is kept as its JSON value, unchecked,
so that a record opens whatever it was measured with. `Engine.arguments` checks what people type.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import prod
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from profiler.core.redaction import Redactor
from profiler.core.units import parse_count
from profiler.core.value_types import (
    Count,
    Data,
    LowercaseText,
    Size,
    Switch,
    Text,
    Utilization,
    as_list,
    describe_errors,
    one_of,
    read_with,
    typed_or_text,
)

AUTO_FIT = -1
ALIASES = {
    "batch_size": "max_num_seqs",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "kv_cache_memory": "kv_cache_memory_bytes",
}
FORMER_FLAGS = (
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "enable_expert_parallel",
)
"""Scenarios and requests passed these as flags before they were fields of `Settings`."""
FIXED_POOL_SETTINGS = ("kv_cache_memory_bytes", "num_gpu_blocks_override")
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


def _capture_sizes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if not sizes:
        raise ValueError("needs at least 1 item")
    return tuple(sorted(set(sizes)))


def json_value(value: object) -> Any:
    """A copy of the value, as JSON holds it."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("expected JSON values only") from None


def _json_object(value: object) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(copy := json_value(value), dict):
            return copy
    raise ValueError("expected a mapping of JSON values")


def _at_most(limit: int) -> AfterValidator:
    """For a number that we make a list from. Far beyond any real value, it is a typing error."""

    def check(value: int) -> int:
        if value > limit:
            raise ValueError(f"{value:,} is too large; the limit is {limit:,}")
        return value

    return AfterValidator(check)


_CaptureSize = Annotated[Count, _at_most(2**20)]
_Ranks = Annotated[Count, _at_most(4096)]
_CONTEXT_LENGTH_SCHEMA = typed_or_text("integer", "^(auto|[0-9][0-9,_.]*[kKmM]?)$")
_ContextLength = Annotated[int, read_with(_context_length, _CONTEXT_LENGTH_SCHEMA)]
_Dtype = Annotated[
    str, one_of("auto", "float16", "bfloat16", "float32", aliases=_DTYPE_ALIASES | _FLOAT32_ALIASES)
]
_KvCacheDtype = Annotated[str, one_of(*KV_CACHE_DTYPES, aliases=_DTYPE_ALIASES)]
_GraphMode = Annotated[str, one_of(*GRAPH_MODES, aliases={"off": "NONE", "false": "NONE"})]
_CaptureSizes = Annotated[
    tuple[_CaptureSize, ...], BeforeValidator(as_list), AfterValidator(_capture_sizes)
]
_JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]


class Settings(Data):
    """None means the engine's own default, and is left out of the JSON."""

    model_config = ConfigDict(extra="allow")

    max_model_len: _ContextLength | None = Field(None, description="Longest request, in tokens.")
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
    dtype: _Dtype | None = Field(None, description="auto, float16, bfloat16 or float32.")
    kv_cache_dtype: _KvCacheDtype | None = Field(None, description="auto, fp8, and so on.")
    quantization: LowercaseText | None = Field(None, description="Weight quantization method.")
    tensor_parallel_size: _Ranks | None = Field(None, description="Devices that split each layer.")
    pipeline_parallel_size: _Ranks | None = Field(None, description="Pipeline stages.")
    data_parallel_size: _Ranks | None = Field(
        None, description="Engines behind one server, each with its own devices and KV pool."
    )
    decode_context_parallel_size: _Ranks | None = Field(
        None, description="Ranks that split a request's KV cache. It takes no further devices."
    )
    prefill_context_parallel_size: _Ranks | None = Field(
        None, description="Groups of devices that split a prompt."
    )
    enable_expert_parallel: Switch | None = Field(
        None, description="Give each device whole experts of a MoE model."
    )
    cudagraph_mode: _GraphMode | None = Field(None, description=", ".join(GRAPH_MODES) + ".")
    cudagraph_capture_sizes: _CaptureSizes | None = Field(
        None, description="Batch sizes to capture graphs for."
    )
    max_cudagraph_capture_size: _CaptureSize | None = Field(
        None, description="Largest batch size to capture a graph for."
    )
    enforce_eager: Switch | None = Field(None, description="No graphs and no torch.compile.")
    enable_prefix_caching: Switch | None = Field(None, description="Reuse shared prefixes.")
    enable_chunked_prefill: Switch | None = Field(None, description="Split long prompts.")
    enable_extensible_kv_cache: Switch | None = Field(
        None, description="Size the pool after graph capture (vLLM 0.34 and later)."
    )
    load_format: LowercaseText | None = Field(
        None, description="`dummy` skips the weight download."
    )
    revision: Text | None = Field(None, description="Branch, tag or commit of a Hub model.")
    hf_overrides: _JsonObject | None = Field(
        None, description="Values that replace those in the model's config."
    )
    trust_remote_code: Switch | None = Field(None, description="Let the model run its own code.")
    skip_tokenizer_init: Switch | None = Field(None, description="For a model with no tokenizer.")

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            raise ValueError("settings must be a mapping of names to values.")
        named: dict[str, object] = {}
        for name, value in zip(_names(given), given.values(), strict=True):
            if name in named:
                raise ValueError(f"{name} is given twice, under two spellings.")
            named[name] = value
        return {
            name: each for name, each in named.items() if each is not None or name in SETTING_NAMES
        }

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Read the fields as people type them. Raises ValueError, naming each fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            names = _names(given) if isinstance(given, Mapping) else ()
            raise ValueError(describe_errors(error, names, str)) from None

    @model_serializer
    def given(self) -> dict[str, Any]:
        """The settings that are set, as JSON values."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value is not None
        } | self.others

    @property
    def others(self) -> dict[str, Any]:
        """The arguments that are set and are not fields."""
        return dict(self.model_extra or {})

    def redacted(self) -> Self:
        """A copy that may be stored or shown: an argument may be a key or a token."""
        free = self.others | ({"hf_overrides": self.hf_overrides} if self.hf_overrides else {})
        return self.model_copy(update=Redactor({}).values(free)) if free else self

    def replace(self, **changes: object) -> Self:
        """A validated copy with `changes` applied; None unsets."""
        return self.parse(self.given() | changes)

    @property
    def devices_per_engine(self) -> int:
        """Decode context parallelism and expert parallelism use the ranks that are there."""
        return (
            (self.tensor_parallel_size or 1)
            * (self.pipeline_parallel_size or 1)
            * (self.prefill_context_parallel_size or 1)
        )

    @property
    def device_factors(self) -> dict[str, int]:
        """The settings above 1 whose product is the number of devices."""
        names = (
            f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "prefill_context", "data")
        )
        return {name: size for name in names if (size := getattr(self, name) or 1) > 1}

    @property
    def device_count(self) -> int:
        return prod(self.device_factors.values())


SETTING_NAMES = tuple(Settings.model_fields)
SWITCHES = frozenset(
    name for name, field in Settings.model_fields.items() if field.annotation == Switch | None
)
"""The settings whose flags take no value."""


def _names(keys: Iterable[object]) -> list[str]:
    return [key if key in SETTING_NAMES else canonical_name(key) for key in map(str, keys)]


def _parse_nested(given: object) -> Settings:
    try:
        return given if isinstance(given, Settings) else Settings.parse(given)
    except ValueError as error:
        raise PydanticCustomError("described", "{message}", {"message": str(error)}) from None


NestedSettings = Annotated[Settings, BeforeValidator(_parse_nested)]
"""For a field of another model, which then gives the messages of `Settings.parse`."""
