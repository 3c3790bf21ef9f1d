"""TGI, behind the interface in `engines.base`."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import CommandLine, Engine

if TYPE_CHECKING:
    from profiler.engines.base.fixes import Fixes
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.model import MemoryModel
    from profiler.engines.base.packaging import Packaging
    from profiler.engines.base.planning import Planner
    from profiler.engines.base.reading import Reader


class Tgi(Engine):
    name = "tgi"
    title = "TGI"

    @cached_property
    def installer(self) -> "Installer":
        from profiler.engines.tgi.install import TgiInstaller

        return TgiInstaller()

    @cached_property
    def launcher(self) -> "Launcher":
        from profiler.engines.tgi.launch import TgiLauncher

        return TgiLauncher()

    @cached_property
    def reader(self) -> "Reader":
        from profiler.engines.tgi.readings import TgiReader

        return TgiReader()

    @cached_property
    def memory_model(self) -> "MemoryModel":
        from profiler.engines.tgi.memory_model import TgiModel

        return TgiModel()

    @cached_property
    def fixes(self) -> "Fixes":
        from profiler.engines.tgi.fixes import TgiFixes

        return TgiFixes()

    @cached_property
    def packaging(self) -> "Packaging":
        from profiler.engines.tgi.packaging import TgiPackaging

        return TgiPackaging()

    @cached_property
    def planner(self) -> "Planner":
        from profiler.engines.tgi.planning import TgiPlanner

        return TgiPlanner()

    def is_own_command(self, words: Sequence[str]) -> bool:
        return any("text-generation-launcher" in word for word in words)

    def parse_command(self, words: Sequence[str]) -> CommandLine:
        from profiler.engines.tgi.flags import with_setting_names

        return super().parse_command(with_setting_names(words))
