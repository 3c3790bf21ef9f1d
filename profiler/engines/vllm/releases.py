"""What differs between vLLM releases, as read from their source."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from packaging.version import Version

OLDEST_RELEASE = "0.6.0"
NEWEST_RELEASE = "0.35.0"

GraphModeOptions = tuple[tuple[str, dict[str, Any] | None], ...]


@dataclass(frozen=True)
class Traits:
    """The defaults describe the oldest release; `_CHANGES` leads from there."""

    graph_mode_options: GraphModeOptions = (
        ("NONE", None),
        ("FULL_DECODE_ONLY", {}),
    )
    """The compilation config that selects each mode; None for `--enforce-eager`."""
    has_graph_mode_key: bool = False
    has_capture_sizes_key: bool = False
    has_max_capture_size_key: bool = False
    has_fixed_kv_size: bool = False
    has_extensible_kv_cache: bool = False
    has_probe_route: bool = False
    negates_chunked_prefill: bool = False
    """Takes `--no-enable-chunked-prefill` and not `--enable-chunked-prefill=False`."""
    breakdown_log_level: str = "INFO"
    usage_leaves_out_null_block: bool = False
    activation_includes_graph_estimate: bool = False
    block_size: int = 16
    logs_tokens_from_concurrency: bool = False
    fit_leaves_out_null_block: bool = False


_PIECEWISE_ONLY: GraphModeOptions = (("PIECEWISE", {}),)
_BY_SWITCHES: GraphModeOptions = (
    ("NONE", {"use_cudagraph": False}),
    ("PIECEWISE", {}),
    ("FULL", {"full_cuda_graph": True}),
)

_CHANGES: dict[str, dict[str, Any]] = {
    "0.6.6": {"has_capture_sizes_key": True},
    "0.8.0": {"graph_mode_options": _PIECEWISE_ONLY},
    "0.8.5": {"negates_chunked_prefill": True},
    "0.9.1": {"breakdown_log_level": "DEBUG"},
    "0.9.2": {"graph_mode_options": _BY_SWITCHES},
    "0.10.1": {"has_graph_mode_key": True},
    "0.10.2": {
        "has_fixed_kv_size": True,
        "has_probe_route": True,
        "usage_leaves_out_null_block": True,
    },
    "0.11.1": {"has_max_capture_size_key": True},
    "0.18.0": {"activation_includes_graph_estimate": True},
    "0.19.0": {"activation_includes_graph_estimate": False},
    "0.21.0": {"logs_tokens_from_concurrency": True},
    "0.26.0": {"breakdown_log_level": "INFO"},
    "0.27.0": {"activation_includes_graph_estimate": True},
    "0.29.0": {"fit_leaves_out_null_block": True},
    "0.34.0": {"has_extensible_kv_cache": True, "block_size": 64},
}


def release_of(version: str) -> Version:
    """A development build or release candidate counts as the release that it leads to."""
    return Version(Version(version).base_version)


@cache
def traits_of(version: str | None) -> Traits:
    release = release_of(version or NEWEST_RELEASE)
    traits = Traits()
    for since, changes in _CHANGES.items():
        if release >= Version(since):
            traits = replace(traits, **changes)
    return traits


def first_release_with(trait: str) -> str:
    return next(since for since, changes in _CHANGES.items() if changes.get(trait))
