"""The interface between kvscope and a serving engine.

Code outside `engines/` knows an engine only through this package and the registry.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profiler.engines.base.install import Installer
    from profiler.engines.base.launch import Launcher
    from profiler.engines.base.reading import Reader


class Engine(ABC):
    """Each part is imported when it is first used, so that an estimate loads no log reader."""

    name: str
    """As in a scenario's `engine.name`, and in `--engine`."""
    title: str
    """As its makers spell it."""

    @property
    @abstractmethod
    def installer(self) -> "Installer": ...

    @property
    @abstractmethod
    def launcher(self) -> "Launcher": ...

    @property
    @abstractmethod
    def reader(self) -> "Reader": ...
