"""Fetches an image before any run's clock starts. A pull ends when kvscope does."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from profiler.capture.container.image import Image
from profiler.capture.process import KeptProcess
from profiler.core.errors import MachineError

_QUOTED_LINES = 4
_GRACE_S = 2


def ensure_pulled(image: Image, say: Callable[[str], None]) -> None:
    try:
        image.folder.mkdir(parents=True, exist_ok=True)
        if _is_present(image):
            return
        say(f"Pulling {image.name}, once. This does not count against timeouts.startup.")
        failure = _pull(image)
    except OSError as error:
        raise MachineError(
            f"Cannot write to {image.folder}: {error}. Check its free space and permissions, "
            "or set KVSCOPE_CACHE_DIR to another folder."
        ) from error
    if failure is not None:
        raise MachineError(
            f"Cannot pull {image.name}. Check the name, the network, and that you may use "
            f"{image.runtime} (`kvscope doctor`). It said:{failure}"
        )


def _is_present(image: Image) -> bool:
    if image.runtime == "docker":
        return _failure_of((image.program, "image", "inspect", image.name)) is None
    return image.file.exists()


def _pull(image: Image) -> str | None:
    if image.runtime == "docker":
        return _failure_of((image.program, "pull", image.name))
    source = image.name if "://" in image.name else f"docker://{image.name}"
    with TemporaryDirectory(dir=image.folder) as folder:  # no other run may see half a file
        draft = Path(folder, image.file.name)
        failure = _failure_of((image.program, "pull", str(draft), source))
        if failure is None:
            draft.replace(image.file)
    return failure


def _failure_of(command: Sequence[str]) -> str | None:
    """Run a command, and return its last words unless it succeeds."""
    with KeptProcess(command, os.environ, _GRACE_S) as process, process.output as output:
        lines = deque(output, _QUOTED_LINES)
    if process.poll() == 0:
        return None
    return "".join(f"\n  {line.decode(errors='replace').strip()[-300:]}" for line in lines)
