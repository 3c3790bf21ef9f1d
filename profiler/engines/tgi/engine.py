"""TGI, behind the interface in `engines.base`."""

from functools import cached_property
from typing import TYPE_CHECKING

from profiler.engines.base import Engine

if TYPE_CHECKING:
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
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
