"""The weights that each pipeline stage holds once vLLM has loaded the model."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from profiler.architecture.layers import LATENT_UP_PROJECTION
from profiler.architecture.model import Architecture, Attention, LatentAttention, Layer, Rope
from profiler.architecture.tensors import (
    ATTENTION,
    MLP,
    NORMS,
    ONE,
    OUTPUT_HEAD,
    Dim,
    Tensors,
    unsplit,
)
from profiler.core.units import GIB, MIB
from profiler.engines.vllm.features import NO_FEATURES, Features
from profiler.engines.vllm.weights.allocator import Allocator, StageMemory, TensorGroup, Term
from profiler.engines.vllm.weights.experts import on_rank, padded
from profiler.engines.vllm.weights.lora import lora_term
from profiler.engines.vllm.weights.rules import Loading, Rules, rules_of
from profiler.engines.vllm.weights.tensor_sizes import ONLINE_SCHEMES, loaded_tensor, scheme_of

_MLA_WORKSPACE_BYTES = 128 * MIB
_VIDEO_POSITIONS_FACTOR = 4
_DATA_PARALLEL_TOWERS = ("qwen", "llama4", "gemma4", "glm4v", "kimi", "internvl", "minimax")
"""Prefixes of the model types that follow `mm_encoder_tp_mode`. The others split their tower."""
# Relative uncertainties for what the config does not show. They are judged, not fitted.
_UNKNOWN_ARCHITECTURE = 0.15
_UNKNOWN_METHOD = 0.75
_KERNEL_LAYOUT = 0.01
_UNCHECKED_KERNEL_LAYOUT = 0.03
_LAYOUTS_SEEN_IN_LOGS = ("fp8", "awq", "gptq", "compressed-tensors", "mxfp4")


@dataclass(frozen=True)
class StageWeights:
    """What one tensor-parallel rank of one pipeline stage holds once the model is loaded."""

    layers: range
    parameter_bytes: int
    buffer_bytes: int
    """RoPE tables, workspaces and the allocator's rounding: the rest of "Model loading took"."""
    terms: tuple[Term, ...]
    """The breakdown of `total_bytes`."""
    uncertainty: float
    """A fraction of `total_bytes`."""
    warnings: tuple[str, ...]
    lora_bytes: int = 0
    """A part of `buffer_bytes`."""

    @property
    def total_bytes(self) -> int:
        return self.parameter_bytes + self.buffer_bytes


@lru_cache(maxsize=1024)
def stage_weights(
    architecture: Architecture, loading: Loading, features: Features = NO_FEATURES
) -> tuple[StageWeights, ...]:
    """The weights of one tensor-parallel rank in each stage. Check `layout_problem` first."""
    loader = _Loader(architecture, loading, features)
    uncertainty, warnings = _uncertainty(architecture, loading, loader.rules)
    stages = []
    for index, layers in enumerate(_partition(len(architecture.layers), loading.pp, loader.rules)):
        is_first, is_last = index == 0, index == loading.pp - 1
        memory = loader.load(layers, is_first=is_first, is_last=is_last)
        own = architecture.layers[layers.start : layers.stop]
        lora = []
        if features.enable_lora:
            lora = [lora_term(architecture, own, loading, features, is_first + is_last)]
        parameters = memory.parameter_terms()
        buffers = [*memory.buffer_terms(), *lora, *loader.offloaded(own)]
        stages.append(
            StageWeights(
                layers=layers,
                parameter_bytes=sum(term.bytes for term in parameters),
                buffer_bytes=sum(term.bytes for term in buffers),
                terms=(*parameters, *buffers),
                uncertainty=uncertainty,
                warnings=warnings,
                lora_bytes=sum(term.bytes for term in lora),
            )
        )
    return tuple(stages)


class _Loader:
    def __init__(self, architecture: Architecture, loading: Loading, features: Features) -> None:
        self.architecture, self.loading, self.features = architecture, loading, features
        self.rules = rules_of(loading.version)
        self._layer_groups = {
            id(layer): self._split_at_rope(layer) for layer in architecture.distinct_layers
        }

    def _loaded(self, tensors: Tensors) -> TensorGroup:
        return tuple(loaded_tensor(t, self.architecture, self.loading, self.rules) for t in tensors)

    def _split_at_rope(self, layer: Layer) -> tuple[TensorGroup, TensorGroup]:
        """A layer's attention tensors and its others. vLLM allocates the RoPE table in between."""
        model, group = self.architecture, []
        for whole in _layer_tensors(layer, model, self.rules):
            tensor, loading = on_rank(whole, layer, model, self.loading, self.features)
            tensor = padded(tensor, layer, model, loading, self.features)
            group.append(loaded_tensor(tensor, model, loading, self.rules))
        attention = tuple(loaded for loaded in group if loaded.part == ATTENTION)
        return attention, tuple(loaded for loaded in group if loaded.part != ATTENTION)

    def load(self, indices: range, *, is_first: bool, is_last: bool) -> StageMemory:
        architecture, rules = self.architecture, self.rules
        allocator = Allocator(splits_large_blocks=rules.splits_large_blocks)
        memory = StageMemory(None if self.loading.on_cpu else allocator)
        layers = architecture.layers[indices.start : indices.stop]
        inputs, outputs = _input_and_output_tensors(
            architecture, rules, is_first=is_first, is_last=is_last
        )
        if architecture.vision and (is_first or rules.has_tower_on_every_stage):
            tower_layer, tower_other = tower_tensors(architecture, rules, self.features)
            self._add(memory, tower_layer, architecture.vision.layers)
            self._add(memory, tower_other)
        if (is_first or rules.has_tower_on_every_stage) and self.features.takes_any(["audio"]):
            self._add(memory, architecture.audio_tensors)
        self._add(memory, inputs)
        self._add_layers(memory, layers)
        self._add(memory, outputs)
        memory.repack()
        self._add_mla_buffers(memory, layers)
        return memory

    def offloaded(self, layers: tuple[Layer, ...]) -> list[Term]:
        """vLLM moves whole tensors of the layers to the host until it has passed the limit."""
        limit, moved = self.features.cpu_offload_gb * GIB, 0
        if not limit or self.loading.on_cpu:
            return []
        for layer in layers:
            for loaded in sum(self._layer_groups[id(layer)], ()):
                for size in (loaded.weight_bytes, loaded.scale_bytes):
                    moved += size * (moved < limit)
        return [Term("offloaded to the host", "the first layers, up to cpu_offload_gb", -moved)]

    def _add(self, memory: StageMemory, tensors: Tensors, times: int = 1) -> None:
        group = self._loaded(tensors)
        memory.count(group, times)
        memory.allocate(group * times)

    def _add_layers(self, memory: StageMemory, layers: tuple[Layer, ...]) -> None:
        for key, times in Counter(map(id, layers)).items():
            memory.count(sum(self._layer_groups[key], ()), times)
        has_tables = not _runs_on_transformers(self.architecture, self.rules)
        tables: set[Rope] = set()
        for layer in layers:
            attention, rest = self._layer_groups[id(layer)]
            memory.allocate(attention)
            if has_tables and layer.rope and layer.rope not in tables:
                tables.add(layer.rope)
                shape = _rope_shape(layer.rope, self.architecture, self.loading, self.rules)
                memory.add_rope(*shape)
            memory.allocate(rest)

    def _add_mla_buffers(self, memory: StageMemory, layers: tuple[Layer, ...]) -> None:
        loading = self.loading
        latent = [layer for layer in layers if isinstance(layer.mixer, LatentAttention)]
        if not latent or loading.on_cpu:
            return
        on_sm10, elsewhere = self.rules.imported_mla_workspaces
        if count := on_sm10 if int(loading.capability) == 10 else elsewhere:
            formula = f"{count} × 128 MiB, made when vLLM imports its MLA backends"
            memory.add_buffer(Term("MLA workspace", formula, count * _MLA_WORKSPACE_BYTES))
        # MLA decoding needs the up projection unquantized, so vLLM keeps a dequantized copy.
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
            memory.add_buffer(Term("dequantized MLA projections", formula, size))


def _partition(layers: int, stages: int, rules: Rules) -> list[range]:
    """The layers of each stage. Newer releases keep leftover layers off the last stage."""
    each, leftover = divmod(layers, stages)
    sizes = [each] * stages
    if rules.spreads_leftover_layers:
        sizes[stages - 1 - leftover : stages - 1] = [each + 1] * leftover
    else:
        sizes[-1] += leftover
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _runs_on_transformers(architecture: Architecture, rules: Rules) -> bool:
    return architecture.text_model_type in rules.transformers_backend


def _input_and_output_tensors(
    architecture: Architecture, rules: Rules, *, is_first: bool, is_last: bool
) -> tuple[Tensors, Tensors]:
    """The tensors that a stage allocates before its layers, and those after them."""
    inputs, outputs = architecture.input_tensors, architecture.output_tensors
    on_transformers = _runs_on_transformers(architecture, rules)
    if on_transformers:  # that backend makes the head without its bias
        outputs = tuple(t for t in outputs if (t.part, t.columns) != (OUTPUT_HEAD, ONE))
    model_type = architecture.text_model_type
    only_where_used = on_transformers or model_type in rules.embedding_and_head_on_end_stages
    if only_where_used and not is_first:
        inputs = inputs[:1] if is_last and architecture.tied_embeddings else ()
    if not is_last:
        last_stage_only = {
            OUTPUT_HEAD: rules.head_on_last_stage,
            NORMS: rules.final_norm_on_last_stage,
        }
        outputs = tuple(
            t for t in outputs if not (only_where_used or model_type in last_stage_only[t.part])
        )
    return inputs, outputs


def _layer_tensors(layer: Layer, architecture: Architecture, rules: Rules) -> Tensors:
    if architecture.text_model_type == "gpt_bigcode" and _runs_on_transformers(architecture, rules):
        # transformers has no tensor-parallel plan for this model's MLP.
        return tuple(unsplit((t,))[0] if t.part == MLP else t for t in layer.tensors)
    mixer = layer.mixer
    if not (isinstance(mixer, Attention) and mixer.shares_kv and rules.drops_shared_kv_projections):
        return layer.tensors
    qkv, output, query_norm, _key_norm, *rest = layer.tensors
    return (qkv._replace(rows=Dim(qkv.rows.split)), output, query_norm, *rest)


def tower_tensors(
    architecture: Architecture, rules: Rules, features: Features
) -> tuple[Tensors, Tensors]:
    """The tensors of one layer of the vision tower, and those outside its layers."""
    may_skip = architecture.model_type.startswith(tuple(rules.skips_unused_tower))
    vision = architecture.vision
    if vision is None or (may_skip and not features.takes_any(vision.modalities)):
        return (), ()
    is_data_parallel = features.mm_encoder_tp_mode == "data" and (
        architecture.model_type.startswith(_DATA_PARALLEL_TOWERS)
    )
    if is_data_parallel or _uses_mistral_format(architecture, rules):
        return unsplit(vision.layer_tensors), unsplit(vision.other_tensors)
    return vision.layer_tensors, vision.other_tensors


def _uses_mistral_format(architecture: Architecture, rules: Rules) -> bool:
    """Whether vLLM loads Mistral's own checkpoint format, whose vision tower it does not split.

    The config does not say. But Mistral's releases are unquantized or plain FP8, and other
    people's quantizations come in transformers' format alone.
    """
    method = architecture.quantization.method if architecture.quantization else "fp8"
    is_mistrals_own = architecture.model_type == "mistral3" and method == "fp8"
    return is_mistrals_own and rules.prefers_mistral_format


def _rope_shape(
    rope: Rope, architecture: Architecture, loading: Loading, rules: Rules
) -> tuple[int, int, int]:
    """Positions, width and bytes per element."""
    is_long = rope.multimodal and architecture.model_type not in rules.short_mrope_table
    positions = rope.positions * (_VIDEO_POSITIONS_FACTOR if is_long else 1)
    return positions, rope.width, 4 if rope.float32 else loading.element_bytes


def _uncertainty(
    architecture: Architecture, loading: Loading, rules: Rules
) -> tuple[float, tuple[str, ...]]:
    """The relative uncertainty of the weights, and warnings to add to the architecture's own."""
    sources = _quantization_uncertainty(architecture, loading, rules)
    if not architecture.is_exact:
        sources.append((_UNKNOWN_ARCHITECTURE, ""))
    if loading.tp > 1 and _uses_mistral_format(architecture, rules):
        warning = (
            "The vision tower is counted in full on every rank, as vLLM loads it from Mistral's "
            "own format. A checkpoint without params.json splits it, and needs less."
        )
        sources.append((_KERNEL_LAYOUT, warning))
    return sum(size for size, _ in sources), tuple(text for _, text in sources if text)


def _quantization_uncertainty(
    architecture: Architecture, loading: Loading, rules: Rules
) -> list[tuple[float, str]]:
    checkpoint = architecture.quantization
    method = checkpoint.method if checkpoint else loading.quantization
    if method is None:
        return []
    if checkpoint is None and method not in ONLINE_SCHEMES:
        warning = f"--quantization {method} is not modelled; the weights are counted unquantized."
        return [(_UNKNOWN_METHOD, warning)]
    is_checked = method in _LAYOUTS_SEEN_IN_LOGS and not loading.on_cpu
    sources = [(_KERNEL_LAYOUT if is_checked else _UNCHECKED_KERNEL_LAYOUT, "")]
    if method == "bitsandbytes" and not rules.has_bitsandbytes:
        warning = (
            f"vLLM {loading.version} has no bitsandbytes support built in. "
            "The weights are counted as earlier releases load them."
        )
        sources.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    if method == "mxfp4" and loading.compute_capability is None and not loading.on_cpu:
        warning = "MXFP4 experts are padded by GPU generation. Name the GPU; Hopper is assumed."
        sources.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    return sources
