"""Container images: which one a scenario means, which runtime runs it, and pulling it."""

import hashlib
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from profiler.capture.devices import visibility_env
from profiler.capture.process import KeptProcess
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Device

RUNTIMES = ("docker", "apptainer")

_PLACEHOLDER = "{version}"
# All three parts: a tag such as 3.3 moves, and one such as 25.09 is a vendor's date.
_RELEASE_TAG = re.compile(r":v?(\d\.\d+\.\d+(?:\.post\d+)?)(?:-[\w.-]+)?(?:@.*)?$")
_REMOTE_DAEMON = re.compile(r"(ssh|tcp)://(?!(localhost|127\.0\.0\.1)(:|$))")

_QUOTED_LINES = 4
_GRACE_S = 2


@dataclass(frozen=True)
class Image:
    name: str
    """A reference to a registry, or the path of a .sif file."""
    runtime: str
    program: str
    folder: Path
    """Holds what is kept between starts: compile caches and Apptainer's copy of the image."""
    entry_point_folder: str | None = None
    """Where to run the image's own entry point. With None, the command replaces it."""

    @property
    def file(self) -> Path:
        """What Apptainer runs."""
        return Path(self.name) if self.name.startswith("/") else self.folder / "image.sif"

    @property
    def compile_cache(self) -> Path:
        return self.folder / "compiled"

    def visibility_env(self, devices: Sequence[Device]) -> dict[str, str]:
        """Docker's container has only the given GPUs, and numbers them anew in the host's order."""
        names = [device.visible_as for device in devices]
        if self.runtime == "docker" and all(map(str.isdigit, names)):
            order = sorted(names, key=int)
            devices = [
                device.model_copy(update={"visible_as": str(order.index(device.visible_as))})
                for device in devices
            ]
        return visibility_env(devices)


def release_in_tag(name: str) -> str | None:
    return tag[1] if (tag := _RELEASE_TAG.search(name)) else None


def find_image(
    written: str, runtime: str | None, version: str | None, cache: Path, is_here: bool = True
) -> tuple[Image, str | None]:
    """The image, and the engine's version if the scenario or the tag gives it."""
    if _PLACEHOLDER in written and version is None:
        raise InputError(
            f"engine.image has {_PLACEHOLDER} in it. Give engine.version, or sweep engine_version."
        )
    name = written.replace(_PLACEHOLDER, version or "")
    tag = release_in_tag(name)
    if tag and version and tag != version:
        raise InputError(
            f"engine.image is release {tag}, and the scenario asks for {version}. "
            f"Leave the version out, or write {_PLACEHOLDER} in the image's tag."
        )
    if is_here and name.startswith("/") and not Path(name).is_file():
        raise InputError(f"engine.image: {name} does not exist. Make it with `apptainer pull`.")
    runtime, program = _find_runtime(name, runtime, is_here)
    folder = cache / "containers" / hashlib.sha256(name.encode()).hexdigest()[:12]
    return Image(name, runtime, program, folder), tag or version


def _find_runtime(name: str, asked: str | None, is_here: bool) -> tuple[str, str]:
    is_apptainers = name.startswith("/") or "://" in name
    if is_apptainers and asked == "docker":
        raise InputError(
            "engine.image: Docker takes NAME:TAG, and this form is Apptainer's. "
            "Change the image or engine.runtime."
        )
    candidates = ("apptainer",) if is_apptainers else (asked,) if asked else RUNTIMES
    for runtime in candidates:
        if program := shutil.which(runtime):
            is_remote = _REMOTE_DAEMON.match(os.environ.get("DOCKER_HOST", ""))
            if is_here and runtime == "docker" and is_remote:
                raise MachineError(
                    "DOCKER_HOST names another machine, whose memory cannot be sampled from here. "
                    "Unset it, or run kvscope on that machine."
                )
            return runtime, str(Path(program).absolute())
    if not is_here:
        return candidates[0], candidates[0]
    raise MachineError(
        f"engine.image needs {' or '.join(candidates)} on PATH. Install it or load its module, "
        "or replace the image with engine.command."
    )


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
            f"{image.runtime} (`kvscope doctor`). Its output:{failure}"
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
    """Run a command, and return its last lines of output if it fails."""
    with KeptProcess(command, os.environ, _GRACE_S) as process, process.output as output:
        lines = deque(output, _QUOTED_LINES)
    if process.poll() == 0:
        return None
    return "".join(f"\n  {line.decode(errors='replace').strip()[-300:]}" for line in lines)
