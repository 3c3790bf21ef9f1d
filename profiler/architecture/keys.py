"""Reads a config's values with their types checked, under whichever name the family uses."""

from collections.abc import Mapping
from types import UnionType
from typing import Any

from profiler.core.errors import InputError, NotModelledError

_LARGEST_DIMENSION = 2**24
LARGEST_COUNT = 2**12
"""The limit for numbers of layers and heads."""
LONGEST_CONTEXT = 2**32

_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "num_attention_groups"),
    "intermediate_size": ("ffn_dim", "n_inner", "ffn_hidden_size"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_k", "moe_top_k"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "partial_rotary_factor": ("rotary_pct",),
    "dtype": ("torch_dtype",),
    "mamba_n_heads": ("mamba_num_heads", "num_heads"),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("n_groups",),
    "mamba_expand": ("expand",),
    "mamba_conv_bias": ("use_conv_bias",),
    "mamba_dt_rank": ("time_step_rank",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
    "num_channels": ("in_channels", "in_chans"),
}


class Keys:
    """A config, or a section of one. An absent key takes its default; a null one stays unset."""

    def __init__(
        self,
        values: Mapping[str, Any],
        path: str = "",
        defaults: Mapping[str, Any] | None = None,
        derived: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = values
        self.path = path
        self._defaults = defaults or {}
        self._derived = derived or {}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Keys":
        return Keys(self.values, self.path, {**self._defaults, **defaults}, self._derived)

    def with_derived(self, derived: Mapping[str, Any]) -> "Keys":
        """The values in `derived` override those of the config."""
        return Keys(self.values, self.path, self._defaults, {**self._derived, **derived})

    def raw(self, key: str) -> Any:
        if key in self._derived:
            return self._derived[key]
        name = self._name_in_config(key)
        return self.values[name] if name in self.values else self._defaults.get(key)

    def has(self, key: str) -> bool:
        return self.raw(key) is not None

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_DIMENSION) -> int:
        value = self.raw(key)
        if value is None and default is None:
            raise NotModelledError(
                f"The model's config has no '{self.path}{key}', which its size depends on. "
                "Give the config.json of a text-generation model."
            )
        return self._whole_number(key, default if value is None else value, 1, most)

    def count(self, key: str, most: int = _LARGEST_DIMENSION) -> int:
        """A size that may be zero or unset."""
        value = self.raw(key)
        return 0 if value is None else self._whole_number(key, value, 0, most)

    def factor(self, key: str, default: float, most: float = 2**16) -> float:
        value = self.raw(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 < value <= most:
            raise self.invalid(key, f"a number above 0 and up to {most:,}")
        return float(value)

    def flag(self, key: str | bool) -> bool:
        """Reads a boolean key. A boolean in place of the key, as in a `Family`, is returned."""
        value = key if isinstance(key, bool) else self.raw(key)
        if value not in (None, True, False):
            raise self.invalid(str(key), "true or false")
        return bool(value)

    def text(self, key: str) -> str:
        value = self.raw(key)
        if not isinstance(value, str | None):
            raise self.invalid(key, "text")
        return value or ""

    def texts(self, key: str) -> list[str]:
        return self._list(key, str, "a list of names")

    def numbers(self, key: str) -> list[int]:
        return self._list(key, int, "a list of whole numbers")

    def by_layer(self, key: str, item_type: type | UnionType) -> list[Any]:
        """A list with an item for each layer. Further items describe MTP layers, and are cut."""
        depth = self.size("num_hidden_layers", most=LARGEST_COUNT)
        kind = "name" if item_type is str else "number"
        expected = f"a list with one {kind} for each of the {depth} layers"
        items = self._list(key, item_type, expected)
        if len(items) < depth:
            raise self.invalid(key, expected)
        return items[:depth]

    def section(self, key: str) -> "Keys":
        value = self.raw(key)
        if not isinstance(value, Mapping | None):
            raise self.invalid(key, "a mapping")
        return Keys(value or {}, f"{self.path}{key}.")

    def invalid(self, key: str, expected: str) -> InputError:
        value = self.raw(key)
        is_long = isinstance(value, Mapping | list) or (type(value) is int and abs(value) > 2**99)
        shown = f"this {type(value).__name__}" if is_long else repr(value)[:60]
        return InputError(
            f"In the model's config, '{self.path}{self._name_in_config(key)}' must be {expected}, "
            f"not {shown}. Correct the config or its overrides."
        )

    def _name_in_config(self, key: str) -> str:
        if key in self.values:
            return key
        return next((name for name in _ALIASES.get(key, ()) if name in self.values), key)

    def _whole_number(self, key: str, value: Any, least: int, most: int) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def _list(self, key: str, item_type: type | UnionType, expected: str) -> list[Any]:
        items = self.raw(key)
        if items is None:
            return []
        if not isinstance(items, list | tuple) or not all(isinstance(i, item_type) for i in items):
            raise self.invalid(key, expected)
        return list(items)
