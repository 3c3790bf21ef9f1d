"""How an engine is started and sent requests. All of it is pure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from profiler.core.machine import Machine
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec


@dataclass(frozen=True)
class Launch:
    """How to start one run, apart from the program, the model and the port."""

    settings: Settings
    """The spec's settings with our defaults for this machine."""
    args: tuple[str, ...]
    env: dict[str, str]
    notes: tuple[str, ...] = ()
    port_variables: tuple[str, ...] = ()
    """Each start sets these to free ports of its own."""
    socket_variables: tuple[str, ...] = ()
    """Each start sets these to paths in a folder of its own."""
    folders: tuple[Path, ...] = ()
    """Those of ours that the server reads, which a container has to mount."""


@dataclass(frozen=True)
class Call:
    """An HTTP request to the server: a POST if it has a body."""

    path: str
    body: dict[str, Any] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    as_openai_event: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Translates each event of a streamed answer."""


class Launcher(Protocol):
    health_path: str

    def without_inert_settings(self, spec: RunSpec, machine: Machine) -> tuple[RunSpec, str | None]:
        """Drop the settings that mean nothing on this machine, and say so."""

    def launch(self, spec: RunSpec, version: str | None, machine: Machine) -> Launch:
        """Raises InputError for a setting that this version cannot express."""

    def address_args(self, host: str, port: int) -> tuple[str, ...]: ...

    def environment(self, inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
        """The server's whole environment."""

    def memory_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The part of an environment that can change the engine's memory."""

    def empty_cache_env(self, folder: Path) -> dict[str, str]:
        """Variables that move every compile cache into `folder`."""

    def completion(
        self,
        model: str,
        prompt: Sequence[int],
        output_tokens: int,
        args: Sequence[str],
        env: Mapping[str, str],
    ) -> Call:
        """A streamed request of exact length, to a server started with `args` and `env`."""
