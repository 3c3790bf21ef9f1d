"""How an engine is deployed: its images, its program, and the files that only it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from profiler.core.request import Request
from profiler.engines.base import CommandLine

Document = dict[str, Any]
CONFIG = "config"
"""The kind of the Pod that stands for a config file alone."""
MODEL_MOUNT = "/mnt/models"
"""Where KServe puts the model that its variable STORAGE_URI names."""


class Surroundings(NamedTuple):
    """What a server finds in its container."""

    env: Mapping[str, str]
    gpu_limit: int | None
    read_yaml: Callable[[str], Document]
    """Takes a path in the container. Raises InputError."""


class ServerContainer(NamedTuple):
    image: str
    command: Sequence[str]
    args: Sequence[str]
    env: Mapping[str, str]
    port: int


class Packaging(ABC):
    takes_every_gpu = False
    """Whether the server splits the model over all the GPUs that it sees, unless told otherwise."""

    program: tuple[str, ...]
    """The words before the server's arguments."""
    own_flags: frozenset[str]
    """Common flags that no other server has."""

    @abstractmethod
    def is_own_image(self, name: str) -> bool:
        """Whether the image, named without its tag, starts the server by default."""

    @abstractmethod
    def release_in(self, name: str, tag: str) -> str | None:
        """None if the tag is not known to give the engine's release."""

    @abstractmethod
    def server_arguments(self, words: Sequence[str], around: Surroundings) -> list[str] | None:
        """The server's arguments, if this command starts it."""

    def with_implied(self, args: Sequence[str], around: Surroundings) -> list[str]:
        """Add the arguments that come from a file, from variables or from the number of GPUs."""
        return list(args)

    @abstractmethod
    def is_harmless(self, flag: str) -> bool:
        """Whether the flag has no effect on memory."""

    @abstractmethod
    def reads(self, variable: str) -> bool:
        """Whether the variable may have an effect on memory."""

    def spans_hosts(self, line: CommandLine) -> bool:
        return False

    def pods_in(self, document: Document, others: Sequence[Document]) -> Iterator[Document]:
        """The Pods that one of the engine's own kinds of file stands for."""
        return iter(())

    @abstractmethod
    def container(self, request: Request, concurrency: int) -> ServerContainer:
        """The container that serves a planned request."""
