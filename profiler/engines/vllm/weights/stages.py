"""The loaded weights of each pipeline stage."""

from collections import Counter
from functools import lru_cache

from profiler.architecture.attention import LATENT_UP_PROJECTION
from profiler.architecture.model import Architecture, LatentAttention, Layer, Rope
from profiler.architecture.tensors import ATTENTION, Tensors
from profiler.core.units import MIB
from profiler.engines.vllm.weights import contents
from profiler.engines.vllm.weights.allocator import Allocator
from profiler.engines.vllm.weights.doubts import doubts_about
from profiler.engines.vllm.weights.ledger import Group, Ledger
from profiler.engines.vllm.weights.loading import Loading, StageWeights, Term
from profiler.engines.vllm.weights.rules import rules_of
from profiler.engines.vllm.weights.storage import scheme_of, store

_MLA_WORKSPACE_BYTES = 128 * MIB


@lru_cache(maxsize=1024)
def stage_weights(architecture: Architecture, loading: Loading) -> tuple[StageWeights, ...]:
    """One per pipeline stage, for one tensor-parallel rank. Ask `layout_problem` first."""
    loader = _Loader(architecture, loading)
    uncertainty, warnings = doubts_about(architecture, loading, loader.rules)
    stages = []
    for index, layers in enumerate(
        contents.partition(len(architecture.layers), loading.pp, loader.rules)
    ):
        ledger = loader.load(layers, is_first=index == 0, is_last=index == loading.pp - 1)
        parameters, buffers = ledger.parameter_terms(), ledger.buffer_terms()
        stages.append(
            StageWeights(
                layers=layers,
                parameter_bytes=sum(term.bytes for term in parameters),
                buffer_bytes=sum(term.bytes for term in buffers),
                terms=(*parameters, *buffers),
                uncertainty=uncertainty,
                warnings=warnings,
            )
        )
    return tuple(stages)


class _Loader:
    def __init__(self, architecture: Architecture, loading: Loading) -> None:
        self.architecture, self.loading = architecture, loading
        self.rules = rules_of(loading.version)
        self._halves = {id(layer): self._halved(layer) for layer in architecture.distinct_layers}

    def _stored(self, tensors: Tensors) -> Group:
        return tuple(store(t, self.architecture, self.loading, self.rules) for t in tensors)

    def _halved(self, layer: Layer) -> tuple[Group, Group]:
        """The RoPE table is made between a layer's attention and the rest of it."""
        group = self._stored(contents.layer_tensors(layer, self.architecture, self.rules))
        attention = tuple(stored for stored in group if stored.part == ATTENTION)
        return attention, tuple(stored for stored in group if stored.part != ATTENTION)

    def load(self, indices: range, *, is_first: bool, is_last: bool) -> Ledger:
        architecture, rules = self.architecture, self.rules
        allocator = Allocator(splits_large_blocks=rules.splits_large_blocks)
        ledger = Ledger(None if self.loading.on_cpu else allocator)
        layers = architecture.layers[indices.start : indices.stop]
        inputs, outputs = contents.end_tensors(
            architecture, rules, is_first=is_first, is_last=is_last
        )
        if architecture.vision and (is_first or rules.has_tower_on_every_stage):
            tower_layer, tower_rest = contents.tower_tensors(architecture, rules)
            self._add(ledger, tower_layer, architecture.vision.layers)
            self._add(ledger, tower_rest)
        self._add(ledger, inputs)
        self._add_layers(ledger, layers)
        self._add(ledger, outputs)
        ledger.repack()
        self._add_latent_buffers(ledger, layers)
        return ledger

    def _add(self, ledger: Ledger, tensors: Tensors, times: int = 1) -> None:
        group = self._stored(tensors)
        ledger.count(group, times)
        ledger.place(group * times)

    def _add_layers(self, ledger: Ledger, layers: tuple[Layer, ...]) -> None:
        for key, times in Counter(map(id, layers)).items():
            ledger.count(sum(self._halves[key], ()), times)
        has_tables = not contents.runs_on_transformers(self.architecture, self.rules)
        tables: set[Rope] = set()
        for layer in layers:
            attention, rest = self._halves[id(layer)]
            ledger.place(attention)
            if has_tables and layer.rope and layer.rope not in tables:
                tables.add(layer.rope)
                shape = contents.rope_shape(layer.rope, self.architecture, self.loading, self.rules)
                ledger.add_rope(*shape)
            ledger.place(rest)

    def _add_latent_buffers(self, ledger: Ledger, layers: tuple[Layer, ...]) -> None:
        loading = self.loading
        latent = [layer for layer in layers if isinstance(layer.mixer, LatentAttention)]
        if not latent or loading.on_cpu:
            return
        on_sm10, elsewhere = self.rules.imported_mla_workspaces
        if count := on_sm10 if int(loading.capability) == 10 else elsewhere:
            formula = f"{count} × 128 MiB, made when vLLM imports its MLA backends"
            ledger.add_buffer(Term("MLA workspace", formula, count * _MLA_WORKSPACE_BYTES))
        # Decoding multiplies by the up projection itself, so a quantized one gets a plain copy.
        copies = [
            tensor.elements(loading.tp)
            for layer in latent
            for tensor in layer.tensors
            if tensor.modules == LATENT_UP_PROJECTION
            and scheme_of(tensor, self.architecture, loading)
        ]
        if copies:
            formula = f"{len(copies)} × {copies[0]:,} × {loading.element_bytes} B"
            size = sum(copies) * loading.element_bytes
            ledger.add_buffer(Term("dequantized MLA projections", formula, size))
