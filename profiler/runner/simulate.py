"""Simulates starts one after another. An engine is installed and imported once for all of them."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from profiler.architecture.model_folder import ModelFolder, model_folder
from profiler.capture.fork_server import Limits, RunningForkServer
from profiler.capture.install import EngineChoice, ensure_installed
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, SimulationError
from profiler.core.prediction import Prediction
from profiler.core.record import SIMULATED_LOG_MARK
from profiler.core.request import Request
from profiler.engines.base.install import Program
from profiler.engines.base.simulation import ForkServer, Message, Simulation
from profiler.engines.registry import get_engine, simulator_of
from profiler.estimate.calibration_file import shipped_calibration
from profiler.estimate.prediction import gpu_of, with_calibration_warning


class Simulations(ExitStack):
    """Closing it ends the engine's process. It serves one start at a time."""

    def __init__(self, on_message: Callable[[str], None]) -> None:
        super().__init__()
        self._on_message = on_message
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kvscope-")))
        self._folders: dict[tuple[str, str | None, bool], ModelFolder] = {}
        self._running: RunningForkServer | None = None
        self._connection: socket.socket | None = None
        self._limits = Limits()
        self.log = Path()
        self.callback(self._stop_server)

    def predict(self, request: Request, calibration: Calibration) -> Prediction:
        """The engine's output is kept only if the simulation fails."""
        log = self._scratch / "engine.log"
        try:
            found = self.simulate(request, calibration, log).prediction
        except SimulationError as error:
            handle, kept = tempfile.mkstemp(prefix="kvscope-simulation-", suffix=".log")
            os.close(handle)
            shutil.copyfile(log, kept)
            raise SimulationError(f"{error}\nThe whole output is in {kept}") from error
        return with_calibration_warning(found, gpu_of(request), calibration)

    def simulate(
        self,
        request: Request,
        calibration: Calibration | None,
        log: Path,
        program: Program | None = None,
    ) -> Simulation:
        """`log` gets the engine's output. Raises SimulationError if the simulation itself fails."""
        simulator, gpu = simulator_of(request.engine), gpu_of(request)
        if gpu is None:
            raise InputError("A simulated start needs a GPU's name, as in --gpu h100.")
        if gpu.compute_capability is None:
            raise InputError(
                f"A simulated start needs to know the GPU's generation, and '{request.gpu}' does "
                "not tell it. Name a GPU of that generation, and give the size with "
                "--gpu-total-bytes."
            )
        self.log, self._program = log, program or simulator.locate(request.engine_version)
        self._title = f"{get_engine(request.engine).title} {self._program.version or ''}".strip()
        log.write_text(
            f"{SIMULATED_LOG_MARK} The {gpu.name} is not real, and nothing was measured.\n"
        )
        try:
            constants = calibration or shipped_calibration()
            return simulator.simulate(request, gpu, self._program, constants, self)
        finally:
            if self._connection:
                self._connection.close()
            self._connection = None

    @property
    def peak_memory_bytes(self) -> int:
        """The host memory that the last start took, with the server that it was forked from."""
        return self._limits.peak_bytes

    def model_folder(self, model: str, revision: str | None, with_code: bool) -> ModelFolder:
        key = model, revision, with_code
        if key not in self._folders:
            self._folders[key] = model_folder(*key, Path(tempfile.mkdtemp(dir=self._scratch)))
        return self._folders[key]

    def exchange(self, server: ForkServer, message: Message) -> Message:
        try:
            running = self._server_like(server)
            if self._connection is None:
                self._limits = Limits()
                self._connection = running.connect(self._limits, self.log)
            return running.exchange(self._connection, message, self._limits, self.log)
        except BaseException:
            self._stop_server()  # with the start, which may still be running
            raise

    def _server_like(self, server: ForkServer) -> RunningForkServer:
        if self._running is None or self._running.server != server:
            self._stop_server()
            # Not sooner: a wrong model or flag must not cost a download of several GB.
            ensure_installed(EngineChoice(**vars(self._program)), self._on_message)
            self._on_message(f"Importing {self._title} for a simulated start")
            self._running = RunningForkServer(server)
        return self._running

    def _stop_server(self) -> None:
        if self._running:
            self._running.close()
        self._running = None
