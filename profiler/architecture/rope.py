"""Reads a model's context length and the size of its rotary embedding (RoPE) table."""

from profiler.architecture.families import Family
from profiler.architecture.keys import LONGEST_CONTEXT, Keys
from profiler.architecture.model import Context, Rope

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ALREADY_SCALED = ("llama3", "longrope")
_OLD_ROPE_TYPES = {"su": "longrope", "mrope": "default", "deepseek_yarn": "yarn", "": "default"}
_ROPE_POSITIONS_IF_UNSTATED = 8192


def read_context(keys: Keys, model_type: str) -> Context:
    stated, scaling = _stated_length(keys), _scaling(keys, "full_attention")
    rope_type = _rope_type(scaling)
    original = _original_length(keys, scaling)
    # Gemma 3's stated length already includes its factor.
    if stated is None or rope_type in _ALREADY_SCALED or model_type.startswith("gemma3"):
        return Context(stated, stated, rope_type, original)
    base = original or stated if rope_type == "yarn" else stated
    return Context(stated, max(1, int(base * scaling.factor("factor", 1))), rope_type, original)


def read_rope(keys: Keys, family: Family, head_size: int, layer_type: str) -> Rope | None:
    position_type = keys.text("position_embedding_type") or "rope"
    if family.positions != "rope" or position_type in ("nope", "alibi"):
        return None
    own_type = layer_type if family.rope_per_layer_type else ""
    scaling = _scaling(keys, own_type or "full_attention")
    rope_type = _rope_type(scaling)
    share = scaling.factor("partial_rotary_factor", keys.factor("partial_rotary_factor", 1, 1), 1)
    width = keys.count("rotary_dim") or int(head_size * share)
    return Rope(
        positions=_table_positions(keys, scaling),
        width=head_size if rope_type == "proportional" else width,
        layer_type=own_type,
        multimodal=scaling.has("mrope_section"),
        float32=family.float32_rope,
    )


def _table_positions(keys: Keys, scaling: Keys) -> int:
    positions = (
        keys.count("max_position_embeddings", LONGEST_CONTEXT)
        or _stated_length(keys)
        or _ROPE_POSITIONS_IF_UNSTATED
    )
    original = _original_length(keys, scaling) or positions
    match _rope_type(scaling):
        case "yarn":
            return int(original * scaling.factor("factor", 1))
        case "longrope":  # a short and a long table
            return original + positions
        case "linear" | "dynamic" if not scaling.has("alpha"):
            return int(positions * scaling.factor("factor", 1))
    return positions


def _stated_length(keys: Keys) -> int | None:
    lengths = [keys.size(key, most=LONGEST_CONTEXT) for key in _LENGTH_KEYS if keys.has(key)]
    return keys.count("model_max_length", LONGEST_CONTEXT) or min(lengths, default=None)


def _original_length(keys: Keys, scaling: Keys) -> int | None:
    key = "original_max_position_embeddings"
    return scaling.count(key, LONGEST_CONTEXT) or keys.count(key, LONGEST_CONTEXT) or None


def _scaling(keys: Keys, layer_type: str) -> Keys:
    """`rope_scaling` is the older name, and so the one that people's overrides use."""
    scaling = keys.section("rope_scaling" if keys.has("rope_scaling") else "rope_parameters")
    if scaling.has(layer_type):
        return scaling.section(layer_type)
    return Keys({}) if layer_type == "sliding_attention" else scaling


def _rope_type(scaling: Keys) -> str:
    name = scaling.text("rope_type") or scaling.text("type")
    return _OLD_ROPE_TYPES.get(name, name)
