"""The format version of each kind of stored file, and the migrations from its earlier versions.

A new field with a default needs no migration. For any other change, raise the version and add a
function that turns the JSON of the version before into the new one. Files on disk stay as they are.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from profiler.core.errors import InputError
from profiler.core.evidence import SCHEMA_VERSION

Json = dict[str, Any]


class FileFormat(NamedTuple):
    version: int
    migrations: Mapping[int, Callable[[Json], Json]]
    """By the version that each one reads. A version with no entry needs no change."""
    default_version: int | None = None
    """The version of a file that states none."""

    def migrate(self, data: object, path: Path | str) -> Json:
        """Return `data` in the current version. Raises ValueError if it is damaged."""
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object, and has no schema_version")
        version = data.get("schema_version", self.default_version)
        if not (isinstance(version, int | float) and version >= 1):
            raise ValueError("it has no schema_version")
        if version > self.version:
            raise InputError(
                f"{path} has format {version}, and this kvscope reads up to {self.version}. "
                "Upgrade kvscope."
            )
        for older in range(int(version), self.version):
            try:
                data = self.migrations.get(older, dict)(data)
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"it does not follow format {older} ({error!r})") from error
        return {**data, "schema_version": self.version}


RECORD = FileFormat(SCHEMA_VERSION, migrations={})
EVIDENCE = FileFormat(SCHEMA_VERSION, migrations={})
REQUEST = FileFormat(1, migrations={}, default_version=1)
CALIBRATION = FileFormat(1, migrations={})
