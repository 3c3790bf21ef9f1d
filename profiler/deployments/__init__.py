"""Deployments as people have them: command lines, Compose files, manifests and Helm values.

This module only tells whether there is one, so that a plain estimate loads no YAML library.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_COMMAND = re.compile(r"\b(?:docker|podman|nerdctl)\s+(?:container\s+)?run\s|\s--config[\s=]")
_OF_A_DEPLOYMENT = re.compile(rb'apiVersion|\b(services|servingEngineSpec)"?:|\A#!.*sh\b')
_OF_A_MODEL = re.compile(rb'"(architectures|model_type|hidden_size|n_layers)"')
_MODEL_CONFIGS = ("config.json", "params.json")
_HEAD_BYTES, _CONFIG_BYTES = 4096, 2**20


def is_deployment(words: Sequence[str]) -> bool:
    return bool(words) and (is_source(words[0]) or bool(_COMMAND.search(" ".join(words))))


def is_source(word: str) -> bool:
    """Whether it names a file or a folder of deployments, and not a model."""
    if word == "-" or (re.fullmatch(r"[^-\s].*\.(ya?ml|sh)", word, re.I) and " -" not in word):
        return True
    with suppress(OSError, RuntimeError):
        path = Path(word).expanduser()
        return bool(word) and (_holds_deployments(path) if path.is_dir() else _deploys(path))
    return False


def _holds_deployments(folder: Path) -> bool:
    """A model's folder may hold YAML files, and a repository of manifests a config.json."""
    files = folder.rglob("*.y*ml")
    configs = [folder / name for name in _MODEL_CONFIGS if (folder / name).exists()]
    if not configs:
        return any(files)
    is_model = any(_OF_A_MODEL.search(_head(each, _CONFIG_BYTES)) for each in configs)
    return not is_model and any(map(_deploys, files))


def _deploys(path: Path) -> bool:
    head = _head(path, _HEAD_BYTES)
    return bool(_OF_A_DEPLOYMENT.search(head)) and not _OF_A_MODEL.search(head)


def _head(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""  # to open a pipe would use up its writer
    with path.open("rb") as file:
        return file.read(size).replace(b"\0", b"")
