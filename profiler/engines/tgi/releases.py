"""What each release of TGI's launcher accepts."""

from dataclasses import dataclass, replace
from typing import Any

from packaging.version import InvalidVersion, Version

OLDEST_RELEASE = "2.2.0"


@dataclass(frozen=True)
class LaunchTraits:
    """The defaults are those of the oldest release."""

    prefix_caching_variable: str | None = None
    has_kv_cache_dtype: bool = False
    has_prefill_chunking: bool = False
    fits_context_to_pool: bool = False
    has_compressed_tensors: bool = False
    prefill_follows_batch_size: bool = True
    """Left unset, the prefill budget is the batch size times the longest prompt."""


_CHANGES: dict[str, dict[str, Any]] = {
    "2.3.0": {"prefix_caching_variable": "USE_PREFIX_CACHING"},
    "2.3.1": {"prefix_caching_variable": "PREFIX_CACHING"},
    "2.4.0": {"has_kv_cache_dtype": True, "has_prefill_chunking": True},
    "2.4.1": {"fits_context_to_pool": True, "has_compressed_tensors": True},
    "3.0.0": {"prefill_follows_batch_size": False},
}


def launch_traits(version: str | None) -> LaunchTraits:
    """An unknown version is taken to be the newest."""
    traits = LaunchTraits()
    for release, changes in _CHANGES.items():
        if version is None or Version(version).release >= Version(release).release:
            traits = replace(traits, **changes)
    return traits


def first_release_with(trait: str) -> str:
    return next(release for release, changes in _CHANGES.items() if trait in changes)


def release_behind(reported: str | None, expected: str | None = None) -> str | None:
    """TGI's releases call themselves development versions of a neighbour: 3.3.7 says 3.3.6-dev0."""
    try:
        version = Version(reported or "")
    except InvalidVersion:
        return expected
    if expected and version.is_devrelease and Version(expected).release[:2] == version.release[:2]:
        return expected
    return version.base_version
