"""What the model of TGI leaves out: it refuses some of it, and warns of the rest.

Nothing here is fitted. Every margin is judgement.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from profiler.architecture.model import Architecture, Attention, LatentAttention
from profiler.core.errors import InputError
from profiler.core.prediction import RiskKind
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.engines.tgi.defaults import NEWEST_RELEASE, OLDEST_RELEASE, is_at_least
from profiler.engines.tgi.flags import given_options
from profiler.engines.tgi.warmup import ONLINE_SCHEMES, Shard

_UNSEEN_BYTES = 2 * GIB
"""Published starts have had less room than the source accounts for, by up to about this much."""
_VISION_BYTES = 2 * GIB
_TRANSFORMERS_CODE_SHARE = 0.1
_UNKNOWN_FLAG_SHARE = 0.05
_LEFT_OUT_FLAG_SHARE = 0.3
_WITHOUT_FLASH_ATTENTION = ("opt", "bloom", "mpt")
_OWN_CODE_SINCE = {
    "2.0": "llama mistral mixtral qwen2 gemma phi phi3 cohere starcoder2 gpt_bigcode gpt_neox "
    "falcon baichuan",
    "2.2": "gemma2 gpt2 deepseek_v2",
    "2.4": "gptj phimoe granite qwen2_vl",
    "3.1": "deepseek_v3 qwen2_5_vl",
    "3.2": "gemma3 gemma3_text",
}
_RUNS_TRANSFORMERS_CODE = "3.1"
_CHECKPOINT_METHODS = ("awq", "gptq", "marlin", "fp8", "compressed-tensors", "exl2")
_LEFT_OUT_FLAGS = ("--speculate", "--lora-adapters")
_HARMLESS_FLAG = (
    r"--(max-input-(tokens|length)|enable-prefill-logprobs|sharded|max-batch-total-tokens"
    r"|max-(concurrent-requests|waiting-tokens|client-batch-size|best-of|stop-sequences)"
    r"|max-top-n-tokens|waiting-served-ratio|validation-workers|host(name)?|[\w-]*port|master-addr"
    r"|shard-uds-path|[\w-]*cache(-override)?|json-output|otlp-[\w-]+|cors-[\w-]+|api-key"
    r"|[\w-]*usage-stats|disable-(crash-reports|grammar-support)|tokenizer-config-path"
    r"|payload-limit|graceful-termination-timeout)|-p"
)


class Omission(NamedTuple):
    """Something that the model leaves out, and the memory that it may take."""

    extra_bytes: float
    message: str
    risk: RiskKind | None = None


def refuse_what_is_not_modelled(request: Request, model: Architecture) -> None:
    version, asked = request.engine_version or NEWEST_RELEASE, request.settings.quantization
    stored = model.quantization.method if model.quantization else None
    if not is_at_least(version, OLDEST_RELEASE):
        raise InputError(f"TGI {version} is not modelled; the oldest that is, is {OLDEST_RELEASE}.")
    mixers = {type(layer.mixer) for layer in model.distinct_layers}
    is_paged = mixers in ({Attention}, {LatentAttention})
    has_code = _has_own_code(model, version) or is_at_least(version, _RUNS_TRANSFORMERS_CODE)
    if model.model_type in _WITHOUT_FLASH_ATTENTION or not (is_paged and has_code):
        raise InputError(
            f"TGI {version} has no flash-attention code for {model.name}, and so no KV pool to "
            "predict. Try --engine vllm."
        )
    if stored and stored not in _CHECKPOINT_METHODS:
        raise InputError(f"A {stored} checkpoint is not modelled for TGI. Try --engine vllm.")
    if asked and not stored and asked not in ONLINE_SCHEMES:
        raise InputError(f"{asked} needs a checkpoint that was quantized with it. Or use eetq.")
    if asked in ONLINE_SCHEMES and stored not in (None, asked):
        raise InputError(f"The checkpoint is quantized with {stored}. Leave out --quantize.")


def _has_own_code(model: Architecture, version: str) -> bool:
    known = (
        types.split() for since, types in _OWN_CODE_SINCE.items() if is_at_least(version, since)
    )
    return any(model.model_type in types for types in known)


def omissions_of(request: Request, shard: Shard) -> Iterator[Omission]:
    model, start, budget = shard.model, shard.start, shard.budget_bytes
    yield Omission(
        _UNSEEN_BYTES,
        "TGI's figures are uncalibrated: they follow from its source alone. Published starts had "
        "a smaller pool than predicted, so plan on the low end of the interval.",
    )
    if start.prefill_is_guessed:
        yield Omission(
            shard.activation_bytes / 2,
            f"--max-batch-prefill-tokens is taken to be {start.prefill_tokens:,}. TGI derives it "
            "from the card and the model, and it sets the peak. Give it to be sure.",
        )
    if model.vision:
        yield Omission(_VISION_BYTES, "The vision encoder's part in the warm-up is not modelled.")
    if not (model.is_exact and _has_own_code(model, start.version)):
        yield Omission(
            _TRANSFORMERS_CODE_SHARE * budget,
            f"kvscope knows of no code in TGI for {model.name}. It is taken to run through "
            "Transformers with a KV pool, and may not run at all.",
        )
    if not start.is_at_least("2.2") or start.is_at_least("3.4"):
        yield Omission(
            _UNKNOWN_FLAG_SHARE * budget,
            f"TGI {start.version} is given the rules of the nearest release from 2.2 to 3.3.",
        )
    variables = (flag for flag in given_options((), request.env) if flag in _LEFT_OUT_FLAGS)
    for flag in dict.fromkeys([*given_options(request.extra_args, {}), *variables]):
        if flag in _LEFT_OUT_FLAGS:
            warning = f"{flag} takes memory that is not modelled."
            yield Omission(_LEFT_OUT_FLAG_SHARE * budget, warning, RiskKind.UNMODELLED_MEMORY)
        elif not re.fullmatch(_HARMLESS_FLAG, flag):
            warning = f"{flag} is not modelled, and is taken to change nothing."
            yield Omission(_UNKNOWN_FLAG_SHARE * budget, warning)
