"""The buffers of a model that are as long as a batch. "Model loading took" includes them."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from profiler.architecture.model import Architecture, LatentAttention
from profiler.architecture.tensors import VISION
from profiler.engines.vllm.weights.allocator import Term
from profiler.engines.vllm.weights.latent_workspace import AttentionOptions, latent_workspace
from profiler.engines.vllm.weights.rules import Loading, rules_of
from profiler.engines.vllm.weights.stages import StageWeights

_INDEX_BYTES = 4


class BatchTokens(NamedTuple):
    most: int
    """`max_num_batched_tokens`."""
    decoding: int
    """`max_num_seqs`, times one more than the number of speculative tokens."""


def with_batch_buffers(
    stage: StageWeights,
    model: Architecture,
    loading: Loading,
    tokens: BatchTokens,
    attention: AttentionOptions,
) -> StageWeights:
    """This is apart from `stage_weights`, whose cached result then serves every batch size."""
    terms = tuple(_terms(stage, model, loading, tokens, attention))
    if not terms:
        return stage
    added = sum(term.bytes for term in terms)
    return replace(stage, buffer_bytes=stage.buffer_bytes + added, terms=stage.terms + terms)


def _terms(
    stage: StageWeights,
    model: Architecture,
    loading: Loading,
    tokens: BatchTokens,
    attention: AttentionOptions,
) -> Iterator[Term]:
    element = loading.element_bytes
    has_tower = any(term.label == VISION for term in stage.terms)
    if has_tower and model.vision and (levels := model.vision.deepstack_levels):
        yield _term("deepstack buffers", (levels, tokens.most, model.hidden_size), element)
    if model.vision and (width := model.per_layer_input_size):
        yield _term("per-layer embedding buffer", (tokens.most, len(model.layers), width), element)
    first, rules = model.layers[0].mixer, rules_of(loading.version)
    if loading.on_cpu or not isinstance(first, LatentAttention):
        return
    if workspace := latent_workspace(first, tokens.most, loading, rules, attention):
        yield workspace
    if selected := first.selected_tokens:
        yield _term("top-k index buffer", (tokens.most, selected), _INDEX_BYTES)
        if rules.groups_selected_tokens:
            later = (model.layers[index].mixer for index in stage.layers[1:])
            groups = 1 + sum(bool(getattr(mixer, "indexer_head_size", 0)) for mixer in later)
            shape = groups, min(tokens.most, tokens.decoding) + 1, selected
            yield _term("top-k indices for decoding", shape, _INDEX_BYTES)


def _term(label: str, shape: tuple[int, ...], element_bytes: int) -> Term:
    sides = " × ".join(f"{side:,}" for side in shape)
    return Term(label, f"{sides} × {element_bytes} B", prod(shape) * element_bytes)
