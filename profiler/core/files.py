"""Writes that leave either the old file or the whole new one."""

import os
from pathlib import Path

from profiler.core.errors import MachineError


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise MachineError(
            f"Cannot write {path}: {error.strerror}. Check the folder's free space and permissions."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
