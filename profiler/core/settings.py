"""The engine settings that shape memory, under vLLM's argument names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from profiler.core import kinds
from profiler.core.errors import did_you_mean, sentence
from profiler.core.kinds import COUNT, SWITCH, WORD, Kind, one_of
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


def _capture_sizes(value: object) -> tuple[int, ...]:
    if not kinds.as_list(value):
        raise ValueError("needs at least 1 item")
    return tuple(sorted(set(map(COUNT.parse, kinds.as_list(value)))))


def _json_object(value: object) -> dict[str, Any]:
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        copy = None
    if not isinstance(copy, dict):
        raise ValueError("expected a mapping of JSON values")
    return copy


_CONTEXT_LENGTH = Kind(
    _context_length, kinds.typed_or_text("integer", "^(auto|[0-9][0-9,_.]*[kKmM]?)$")
)
_DTYPE = one_of("auto", "float16", "bfloat16", "float32", aliases=_DTYPE_ALIASES | _FLOAT32_ALIASES)
_KV_CACHE_DTYPE = one_of(*KV_CACHE_DTYPES, aliases=_DTYPE_ALIASES)
_GRAPH_MODE = one_of(*GRAPH_MODES, aliases={"off": "NONE", "false": "NONE"})
_CAPTURE_SIZES = Kind(_capture_sizes, lambda: {"type": "array"})
_JSON_OBJECT = Kind(_json_object, lambda: {"type": "object"})


def _setting(kind: Kind, description: str) -> Any:
    return field(default=None, metadata={"kind": kind, "description": description})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means the engine's own default, and is left out of the JSON."""

    max_model_len: int | None = _setting(_CONTEXT_LENGTH, "Longest request, in tokens.")
    max_num_seqs: int | None = _setting(COUNT, "Batch size: most requests in one step.")
    max_num_batched_tokens: int | None = _setting(COUNT, "Most tokens in one step.")
    gpu_memory_utilization: float | None = _setting(
        kinds.UTILIZATION, "Share of the device that the engine may budget."
    )
    kv_cache_memory_bytes: int | None = _setting(
        kinds.SIZE, "Fixed KV pool per device. vLLM then skips its profiling."
    )
    num_gpu_blocks_override: int | None = _setting(COUNT, "Fixed number of KV blocks.")
    block_size: int | None = _setting(COUNT, "Tokens per KV block.")
    dtype: str | None = _setting(_DTYPE, "auto, float16, bfloat16 or float32.")
    kv_cache_dtype: str | None = _setting(_KV_CACHE_DTYPE, "auto, fp8, and so on.")
    quantization: str | None = _setting(WORD, "Weight quantization method.")
    tensor_parallel_size: int | None = _setting(COUNT, "Devices that split each layer.")
    pipeline_parallel_size: int | None = _setting(COUNT, "Pipeline stages.")
    cudagraph_mode: str | None = _setting(_GRAPH_MODE, ", ".join(GRAPH_MODES) + ".")
    cudagraph_capture_sizes: tuple[int, ...] | None = _setting(
        _CAPTURE_SIZES, "Batch sizes to capture graphs for."
    )
    max_cudagraph_capture_size: int | None = _setting(
        COUNT, "Largest batch size to capture a graph for."
    )
    enforce_eager: bool | None = _setting(SWITCH, "No graphs and no torch.compile.")
    enable_prefix_caching: bool | None = _setting(SWITCH, "Reuse shared prefixes.")
    enable_chunked_prefill: bool | None = _setting(SWITCH, "Split long prompts.")
    enable_extensible_kv_cache: bool | None = _setting(
        SWITCH, "Size the pool after graph capture (vLLM 0.34 and later)."
    )
    load_format: str | None = _setting(WORD, "`dummy` skips the weight download.")
    revision: str | None = _setting(kinds.TEXT, "Branch, tag or commit of a Hub model.")
    hf_overrides: dict[str, Any] | None = _setting(
        _JSON_OBJECT, "Values that replace those in the model's config."
    )
    trust_remote_code: bool | None = _setting(SWITCH, "Let the model run its own code.")
    skip_tokenizer_init: bool | None = _setting(SWITCH, "For a model with no tokenizer.")

    @classmethod
    def parse(cls, given: object) -> Self:
        """Read names and values as people type them. Raises ValueError, naming each fault."""
        if not isinstance(given, Mapping):
            raise ValueError("settings must be a mapping of names to values.")
        values, faults = {}, []
        for key, value in given.items():
            name = canonical_name(str(key))
            if name in values:
                faults.append(f"{name} is given twice, under two spellings.")
            elif name not in SETTING_KINDS:
                faults.append(f"Unknown setting '{key}'. {did_you_mean(name, SETTING_KINDS)}")
            else:
                try:
                    values[name] = None if value is None else SETTING_KINDS[name].parse(value)
                except ValueError as error:
                    faults.append(sentence(f"{name}: {error}"))
        if faults:
            raise ValueError(" ".join(faults))
        return cls(**values)

    def given(self) -> dict[str, Any]:
        """The settings that are set, as JSON values."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value is not None
        }

    def replace(self, **changes: object) -> Self:
        """A validated copy with `changes` applied; None unsets."""
        return self.parse(self.given() | changes)

    @property
    def device_count(self) -> int:
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """Lets a stored model hold settings."""
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, cls) else cls.parse(value),
            serialization=core_schema.plain_serializer_function_ser_schema(cls.given),
        )


SETTING_KINDS: dict[str, Kind] = {each.name: each.metadata["kind"] for each in fields(Settings)}
SWITCHES = frozenset(name for name, kind in SETTING_KINDS.items() if kind is SWITCH)
"""The settings whose flags take no value."""
