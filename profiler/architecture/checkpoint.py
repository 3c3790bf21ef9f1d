"""The exact size of a checkpoint, from its safetensors headers alone."""

import json
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import NamedTuple

from profiler.architecture.config import cached_snapshot, check_reachable, local_path
from profiler.core.files import LARGEST_LIST, read_whole

_INDEX = "model.safetensors.index.json"
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit


class Checkpoint(NamedTuple):
    tensor_bytes: int
    parameter_count: int
    """Stored elements. A packed, quantized tensor has fewer of them than it has weights."""
    files: int
    source: str
    """Where the headers were read: folder, cache or hub."""


class _TensorSize(NamedTuple):
    size: int
    elements: int


def checkpoint_bytes(model: str, revision: str | None = None, *, online: bool) -> Checkpoint | None:
    """Returns None unless every header can be read. Weights are never downloaded."""
    path = local_path(model)
    if path is not None:
        folder = path.parent if path.name == "config.json" else path
        return _from_folder(folder, "folder")
    snapshot = cached_snapshot(model, revision)
    cached = snapshot and _from_folder(snapshot, "cache")
    return cached or (_from_hub(model, revision) if online else None)


def _total(tensors: Iterable[_TensorSize], files: int, source: str) -> Checkpoint | None:
    listed = list(tensors)
    size, elements = sum(t.size for t in listed), sum(t.elements for t in listed)
    return Checkpoint(size, elements, files, source) if size > 0 else None


def _from_folder(folder: Path, source: str) -> Checkpoint | None:
    try:
        files = _weight_files(folder)
        return _total((t for file in files for t in _read_header(file)), len(files), source)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # a partial download or a Git LFS pointer


def _weight_files(folder: Path) -> list[Path]:
    """A folder may hold the same weights in two layouts, so we never add up all of its files."""
    if (folder / _INDEX).is_file():
        names = json.loads(read_whole(folder / _INDEX, LARGEST_LIST))["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    single = (folder / "model.safetensors", folder / "consolidated.safetensors")
    return [file for file in single if file.is_file()][:1]


def _read_header(path: Path) -> list[_TensorSize]:
    if not path.is_file():
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return [_tensor_size(entry["data_offsets"], entry["shape"]) for entry in header.values()]


def _tensor_size(offsets: Iterable[int], shape: Iterable[int]) -> _TensorSize:
    start, end = map(int, offsets)
    return _TensorSize(end - start, prod(map(int, shape)))


def _from_hub(model: str, revision: str | None) -> Checkpoint | None:
    from huggingface_hub import get_safetensors_metadata

    try:
        check_reachable(model, revision)
        files = get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception:  # gated, offline or not in safetensors: the size is unknown
        return None
    tensors = (
        _tensor_size(t.data_offsets, t.shape) for file in files for t in file.tensors.values()
    )
    return _total(tensors, len(files), "hub")
