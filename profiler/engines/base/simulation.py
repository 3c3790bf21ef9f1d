"""A simulated start: the engine's own code, run on a GPU that does not exist."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from profiler.architecture.model_folder import ModelFolder
from profiler.core.calibration import Calibration
from profiler.core.prediction import Prediction
from profiler.core.readings import Failure
from profiler.core.request import Request
from profiler.engines.base.install import Program
from profiler.hardware import Gpu

Message = dict[str, Any]


class ForkServer(NamedTuple):
    """A process that imports the engine once, and forks a start for each connection.

    The path of its Unix socket is appended to `command`. Starts with equal servers share one.
    """

    command: tuple[str, ...]
    env: Mapping[str, str]


class SimulationContext(Protocol):
    """What one simulated start may ask of the machine."""

    @property
    def log(self) -> Path:
        """The file for the engine's output. It exists, and says that the start is simulated."""

    def model_folder(self, model: str, revision: str | None, with_code: bool) -> ModelFolder: ...

    def exchange(self, server: ForkServer, message: Message) -> Message:
        """Send a message to this start's process, and return its answer.

        Raises SimulationError if the process ends, or goes over its limit on time or memory.
        """


class Simulation(NamedTuple):
    prediction: Prediction
    failure: Failure | None
    """The engine's refusal, with its numbers."""
    versions: dict[str, str]


class Simulator(ABC):
    @abstractmethod
    def locate(self, version: str | None) -> Program:
        """The build that kvscope installs for a simulation. It uses no network."""

    @abstractmethod
    def simulate(
        self,
        request: Request,
        gpu: Gpu,
        program: Program,
        calibration: Calibration,
        context: SimulationContext,
    ) -> Simulation:
        """Raises SimulationError, naming the step, if the simulation itself fails."""
