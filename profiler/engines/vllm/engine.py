"""vLLM, behind the interface in `engines.base`."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import CommandLine, Engine

if TYPE_CHECKING:
    from profiler.engines.base.arguments import ArgumentTable
    from profiler.engines.base.calibration import Calibrator
    from profiler.engines.base.fixes import Fixes
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.model import MemoryModel
    from profiler.engines.base.packaging import Packaging
    from profiler.engines.base.planning import Planner
    from profiler.engines.base.reading import Reader
    from profiler.engines.base.simulation import Simulator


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

    @cached_property
    def memory_model(self) -> "MemoryModel":
        from profiler.engines.vllm.memory_model import VllmModel

        return VllmModel()

    @cached_property
    def fixes(self) -> "Fixes":
        from profiler.engines.vllm.fixes import VllmFixes

        return VllmFixes()

    @cached_property
    def packaging(self) -> "Packaging":
        from profiler.engines.vllm.packaging import VllmPackaging

        return VllmPackaging()

    @cached_property
    def planner(self) -> "Planner":
        from profiler.engines.vllm.planning import VllmPlanner

        return VllmPlanner()

    @cached_property
    def calibrator(self) -> "Calibrator":
        from profiler.engines.vllm.calibration import VllmCalibrator

        return VllmCalibrator()

    @cached_property
    def simulator(self) -> "Simulator":
        from profiler.engines.vllm.simulation import VllmSimulator

        return VllmSimulator()

    def parse_command(self, words: Sequence[str]) -> CommandLine:
        from profiler.engines.vllm.command_line import parse_serve_line

        return parse_serve_line(words)

    def why_not_an_extra_arg(self, word: str) -> str | None:
        from profiler.engines.vllm.command_line import why_not_an_extra_arg

        return why_not_an_extra_arg(word)

    def settings_among(self, args: Sequence[str]) -> set[str]:
        from profiler.engines.vllm.command_line import settings_among

        return settings_among(args)

    @property
    def arguments(self) -> "ArgumentTable":
        from profiler.engines.vllm.arguments import serve_arguments

        return serve_arguments()
