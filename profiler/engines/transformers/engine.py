"""Plain Transformers, behind the interface in `engines.base`."""

from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import Engine

if TYPE_CHECKING:
    from profiler.engines.base.fixes import Fixes
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.model import MemoryModel
    from profiler.engines.base.reading import Reader


class Transformers(Engine):
    name = "transformers"
    title = "Transformers"
    is_server = False

    @cached_property
    def installer(self) -> "Installer":
        from profiler.engines.transformers.install import TransformersInstaller

        return TransformersInstaller()

    @cached_property
    def launcher(self) -> "Launcher":
        from profiler.engines.transformers.launch import TransformersLauncher

        return TransformersLauncher()

    @cached_property
    def reader(self) -> "Reader":
        from profiler.engines.transformers.readings import TransformersReader

        return TransformersReader()

    @cached_property
    def memory_model(self) -> "MemoryModel":
        from profiler.engines.transformers.memory_model import TransformersModel

        return TransformersModel()

    @cached_property
    def fixes(self) -> "Fixes":
        from profiler.engines.transformers.fixes import TransformersFixes

        return TransformersFixes()
