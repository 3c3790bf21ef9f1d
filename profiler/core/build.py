"""What tells one build of an engine from another."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from packaging.version import Version

from profiler.core.value_types import Data

_HARDWARE_TAG = re.compile(
    r"(?:^|\.)(?:cpu|cu|cuda|rocm|xpu|tpu|neuron|gaudi|hpu|empty|precompiled|torch)"
    r"(?:\d\w*(?:\.\d+)*)?(?=\.|$)"
)


class BuildName(NamedTuple):
    """Runs are repeats of each other only if this is equal."""

    version: str | None
    source: str | None

    def __str__(self) -> str:
        return (self.version or "unknown") + (f" from {self.source}" if self.source else "")


class EngineBuild(Data):
    """What is known of the build before it starts."""

    source: str | None = None
    """The image, or engine.install with its version, commit or checksum."""
    fingerprint: str | None = None
    """It changes when the files that are started do."""
    is_complete: bool = False
    """False if the engine can change while the fingerprint does not, as behind a wrapper."""


def build_labels(builds: Sequence[BuildName]) -> list[str]:
    """Each one's version, with its source only where the version does not tell it apart."""
    counts = Counter(build.version for build in set(builds))
    return [str(b if counts[b.version] > 1 else b._replace(source=None)) for b in builds]


def whole_version(version: Version) -> str:
    """With its commit, and without a tag such as `+cpu`, which an engine's log leaves out."""
    local = _HARDWARE_TAG.sub("", version.local or "").lstrip(".")
    return f"{version.public}+{local}" if local else version.public


def is_version(asked: str, version: str | None) -> bool:
    """Whether `version` is the one asked for. One that names no commit stands for any."""
    return version is not None and asked in (version, version.partition("+")[0])


def digest_of(*parts: str) -> str:
    content = "\0".join(parts).encode(errors="surrogateescape")
    return hashlib.sha256(content).hexdigest()[:12]
