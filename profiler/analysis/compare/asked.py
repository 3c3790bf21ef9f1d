"""What the user asked of a run, which is what pairs it with another."""

import json
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from packaging.version import InvalidVersion, Version

from profiler.core.errors import InputError, did_you_mean
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES, canonical_name
from profiler.hardware import find_gpu

Asked = Mapping[str, object]

_OTHER_KEYS = ("model", "engine", "gpu", "env", "extra_args", "workload", "compile_cache")
_SAME_AS_UNSET = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "enforce_eager": False,
    "trust_remote_code": False,
    "compile_cache": "shared",
}
"""In every release. A default that changes between releases is not here."""


def asked_of(record: Record) -> dict[str, object]:
    asked = {
        "model": record.model,
        "engine": record.engine,
        "gpu": _usual_name(record.gpu) if record.gpu else record.device,
        **record.settings,
        **{f"env.{name}": value for name, value in record.env.items()},
        "extra_args": shlex.join(record.extra_args) or None,
        "workload": record.workload and record.workload.summary,
        "compile_cache": record.compile_cache_requested,
    }
    if record.search:  # the value is then a result
        asked |= {record.search.setting: None, "find": record.search.setting}
    return {
        name: value
        for name, value in asked.items()
        if value is not None and value != _SAME_AS_UNSET.get(name)
    }


@cache
def _usual_name(gpu: str) -> str:
    """`--gpu h100` and NVML's name for the same card are one GPU."""
    with suppress(InputError):
        return find_gpu(gpu).name
    return gpu


def identity(asked: Asked) -> str:
    return json.dumps(asked, sort_keys=True)


def without(asked: Asked, ignored: frozenset[str]) -> dict[str, object]:
    return {
        name: value
        for name, value in asked.items()
        if name not in ignored and name.partition(".")[0] not in ignored
    }


def parse_ignored(keys: Iterable[str]) -> frozenset[str]:
    """Each item may hold several keys, with commas between them."""
    known = {*_OTHER_KEYS, *SETTING_NAMES, "engine_version"}
    ignored = set()
    for key in filter(None, (part.strip() for each in keys for part in each.split(","))):
        name = key if key.startswith("env.") else canonical_name(key)
        name = {"hardware": "gpu", "device": "gpu"}.get(name, name)
        if name not in known and not key.startswith("env."):
            raise InputError(f"--ignore: runs have no key '{key}'. {did_you_mean(name, known)}")
        ignored.add(name)
    return frozenset(ignored)


@cache
def release_order(version: str | None) -> Version:
    """An unknown version comes first."""
    try:
        return Version(version or "0")
    except InvalidVersion:
        return Version("0")
