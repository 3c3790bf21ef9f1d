"""Fingerprints of the engine that a run starts, so that a result is not taken for another's."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from profiler.capture.image import Image
from profiler.capture.install import EngineChoice
from profiler.core.build import EngineBuild, digest_of
from profiler.core.redaction import Redactor
from profiler.engines.base.install import QUERY_TIMEOUT_S

_HEAD_BYTES = 2**16
"""Enough for a wrapper script, and for the header of a .sif file, which has an id of its own."""
# The files are read, since an editable install or a patch changes them under the same version.
_PRINT_FINGERPRINT = r"""
import sys; sys.path[:] = filter(None, sys.path)
import hashlib, re
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

package, digest = sys.argv[1], hashlib.sha256()
required = (re.match(r"[\w.-]+", each)[0] for each in metadata.requires(package) or ())
for name in sorted({package, "torch", "transformers", *required}):
    with suppress(metadata.PackageNotFoundError):
        digest.update(f"{name}=={metadata.version(name)}".encode())
for folder in map(Path, util.find_spec(package).submodule_search_locations):
    for file in sorted(folder.rglob("*.py")):
        digest.update(file.read_bytes())
    for file in sorted(folder.rglob("*.so")):
        digest.update(str(file.stat().st_size).encode())
print(digest.hexdigest()[:12])
"""


def identify_build(choice: EngineChoice, env: Mapping[str, str]) -> EngineBuild:
    """`env` is the scenario's, which can point Python elsewhere. An image must have been pulled."""
    if environment := choice.environment:
        source = environment.source and Redactor({}).text(environment.source.description)
        fingerprint = digest_of(environment.folder.name)
        return EngineBuild(source=source, fingerprint=fingerprint, is_complete=True)
    if image := choice.image:
        name = Path(image.name).name if image.name.startswith("/") else image.name
        found = _of_image(image)
        return EngineBuild(source=name, fingerprint=found, is_complete=found is not None)
    if choice.package:
        python, package = choice.package
        if found := _last_line([python, "-c", _PRINT_FINGERPRINT, package], env):
            return EngineBuild(fingerprint=found, is_complete=True)
    return EngineBuild(fingerprint=_of_file(Path(shutil.which(choice.command[0]) or "")))


def _of_image(image: Image) -> str | None:
    if image.runtime != "docker":
        return _of_file(image.file)
    found = _last_line([image.program, "image", "inspect", "--format", "{{.Id}}", image.name], {})
    return digest_of(found) if found else None


def _of_file(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        head = hashlib.sha256(file.read(_HEAD_BYTES))
        return digest_of(head.hexdigest(), str(path.stat().st_size))
    return None


def _last_line(command: list[str], env: Mapping[str, str]) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            env={**os.environ, **env},
            timeout=QUERY_TIMEOUT_S,
        )
        return answer.strip().rpartition("\n")[2]
    return None
