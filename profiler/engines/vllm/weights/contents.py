"""Which layers and tensors each pipeline stage holds."""

from itertools import accumulate, pairwise

from profiler.architecture.model import Architecture, Attention, Layer, Rope
from profiler.architecture.tensors import MLP, NORMS, ONE, OUTPUT_HEAD, Dim, Tensors, unsplit
from profiler.engines.vllm.weights.loading import Loading
from profiler.engines.vllm.weights.rules import Rules

_VIDEO_POSITIONS_FACTOR = 4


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
