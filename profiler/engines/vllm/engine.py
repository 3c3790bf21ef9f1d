"""vLLM, behind the interface in `engines.base`."""

from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import Engine

if TYPE_CHECKING:
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.reading import Reader


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"

    @cached_property
    def launcher(self) -> "Launcher":
        from profiler.engines.vllm.launcher import VllmLauncher

        return VllmLauncher()

    @cached_property
    def reader(self) -> "Reader":
        from profiler.engines.vllm.readings import VllmReader

        return VllmReader()
