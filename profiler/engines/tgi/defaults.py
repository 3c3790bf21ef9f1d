"""Fills in what a request leaves out, as that release of TGI would."""

from typing import NamedTuple

from packaging.version import Version

from profiler.architecture.model import Architecture, Attention, LatentAttention, Moe
from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.core.settings import AUTO_FIT
from profiler.core.value_types import Count, parse_as
from profiler.engines.tgi.flags import given_options, launcher_flags
from profiler.hardware import Gpu

OLDEST_RELEASE, NEWEST_RELEASE = "2.0.0", "3.3.7"
BLOCK_SIZES = {"paged": 16, "flashdecoding": 256, "flashinfer": 1}

_WIGGLE_ROOM = {"2.0": 0.95, "2.4": 0.90, "3.0": 0.95, "3.1": 0.93, "3.3": 0.90}
_USUAL_TOKENS = 4096
_GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
_AMPERE = 8.0
_PREFILL_BY_MODEL = {"qwen2_vl": 10_000, "qwen2_5_vl": 10_000, "gemma3": 8000}
_TERAFLOPS = {"L4": 121, "L40S": 363, "A10G": 125, "A100": 312, "H100 SXM": 900}
"""The cards that the launcher knows."""


class Resolved(NamedTuple):
    version: str
    shards: int
    fraction: float
    wiggle_room: float
    attention: str
    is_chunked: bool
    total_tokens: int | None
    """None where TGI picks it once it knows the pool."""
    input_tokens: int | None
    prefill_tokens: int
    prefill_is_guessed: bool
    """The launcher then lowers it to what it thinks will fit."""
    batch_size: int | None
    logit_copies: int
    """Of the logits of every prompt token, which the warm-up holds at once."""
    kv_element_bytes: int
    graph_sizes: tuple[int, ...]

    @property
    def block_size(self) -> int:
        return BLOCK_SIZES[self.attention]

    def is_at_least(self, version: str) -> bool:
        return is_at_least(self.version, version)


def is_at_least(version: str, other: str) -> bool:
    return Version(Version(version).base_version) >= Version(other)


def resolve(request: Request, model: Architecture, gpu: Gpu) -> Resolved:
    """Raises InputError for a setting that has no meaning in TGI."""
    asked, version = request.settings, request.engine_version or NEWEST_RELEASE
    options = given_options(request.extra_args, request.env)
    attention = _attention(request, model, gpu, version)
    is_own_block = asked.block_size == BLOCK_SIZES[attention]
    launcher_flags(asked.replace(block_size=None) if is_own_block else asked, version)

    total = None if asked.max_model_len == AUTO_FIT else asked.max_model_len
    if total is None and not is_at_least(version, "2.4.1"):
        total = min(model.max_model_len, _USUAL_TOKENS)
    longest_prompt = _input_tokens(options) or (total and total - 1)
    prefill = asked.max_num_batched_tokens
    if prefill is None and longest_prompt and not is_at_least(version, "3.0"):
        prefill = asked.max_num_seqs * longest_prompt if asked.max_num_seqs else longest_prompt + 50
    wants_chunks = asked.enable_chunked_prefill
    if wants_chunks is None:
        wants_chunks = request.env.get("PREFILL_CHUNKING", "1").lower() in ("1", "true")
    can_chunk = attention != "paged" and model.vision is None and "--speculate" not in options
    asks_logprobs = "--enable-prefill-logprobs" in options or not is_at_least(version, "3.0")
    has_no_graphs = asked.cudagraph_mode == "NONE" or asked.enforce_eager
    is_ungraphable = (asked.quantization or "").startswith(("bitsandbytes", "exl2"))
    graph_sizes = asked.cudagraph_capture_sizes or (() if is_ungraphable else _GRAPH_SIZES)
    return Resolved(
        version=version,
        shards=asked.tensor_parallel_size or 1,
        fraction=asked.gpu_memory_utilization or 1.0,
        wiggle_room=_wiggle_room(request, version),
        attention=attention,
        is_chunked=wants_chunks and can_chunk and is_at_least(version, "2.4"),
        total_tokens=total,
        input_tokens=longest_prompt,
        prefill_tokens=prefill or _usual_prefill(model, gpu, asked.device_count, version),
        prefill_is_guessed=prefill is None and is_at_least(version, "3.0"),
        batch_size=asked.max_num_seqs,
        # From 2.4 the softmax overwrites its input.
        logit_copies=asks_logprobs * (1 if is_at_least(version, "2.4") else 2),
        kv_element_bytes=1 if (asked.kv_cache_dtype or "").startswith("fp8") else 2,
        graph_sizes=() if has_no_graphs else graph_sizes,
    )


def cached_heads(model: Architecture) -> tuple[int, int, int]:
    """Query heads, KV heads and their size. Latent attention is cached in full."""
    mixer = model.layers[0].mixer
    if isinstance(mixer, LatentAttention):
        return mixer.heads, mixer.heads, mixer.nope_head_size + mixer.rope_head_size
    assert isinstance(mixer, Attention)
    return mixer.heads, mixer.kv_heads, mixer.head_size


def mlp_width(model: Architecture) -> int:
    """What one token passes through, in the widest layer."""
    mlps = (layer.mlp for layer in model.distinct_layers if layer.mlp)
    widths = (m.top_k * m.width + m.shared_width if isinstance(m, Moe) else m.width for m in mlps)
    return max(widths, default=0)


def refusal(start: Resolved, model: Architecture) -> str | None:
    """Why TGI would not accept these settings."""
    heads, kv_heads, _ = cached_heads(model)
    total, prompt, prefill = start.total_tokens, start.input_tokens, start.prefill_tokens
    if heads % start.shards or (kv_heads > 1 and kv_heads % start.shards):
        return (
            f"--num-shard {start.shards} does not divide the {heads} attention heads and the "
            f"{kv_heads} KV heads. Choose a number that does."
        )
    if total and not 0 < (prompt or 0) < total:
        return (
            f"--max-input-tokens {prompt:,} must be from 1 to below --max-total-tokens {total:,}."
        )
    if prompt and prefill < prompt and not start.is_chunked:
        return (
            f"Without chunked prefill, --max-batch-prefill-tokens {prefill:,} must reach "
            f"--max-input-tokens {prompt:,}."
        )
    if start.kv_element_bytes == 1 and start.attention == "flashdecoding":
        return "This set-up uses flashdecoding, which has no FP8 cache. Leave out --kv-cache-dtype."
    return None


def _input_tokens(options: dict[str, str]) -> int | None:
    given = options.get("--max-input-tokens", options.get("--max-input-length"))
    try:
        return None if given is None else parse_as(Count, given)
    except ValueError as error:
        raise InputError(f"--max-input-tokens: {error}.") from error


def _wiggle_room(request: Request, version: str) -> float:
    given = request.env.get("TGI_WIGGLE_ROOM")
    if given is None or not is_at_least(version, "2.3"):
        return [room for since, room in _WIGGLE_ROOM.items() if is_at_least(version, since)][-1]
    try:
        if 0 < float(given) < 1:
            return float(given)
    except ValueError:
        pass
    raise InputError(f"TGI_WIGGLE_ROOM must lie between 0 and 1, as 0.9 does; got '{given}'.")


def _attention(request: Request, model: Architecture, gpu: Gpu, version: str) -> str:
    if not is_at_least(version, "2.3"):
        is_asked = request.env.get("FLASH_DECODING", "").lower() in ("1", "true")
        return "flashdecoding" if is_asked or model.model_type == "gemma2" else "paged"
    if chosen := request.env.get("ATTENTION"):
        if chosen not in BLOCK_SIZES:
            raise InputError(f"ATTENTION={chosen} is not modelled. Use {', '.join(BLOCK_SIZES)}.")
        return chosen
    if (gpu.compute_capability or _AMPERE) < _AMPERE:
        return "paged"
    is_usual = cached_heads(model)[2] in (64, 128, 256) and model.model_type != "falcon"
    return "flashinfer" if is_usual else "flashdecoding"


def _usual_prefill(model: Architecture, gpu: Gpu, shards: int, version: str) -> int:
    """From 3.0, as many tokens as the GPUs compute in a second."""
    tokens = _PREFILL_BY_MODEL.get(model.model_type, _USUAL_TOKENS)
    speed = _TERAFLOPS.get(gpu.name) or _TERAFLOPS.get(gpu.name.partition(" ")[0])
    if speed and model.vision is None and is_at_least(version, "3.0"):
        heads, kv_heads, size = cached_heads(model)
        width = (3 * heads + 2 * kv_heads) * size + 3 * mlp_width(model)
        tokens = speed * shards * 10**12 // (2 * width * model.hidden_size * len(model.layers))
    return min(tokens if tokens > 100 else _USUAL_TOKENS, model.max_model_len)
