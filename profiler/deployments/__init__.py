"""Deployments as people have them: command lines, Compose files, manifests and Helm values.

This module only tells whether there is one, so that a plain estimate loads no YAML library.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_COMMAND = re.compile(r"\b(?:docker|podman|nerdctl)\s+(?:container\s+)?run\s|\s--config[\s=]")
_OF_A_DEPLOYMENT = re.compile(rb'apiVersion|\b(services|servingEngineSpec)"?:|\A#!.*sh\b')
_OF_A_MODEL = re.compile(rb'"(architectures|model_type)"')
_HEAD_BYTES = 4096


def is_deployment(words: Sequence[str]) -> bool:
    return bool(words) and (is_source(words[0]) or bool(_COMMAND.search(" ".join(words))))


def is_source(word: str) -> bool:
    """Whether it names a file or a folder of deployments, and not a model."""
    if word == "-" or (re.fullmatch(r"[^-\s].*\.(ya?ml|sh)", word, re.I) and " -" not in word):
        return True
    with suppress(OSError, RuntimeError):
        path = Path(word).expanduser()
        if path.is_dir():
            is_model = any((path / name).exists() for name in ("config.json", "params.json"))
            return bool(word) and not is_model and any(path.rglob("*.y*ml"))
        if not path.is_file():
            return False  # to open a pipe would use up its writer
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")
        return bool(_OF_A_DEPLOYMENT.search(head)) and not _OF_A_MODEL.search(head)
    return False
