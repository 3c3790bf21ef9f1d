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
from profiler.core.units import MIB
from profiler.engines.vllm.weights.allocator import Allocator, Group, Ledger, Term
from profiler.engines.vllm.weights.rules import Loading, Rules, rules_of
from profiler.engines.vllm.weights.tensor_sizes import ON_LINE_SCHEMES, scheme_of, store

_MLA_WORKSPACE_BYTES = 128 * MIB
_VIDEO_POSITIONS_FACTOR = 4
# These are bounds by judgement, for what the config cannot tell; none is fitted.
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
    """They sum to the total."""
    uncertainty: float
    """Relative."""
    warnings: tuple[str, ...]

    @property
    def total_bytes(self) -> int:
        return self.parameter_bytes + self.buffer_bytes


@lru_cache(maxsize=1024)
def stage_weights(architecture: Architecture, loading: Loading) -> tuple[StageWeights, ...]:
    """One per pipeline stage, for one tensor-parallel rank. Ask `layout_problem` first."""
    loader = _Loader(architecture, loading)
    uncertainty, warnings = doubts_about(architecture, loading, loader.rules)
    stages = []
    for index, layers in enumerate(partition(len(architecture.layers), loading.pp, loader.rules)):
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
        group = self._stored(layer_tensors(layer, self.architecture, self.rules))
        attention = tuple(stored for stored in group if stored.part == ATTENTION)
        return attention, tuple(stored for stored in group if stored.part != ATTENTION)

    def load(self, indices: range, *, is_first: bool, is_last: bool) -> Ledger:
        architecture, rules = self.architecture, self.rules
        allocator = Allocator(splits_large_blocks=rules.splits_large_blocks)
        ledger = Ledger(None if self.loading.on_cpu else allocator)
        layers = architecture.layers[indices.start : indices.stop]
        inputs, outputs = end_tensors(architecture, rules, is_first=is_first, is_last=is_last)
        if architecture.vision and (is_first or rules.has_tower_on_every_stage):
            tower_layer, tower_rest = tower_tensors(architecture, rules)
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
        has_tables = not runs_on_transformers(self.architecture, self.rules)
        tables: set[Rope] = set()
        for layer in layers:
            attention, rest = self._halves[id(layer)]
            ledger.place(attention)
            if has_tables and layer.rope and layer.rope not in tables:
                tables.add(layer.rope)
                shape = rope_shape(layer.rope, self.architecture, self.loading, self.rules)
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


def partition(layers: int, stages: int, rules: Rules) -> list[range]:
    """Spare layers go to the stages before the last, which has the output head to hold."""
    each, spare = divmod(layers, stages)
    sizes = [each] * stages
    if rules.spreads_spare_layers:
        sizes[stages - 1 - spare : stages - 1] = [each + 1] * spare
    else:
        sizes[-1] += spare
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def runs_on_transformers(architecture: Architecture, rules: Rules) -> bool:
    return architecture.text_model_type in rules.transformers_backend


def end_tensors(
    architecture: Architecture, rules: Rules, *, is_first: bool, is_last: bool
) -> tuple[Tensors, Tensors]:
    """What the stage makes before its layers, and what after them."""
    inputs, outputs = architecture.input_tensors, architecture.output_tensors
    on_transformers = runs_on_transformers(architecture, rules)
    if on_transformers:  # that backend makes the head without its bias
        outputs = tuple(t for t in outputs if (t.part, t.columns) != (OUTPUT_HEAD, ONE))
    model_type = architecture.text_model_type
    is_lean = on_transformers or model_type in rules.lean_stages
    if is_lean and not is_first:
        inputs = inputs[:1] if is_last and architecture.tied_embeddings else ()
    if not is_last:
        absent = {OUTPUT_HEAD: rules.lean_heads, NORMS: rules.lean_final_norms}
        outputs = tuple(t for t in outputs if not (is_lean or model_type in absent[t.part]))
    return inputs, outputs


def layer_tensors(layer: Layer, architecture: Architecture, rules: Rules) -> Tensors:
    if architecture.text_model_type == "gpt_bigcode" and runs_on_transformers(architecture, rules):
        # transformers has no plan for splitting its MLP.
        return tuple(unsplit((t,))[0] if t.part == MLP else t for t in layer.tensors)
    mixer = layer.mixer
    if not (isinstance(mixer, Attention) and mixer.shares_kv and rules.drops_shared_kv_projections):
        return layer.tensors
    qkv, output, query_norm, _key_norm, *rest = layer.tensors
    return (qkv._replace(rows=Dim(qkv.rows.split)), output, query_norm, *rest)


def tower_tensors(architecture: Architecture, rules: Rules) -> tuple[Tensors, Tensors]:
    """Those of one layer of the vision tower, and the others."""
    if (vision := architecture.vision) is None:
        return (), ()
    if takes_mistral_format(architecture, rules):
        return unsplit(vision.layer_tensors), unsplit(vision.other_tensors)
    return vision.layer_tensors, vision.other_tensors


def takes_mistral_format(architecture: Architecture, rules: Rules) -> bool:
    """Mistral publishes its own format beside transformers', and its tower is then not split.

    The config does not tell. But Mistral's releases are unquantized or plain FP8, and other
    people's quantizations come in transformers' format alone.
    """
    method = architecture.quantization.method if architecture.quantization else "fp8"
    is_mistrals_own = architecture.model_type == "mistral3" and method == "fp8"
    return is_mistrals_own and rules.prefers_mistral_format


def rope_shape(
    rope: Rope, architecture: Architecture, loading: Loading, rules: Rules
) -> tuple[int, int, int]:
    """Positions, width and bytes per element."""
    is_long = rope.multimodal and architecture.model_type not in rules.short_mrope_table
    positions = rope.positions * (_VIDEO_POSITIONS_FACTOR if is_long else 1)
    return positions, rope.width, 4 if rope.float32 else loading.element_bytes


def doubts_about(
    architecture: Architecture, loading: Loading, rules: Rules
) -> tuple[float, tuple[str, ...]]:
    """The relative uncertainty, and the warnings beyond the architecture's own."""
    doubts = _about_quantization(architecture, loading, rules)
    if not architecture.is_exact:
        doubts.append((_UNKNOWN_ARCHITECTURE, ""))
    if loading.tp > 1 and takes_mistral_format(architecture, rules):
        warning = (
            "The vision tower is counted in full on every rank, as vLLM loads it from Mistral's "
            "own format. A checkpoint without params.json splits it, and needs less."
        )
        doubts.append((_KERNEL_LAYOUT, warning))
    return sum(size for size, _ in doubts), tuple(text for _, text in doubts if text)


def _about_quantization(
    architecture: Architecture, loading: Loading, rules: Rules
) -> list[tuple[float, str]]:
    checkpoint = architecture.quantization
    method = checkpoint.method if checkpoint else loading.quantization
    if method is None:
        return []
    if checkpoint is None and method not in ON_LINE_SCHEMES:
        warning = f"--quantization {method} is not modelled; the weights are counted unquantized."
        return [(_UNKNOWN_METHOD, warning)]
    is_checked = method in _LAYOUTS_SEEN_IN_LOGS and not loading.on_cpu
    doubts = [(_KERNEL_LAYOUT if is_checked else _UNCHECKED_KERNEL_LAYOUT, "")]
    if method == "bitsandbytes" and not rules.has_bitsandbytes:
        warning = (
            f"vLLM {loading.version} has no bitsandbytes of its own. "
            "The weights are counted as earlier releases load them."
        )
        doubts.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    if method == "mxfp4" and loading.compute_capability is None and not loading.on_cpu:
        warning = "MXFP4 experts are padded by GPU generation. Name the GPU; Hopper is assumed."
        doubts.append((_UNCHECKED_KERNEL_LAYOUT, warning))
    return doubts
