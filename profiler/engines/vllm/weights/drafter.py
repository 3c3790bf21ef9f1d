"""What a drafter adds to "Model loading took" on each rank of the last pipeline stage."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod

from profiler.architecture.model import Architecture
from profiler.architecture.tensors import EMBEDDING, OUTPUT_HEAD
from profiler.engines.vllm.drafter import Drafter
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.weights.allocator import Term
from profiler.engines.vllm.weights.rules import Loading, rules_of
from profiler.engines.vllm.weights.stages import StageWeights, stage_weights
from profiler.engines.vllm.weights.validation import layout_problem

_ONCE_PER_PROCESS = ("MLA workspace",)
_ONLY_FOR_THE_TARGET = {"enable_lora": False, "cpu_offload_gb": 0}
_HEAD_COPY_BYTES = {"fp8": 1, "nvfp4": 1 / 2 + 1 / 16}
"""For each weight, with its share of the scales."""


@lru_cache(maxsize=256)
def drafter_weights(
    drafter: Drafter, target: Architecture, loading: Loading, features: Features, requests: int
) -> StageWeights | None:
    """`loading` is the target's. None if nothing is loaded. Check `drafter_problem` first."""
    if drafter.architecture is None:
        return None
    own = _own_tensors(drafter, drafter.architecture, target, loading)
    features = features.model_copy(update=_ONLY_FOR_THE_TARGET)
    (stage,) = stage_weights(own, _loading(drafter, loading), features)
    terms = [term for term in stage.terms if term.label not in _ONCE_PER_PROCESS]
    terms += _buffers(drafter, target, loading, requests)
    return replace(
        stage,
        buffer_bytes=sum(term.bytes for term in terms) - stage.parameter_bytes,
        terms=tuple(term._replace(label=f"drafter: {term.label}") for term in terms),
        warnings=(*own.warnings, *stage.warnings, *drafter.warnings),
    )


def _buffers(
    drafter: Drafter, target: Architecture, loading: Loading, requests: int
) -> Iterator[Term]:
    if drafter.head_quantization:
        rows, size = target.vocab_size // loading.tp, _HEAD_COPY_BYTES[drafter.head_quantization]
        formula = f"{rows:,} × {target.hidden_size:,} × {size} B"
        yield Term("quantized output head", formula, round(rows * target.hidden_size * size))
    if drafter.keeps_logits:
        factors = requests, drafter.tokens, target.vocab_size, loading.element_bytes
        yield Term("logits", " × ".join(f"{each:,}" for each in factors) + " B", prod(factors))


def drafter_problem(drafter: Drafter, target: Architecture, loading: Loading) -> str | None:
    """Why vLLM would not start with this drafter, with the next step; None if it would."""
    if drafter.architecture is None:
        return None
    if drafter.tensor_parallel_size not in (None, 1, loading.tp):
        return (
            f"draft_tensor_parallel_size {drafter.tensor_parallel_size} is neither 1 nor the "
            f"target's {loading.tp}. Leave it out."
        )
    if drafter.method == "draft_model":
        own, wanted = drafter.architecture.vocab_size, target.vocab_size
        if own != wanted and not drafter.maps_vocabulary:
            return (
                f"The draft model's vocabulary has {own:,} tokens, and the model's {wanted:,}. "
                "Choose a draft model with the same vocab_size."
            )
        is_unsplit = drafter.tensor_parallel_size not in (None, loading.tp)
        if is_unsplit and not drafter.runs_on_runner_v2(loading.version):
            return (
                f"vLLM {loading.version} splits a draft model as it does the model. "
                "Leave out draft_tensor_parallel_size."
            )
    if drafter.head_quantization and OUTPUT_HEAD not in drafter.shares:
        return (
            "draft_lm_head_quantization needs a drafter that shares the model's output head. "
            "Leave it out."
        )
    problem = layout_problem(drafter.architecture, _loading(drafter, loading))
    return problem and f"For the drafter: {problem}"


def _loading(drafter: Drafter, loading: Loading) -> Loading:
    """A drafter is never divided into stages, and it runs in the target's dtype."""
    inherited = loading.quantization if drafter.inherits_quantization else None
    return replace(loading, pp=1, quantization=drafter.quantization or inherited)


def _own_tensors(
    drafter: Drafter, whole: Architecture, target: Architecture, loading: Loading
) -> Architecture:
    """The drafter without what it takes from the target."""
    shared = drafter.shares - {EMBEDDING} if loading.pp > 1 else drafter.shares
    has_tables = target.text_model_type not in rules_of(loading.version).transformers_backend
    is_alike = has_tables and drafter.method != "draft_model"
    tables = {layer.rope for layer in target.distinct_layers if is_alike}
    layers = {
        id(layer): replace(layer, rope=None) if layer.rope in tables else layer
        for layer in whole.distinct_layers
    }
    return replace(
        whole,
        layers=tuple(layers[id(layer)] for layer in whole.layers),
        input_tensors=tuple(t for t in whole.input_tensors if t.part not in shared),
        output_tensors=tuple(t for t in whole.output_tensors if t.part not in shared),
    )
