"""vLLM, behind the interface in `engines.base`."""

from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import Engine

if TYPE_CHECKING:
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.reading import Reader


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"

    @cached_property
    def installer(self) -> "Installer":
        from profiler.engines.vllm.install import VllmInstaller

        return VllmInstaller()

    @cached_property
    def launcher(self) -> "Launcher":
        from profiler.engines.vllm.launch import VllmLauncher

        return VllmLauncher()

    @cached_property
    def reader(self) -> "Reader":
        from profiler.engines.vllm.readings import VllmReader

        return VllmReader()
