"""Decides what a run starts. It installs nothing and uses no network."""

from dataclasses import dataclass, replace

from profiler.capture.container.image import Image, find_image
from profiler.core.errors import InputError
from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import Program, cache_root
from profiler.engines.registry import get_engine


@dataclass(frozen=True)
class EngineChoice(Program):
    image: Image | None = None
    """The container image that `command` runs in."""


def choose_engine(spec: EngineSpec, backend: Backend) -> EngineChoice:
    engine = get_engine(spec.name)
    if spec.image is None:
        return EngineChoice(**vars(engine.installer.locate(spec, backend)))
    layout = engine.installer.image_layout
    if layout is None:
        raise InputError(f"engine.image: {engine.title} does not run in a container. Remove it.")
    image, version = find_image(spec.image, spec.runtime, spec.version, cache_root())
    command = spec.command or layout.command
    if layout.entry_point_folder and not spec.command:  # the runtime starts the entry point
        command, image = (), replace(image, entry_point_folder=layout.entry_point_folder)
    unknown = (
        f"{spec.image} does not name a release, so its flags are the newest one's. "
        "For an older release, give engine.version."
    )
    return EngineChoice(command, version, () if version else (unknown,), image=image)
