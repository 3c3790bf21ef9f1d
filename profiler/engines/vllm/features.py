"""The arguments for parallelism, drafters, LoRA, vision and state caches, with their defaults."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.core.settings import FORMER_FLAGS
from profiler.core.value_types import as_list, describe_errors
from profiler.engines.vllm.command_line import flags_of, given_arguments

_Count = Annotated[int, Field(ge=1, le=2**20)]
_Dtype = Literal["auto", "float16", "bfloat16", "float32"]
SPECULATION_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "speculative_model_quantization": "quantization",
}
"""Flags that stand for a key of `speculative_config`."""
_HARMLESS_SPECULATION_KEYS = re.compile(
    r"(prompt_lookup|suffix_decoding|synthetic_acceptance|posterior|fly)_\w+|code_revision"
    r"|max_model_len|draft_(load_config|enable_eplb)|use_local_argmax_reduction"
    r"|(acceptance|rejection_sample)_method|disable_(by_batch_size|log_stats|logprobs)"
)


class _Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Speculation(_Arguments):
    """The keys of `speculative_config`."""

    method: str | None = None
    model: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    num_speculative_tokens: _Count | None = None
    draft_tensor_parallel_size: _Count | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    parallel_drafting: bool = False
    use_heterogeneous_vocab: bool = False
    draft_lm_head_quantization: Literal["fp8", "nvfp4"] | None = None
    draft_sample_method: Literal["greedy", "probabilistic"] = "greedy"
    draft_decode_context_parallel_size: _Count | None = None
    suffix_decoding_max_tree_depth: _Count = 24
    uncertain_keys: tuple[str, ...] = ()
    """The other keys that were given, and may change memory."""

    @model_validator(mode="before")
    @classmethod
    def _note_other_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        stated = {key: value for key, value in given.items() if value is not None}
        others = sorted(stated.keys() - cls.model_fields.keys())
        return stated | {
            "uncertain_keys": [*filterfalse(_HARMLESS_SPECULATION_KEYS.fullmatch, others)]
        }


class MediaLimit(_Arguments):
    """One entry of `limit_mm_per_prompt`. The sizes are those of the profile run's dummy item."""

    modality: str
    count: NonNegativeInt = 999
    width: _Count | None = None
    height: _Count | None = None
    num_frames: _Count | None = None


def _media_limits(value: object) -> object:
    if isinstance(value, str):  # the oldest releases' image=2,video=0
        value = dict(each.partition("=")[::2] for each in value.split(","))
    if not isinstance(value, Mapping):
        raise ValueError('expected an object such as {"image": 2}')
    return [
        {"modality": name, **(limit if isinstance(limit, Mapping) else {"count": limit})}
        for name, limit in value.items()
    ]


class Features(_Arguments):
    """Each field has the name of its argument."""

    data_parallel_size: _Count = 1
    decode_context_parallel_size: _Count = 1
    enable_expert_parallel: bool = False
    nnodes: _Count = 1
    async_scheduling: bool = True
    performance_mode: str = "balanced"

    speculative_config: Speculation | None = None

    enable_lora: bool = False
    max_loras: _Count = 1
    max_lora_rank: _Count = 16
    max_expert_lora_rank: _Count | None = None
    fully_sharded_loras: bool = False
    lora_target_modules: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    enable_lora_embedding_modules: bool = False

    cpu_offload_gb: Annotated[float, Field(ge=0, le=2**20)] = 0

    language_model_only: bool = False
    limit_mm_per_prompt: Annotated[tuple[MediaLimit, ...], BeforeValidator(_media_limits)] = ()
    mm_encoder_tp_mode: Literal["weights", "data"] = "weights"
    skip_mm_profiling: bool = False

    mamba_cache_dtype: _Dtype = "auto"
    mamba_ssm_cache_dtype: _Dtype = "auto"
    mamba_cache_mode: Literal["none", "align", "all"] | None = None
    mamba_block_size: _Count | None = None
    disable_hybrid_kv_cache_manager: bool = False

    attention_backend: str | None = None
    moe_backend: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_speculation(cls, given: dict[str, Any]) -> dict[str, Any]:
        keys = {key: given[flag] for flag, key in SPECULATION_FLAGS.items() if flag in given}
        config = given.get("speculative_config") or {}
        is_object = isinstance(config, Mapping)
        return given | {"speculative_config": {**config, **keys} or None} if is_object else given

    def takes_any(self, modalities: Iterable[str]) -> bool:
        return any(self.media_limit(each).count for each in modalities)

    def media_limit(self, modality: str) -> MediaLimit:
        if self.language_model_only:
            return MediaLimit(modality=modality, count=0)
        stated = (each for each in self.limit_mm_per_prompt if each.modality == modality)
        return next(stated, None) or MediaLimit(modality=modality)


NO_FEATURES = Features.model_construct()


def features_of(request: Request) -> Features:
    """Raises InputError."""
    settings = request.settings
    fields = {name: value for name in FORMER_FLAGS if (value := getattr(settings, name))}
    return features_in((*flags_of(fields | settings.others), *request.extra_args))


@lru_cache(maxsize=256)
def features_in(args: tuple[str, ...]) -> Features:
    """Raises InputError."""
    if not args:
        return NO_FEATURES
    given: dict[str, Any] = {}
    for (name, *keys), value in given_arguments(args):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(ValueError):  # the field then says what it expects
                value = json.loads(value)
        section = given
        for key in keys:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section, name = section[name], key
        section[name] = value
    try:
        return Features.model_validate(given)
    except ValidationError as error:
        raise InputError(describe_errors(error, list(given), str)) from None
