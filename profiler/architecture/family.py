"""What can set one family of decoders apart from Llama."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from profiler.architecture.keys import Keys

Switch = bool | str
"""The answer, or the config key that holds it."""


class Family(NamedTuple):
    defaults: Mapping[str, Any] = {}
    """What the family's config class assumes for an absent key, beside `default_dimensions`."""
    derive: Callable[[Keys], Mapping[str, Any]] | None = None
    """Restates what the family says in its own way under the usual keys."""

    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    output_gate: Switch = False
    attention_sinks: bool = False
    qk_norm: Switch = False
    qk_norm_span: str = "head"
    """`head`: one for all heads. `layer`: every head's, on every rank. `rank`: its own heads'."""

    positions: str = "rope"
    """rope, learned or none."""
    rope_per_layer_type: bool = False
    float32_rope: bool = False

    state_kind: str | None = None
    """What its layers without attention are."""
    single_part_layers: bool = False
    """A layer is a mixer or an MLP, and never both."""

    gated_mlp: Switch = True
    mlp_bias: Switch = "mlp_bias"
    mlp_ratio: int | None = None
    """Gives the MLP's width where the config does not."""
    shared_expert_gate: bool = False
    float32_router: bool = False
    routing_bias: Switch = False

    norms: int | str = 2
    """Per layer, or the key that says so."""
    vectors_per_norm: int = 1
    """2 for a LayerNorm with a bias, and 0 for one without parameters."""
    outer_norms: int | str = 1
    head_bias: Switch = False
