"""Finds the config of a drafter, which an engine's arguments name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

from profiler.architecture.config import (
    Config,
    cached_snapshot,
    load_config,
    local_path,
    shipped_config,
)
from profiler.core.errors import KvscopeError, NotModelledError

_MAY_DOWNLOAD = ContextVar("may_download", default=True)


@contextmanager
def downloads(*, are_allowed: bool) -> Iterator[None]:
    """Without them, drafters are looked for only on this machine: a log may name a private one."""
    token = _MAY_DOWNLOAD.set(are_allowed)
    try:
        yield
    finally:
        _MAY_DOWNLOAD.reset(token)


class ConfigSource(NamedTuple):
    """Equal sources give the same config, so one can be the key of a cache."""

    name: str
    revision: str | None
    modified_ns: int | None
    """Of a file on this machine, since a notebook outlives edits to it."""

    def load(self) -> Config:
        """Raises NotModelledError if there is none, and InputError if the file is faulty."""
        if self.modified_ns is not None:
            return load_config(self.name)
        config = _fetch(self.name, self.revision)
        if isinstance(config, str):
            raise NotModelledError(f"The drafter's config is not at hand. {config}")
        return config


def config_source(name: str, revision: str | None) -> ConfigSource | None:
    """None if it would have to be downloaded, and may not be."""
    path = local_path(name)
    if path is None and not _MAY_DOWNLOAD.get():
        if revision is None and shipped_config(name):
            return ConfigSource(name, None, None)
        path = cached_snapshot(name, revision)
    if path:
        with suppress(OSError):
            modified_ns = (path / "config.json" if path.is_dir() else path).stat().st_mtime_ns
            return ConfigSource(str(path), None, modified_ns)
    return ConfigSource(name, revision, None) if _MAY_DOWNLOAD.get() else None


@lru_cache(maxsize=64)
def _fetch(name: str, revision: str | None) -> Config | str:
    """The config, or why there is none. A failure is kept too, so that a plan asks only once."""
    try:
        return load_config(name, revision)
    except KvscopeError as error:
        return str(error)
