"""The interface between kvscope and a serving engine.

Code outside `engines/` knows an engine only through this package and the registry.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from profiler.core.value_types import DEFAULT_ENGINE
from profiler.engines.registry import get_engine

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


@dataclass
class CommandLine:
    """What a server's command line asks for. The settings are not validated yet."""

    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    extra_args: list[str] = field(default_factory=list)


class Engine(ABC):
    """Each part is imported when it is first used, so that an estimate loads no log reader."""

    name: str
    """As in a scenario's `engine.name`, and in `--engine`."""
    title: str
    """As its makers spell it."""
    is_server = True
    """Otherwise a start runs one workload and ends."""

    @property
    @abstractmethod
    def installer(self) -> "Installer": ...

    @property
    @abstractmethod
    def launcher(self) -> "Launcher": ...

    @property
    @abstractmethod
    def reader(self) -> "Reader": ...

    @property
    @abstractmethod
    def memory_model(self) -> "MemoryModel": ...

    @property
    def fixes(self) -> "Fixes":
        from profiler.engines.base.fixes import Fixes

        return Fixes()

    @property
    def packaging(self) -> "Packaging | None":
        """None if its deployments cannot be read."""
        return None

    @property
    def planner(self) -> "Planner | None":
        """None for an engine that is not a server."""
        return None

    @property
    def calibrator(self) -> "Calibrator | None":
        """None if its memory model has no fitted constants."""
        return None

    @property
    def simulator(self) -> "Simulator | None":
        """None if its start cannot be simulated."""
        return None

    def is_own_command(self, words: Sequence[str]) -> bool:
        """Whether a pasted command line names this engine's program."""
        return False

    def parse_command(self, words: Sequence[str]) -> CommandLine:
        """Settings have the default engine's names, so any engine takes that one's flags."""
        return get_engine(DEFAULT_ENGINE).parse_command(words)

    def why_not_an_extra_arg(self, word: str) -> str | None:
        """A sentence, if the word is a flag that is a setting or that kvscope gives itself."""
        return get_engine(DEFAULT_ENGINE).why_not_an_extra_arg(word)

    def settings_among(self, args: Sequence[str]) -> set[str]:
        """The names of the settings that these flags give."""
        return get_engine(DEFAULT_ENGINE).settings_among(args)

    @property
    def arguments(self) -> "ArgumentTable":
        """Settings have the default engine's names. Each engine refuses those that it lacks."""
        return get_engine(DEFAULT_ENGINE).arguments
