"""Resolves `speculative_config` to the drafter that vLLM would load."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from profiler.architecture import Architecture, Config, read_architecture
from profiler.architecture.drafter import (
    ASSISTANT_TYPES,
    mtp_modules,
    read_assistant,
    read_eagle,
    read_mtp,
)
from profiler.architecture.drafter_config import ConfigSource, config_source
from profiler.architecture.keys import Keys
from profiler.architecture.model import Layer
from profiler.architecture.tensors import EMBEDDING, OUTPUT_HEAD
from profiler.core.errors import InputError, NotModelledError, did_you_mean
from profiler.engines.vllm.features import Speculation
from profiler.engines.vllm.releases import release_of

LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
"""These look tokens up in earlier text, and load no model."""
_MODEL_METHODS = ("mtp", "eagle", "eagle3", "draft_model")
_OTHER_METHODS = (
    "dflash",
    "dspark",
    "dfly",
    "medusa",
    "mlp_speculator",
    "extract_hidden_states",
    "custom_class",
)
_METHOD_BY_NAME = {"eagle-": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark"}
"""Where no method is given, vLLM looks for these in the drafter's name, in this order."""
_OLDEST_READ = "0.19.0"
_LOADS_DRAFT_LOGITS = "0.34.0"
"""Earlier releases allocate them at other times, and not all of those are within the budget."""
_LIMITS_SUFFIX_TOKENS, _MOST_SUFFIX_TOKENS = "0.35.0", 8
_UNSEEN_EMBEDDING = (
    "vLLM shares the target's embedding with an EAGLE head unless its checkpoint holds a "
    "different one, which the config does not show. It is counted as {}."
)


class Drafter(NamedTuple):
    method: str
    """vLLM's name for it. Every kind of MTP is `mtp`."""
    tokens: int
    """`num_speculative_tokens`."""
    architecture: Architecture | None = None
    """None if no model is loaded, or if `left_out` says why it is not known."""
    shares: frozenset[str] = frozenset()
    """The parts, of the embedding and the output head, for which it uses the target's."""
    may_share_embedding: bool = False
    """The weights decide whether it shares the embedding, so `shares` is an assumption."""
    quantization: str | None = None
    """The method that quantizes it as it loads."""
    inherits_quantization: bool = False
    """The target's `--quantization` applies to it too."""
    kv_cache_dtype: str | None = None
    """None for the target's."""
    tensor_parallel_size: int | None = None
    """As asked for. Whatever that is, the drafter is split over the target's ranks."""
    head_quantization: str | None = None
    """The format of its own copy of the target's output head."""
    keeps_logits: bool = False
    """It samples, so each drafted token's logits are kept until the token is verified."""
    maps_vocabulary: bool = False
    left_out: str | None = None
    """Why its memory is not known."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        """For the KV cache, these follow the layers of the last pipeline stage."""
        return self.architecture.layers if self.architecture else ()

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self.may_share_embedding:
            return ()
        return (_UNSEEN_EMBEDDING.format("shared" if EMBEDDING in self.shares else "its own"),)

    def allows_async_scheduling(self, version: str) -> bool:
        first = {"draft_model": "0.29.0", "ngram": "0.35.0", "suffix": "0.35.0"}
        return release_of(version) >= release_of(first.get(self.method, "0.0.0"))

    def runs_on_runner_v2(self, version: str) -> bool:
        first = dict.fromkeys(("draft_model", "ngram", "ngram_gpu"), "0.32.0") | {
            "suffix": "0.35.0"
        }
        return release_of(version) >= release_of(first.get(self.method, "0.0.0"))


def drafter_of(
    speculation: Speculation | None, model: Architecture, version: str
) -> Drafter | None:
    """None without speculation. Raises InputError for arguments that vLLM would not take."""
    if speculation is None:
        return None
    source = config_source(speculation.model, speculation.revision) if speculation.model else None
    # Equal architectures may differ in their MTP keys, so the cache tells them apart by identity.
    return _drafter(speculation, model, id(model), version, source)


@lru_cache(maxsize=256)
def _drafter(
    asked: Speculation,
    target: Architecture,
    identity: int,
    version: str,
    source: ConfigSource | None,
) -> Drafter:
    method = _stated_method(asked)
    if method in LOOKUP_METHODS:
        depth = asked.suffix_decoding_max_tree_depth
        if release_of(version) >= release_of(_LIMITS_SUFFIX_TOKENS):
            depth = min(depth, _MOST_SUFFIX_TOKENS)
        return Drafter(method, _tokens(asked, depth if method == "suffix" else None))
    if not (asked.model or asked.subfolder) and method not in ("mtp", *_OTHER_METHODS):
        raise InputError(
            "speculative_config names no drafter. Give its 'model', or the method mtp or ngram."
        )
    try:
        drafter = _read_drafter(asked, method, target, source)
    except NotModelledError as error:
        method = method or _method_by_name(asked) or "draft_model"
        return Drafter(method, asked.num_speculative_tokens or 1, left_out=str(error))
    return drafter._replace(
        quantization=asked.quantization,
        kv_cache_dtype=asked.kv_cache_dtype,
        tensor_parallel_size=asked.draft_tensor_parallel_size,
        head_quantization=asked.draft_lm_head_quantization,
        keeps_logits=asked.draft_sample_method == "probabilistic",
        maps_vocabulary=asked.use_heterogeneous_vocab,
        left_out=_left_out(asked, version),
    )


def _left_out(asked: Speculation, version: str) -> str | None:
    if release_of(version) < release_of(_OLDEST_READ):
        return f"A drafter's memory is modelled from vLLM {_OLDEST_READ}, not for {version}."
    is_sampled = asked.draft_sample_method == "probabilistic"
    if is_sampled and release_of(version) < release_of(_LOADS_DRAFT_LOGITS):
        return (
            "The logits that a probabilistic drafter keeps are modelled from vLLM "
            f"{_LOADS_DRAFT_LOGITS}, not for {version}."
        )
    return None


def _stated_method(asked: Speculation) -> str | None:
    method = asked.method
    if (method or asked.model) in ("ngram", "[ngram]"):
        return "ngram"
    if method and method.endswith("_mtp"):
        return "mtp"
    known = (*LOOKUP_METHODS, *_MODEL_METHODS, *_OTHER_METHODS)
    if method is not None and method not in known:
        raise InputError(
            f"speculative_config has the unknown method {method[:60]!r}. "
            + did_you_mean(method[:60], known)
        )
    return method


def _method_by_name(asked: Speculation) -> str | None:
    name = (asked.model or "").lower()
    return next((method for word, method in _METHOD_BY_NAME.items() if word in name), None)


def _tokens(asked: Speculation, default: int | None) -> int:
    if tokens := asked.num_speculative_tokens or default:
        return tokens
    raise InputError("speculative_config needs num_speculative_tokens. Give it, such as 3.")


def _read_drafter(
    asked: Speculation, method: str | None, target: Architecture, source: ConfigSource | None
) -> Drafter:
    _check_is_modelled(method or _method_by_name(asked), asked)
    if asked.model is None:
        return _mtp(asked, target)._replace(inherits_quantization=True)
    if source is None:
        raise NotModelledError(
            f"The config of the drafter {asked.model[:200]} is not on this machine."
        )
    config = source.load()
    keys = Keys(config)
    model_type, packaged_as = keys.text("model_type"), keys.text("speculators_model_type")
    if model_type in ASSISTANT_TYPES:
        # Its head is tied to its own embedding, and its input comes from the target's.
        return Drafter("mtp", _tokens(asked, 1), read_assistant(config), frozenset({EMBEDDING}))
    method = method or _method_by_name(asked) or packaged_as or None
    _check_is_modelled(method or (model_type if model_type in _OTHER_METHODS else None), asked)
    if method in ("eagle", "eagle3"):
        return _eagle(asked, method, config, target)
    architecture = read_architecture(config)
    if method == "mtp":
        return _mtp(asked, architecture)
    return Drafter("draft_model", _tokens(asked, None), architecture)


def _check_is_modelled(method: str | None, asked: Speculation) -> None:
    if method and method not in _MODEL_METHODS:
        raise NotModelledError(f"The drafter of the method {method[:60]} is not modelled.")
    if asked.subfolder:
        raise NotModelledError("A drafter in a subfolder of the model is not read.")
    if asked.parallel_drafting:
        raise NotModelledError("A drafter with parallel_drafting is not modelled.")


def _mtp(asked: Speculation, source: Architecture) -> Drafter:
    modules = mtp_modules(source)
    tokens = _tokens(asked, modules)
    if tokens > modules and tokens % modules:
        raise InputError(
            f"num_speculative_tokens {tokens} is not a multiple of the model's {modules} MTP "
            "layers. Choose one that is."
        )
    return Drafter("mtp", tokens, read_mtp(source), frozenset({EMBEDDING, OUTPUT_HEAD}))


def _eagle(asked: Speculation, method: str, config: Config, target: Architecture) -> Drafter:
    """Of the usual checkpoints, only those of the speculators library keep their own embedding."""
    head = read_eagle(config, is_eagle3=method == "eagle3")
    fits_target = head.hidden_size == target.hidden_size
    shares = {OUTPUT_HEAD} if method == "eagle" else set()
    if fits_target and "speculators_model_type" not in config:
        shares.add(EMBEDDING)
    # vLLM builds it from its own code, even where the target's type runs on transformers'.
    head = replace(head, model_type=method, text_model_type=method)
    return Drafter(method, _tokens(asked, None), head, frozenset(shares), fits_target)
