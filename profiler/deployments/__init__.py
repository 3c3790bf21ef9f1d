"""Deployments as people have them: command lines, Compose files, manifests and Helm values.

This module only tells whether there is one, so that a plain estimate loads no YAML library.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_COMMAND = re.compile(r"\b(?:docker|podman|nerdctl)\s+(?:container\s+)?run\s|\s--config[\s=]")
_HEAD_BYTES = 4096


def is_deployment(words: Sequence[str]) -> bool:
    return bool(words) and (is_source(words[0]) or bool(_COMMAND.search(" ".join(words))))


def is_source(word: str) -> bool:
    """Whether it names a file or a folder of deployments, and not a model."""
    if word == "-" or (re.fullmatch(r"[^-\s].*\.(ya?ml|sh)", word) and " -" not in word):
        return True
    with suppress(OSError, RuntimeError):
        path = Path(word).expanduser()
        if path.is_dir():
            is_model = any((path / name).exists() for name in ("config.json", "params.json"))
            return bool(word) and not is_model and any(path.rglob("*.y*ml"))
        with path.open("rb") as file:
            return b"apiVersion" in file.read(_HEAD_BYTES * path.is_file()).replace(b"\0", b"")
    return False
