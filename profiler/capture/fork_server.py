"""Talks to an engine's fork server, and holds each simulated start to its limits."""

import json
import os
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from select import select

import psutil

from profiler.capture.process import KeptProcess
from profiler.core.errors import InputError, SimulationError
from profiler.core.units import GIB, format_bytes, parse_bytes
from profiler.engines.base.simulation import ForkServer, Message

TIME_VARIABLE = "KVSCOPE_SIMULATION_SECONDS"
MEMORY_VARIABLE = "KVSCOPE_SIMULATION_MEMORY"
_DEFAULT_LIMITS = {TIME_VARIABLE: "900", MEMORY_VARIABLE: f"{8 * GIB}"}
_POLL_S = 0.25


class Limits:
    """Those of one start, whose clock begins now."""

    def __init__(self) -> None:
        given = {name: os.environ.get(name) or value for name, value in _DEFAULT_LIMITS.items()}
        try:
            self.seconds = int(given[TIME_VARIABLE])
            self.memory_bytes = parse_bytes(given[MEMORY_VARIABLE])
        except ValueError:
            raise InputError(
                f"{TIME_VARIABLE} takes a whole number such as 1800, and {MEMORY_VARIABLE} a size "
                f"such as 16GiB. They are {' and '.join(given.values())}."
            ) from None
        self.deadline = time.monotonic() + self.seconds
        self.peak_bytes = 0

    def check(self, root_pid: int) -> None:
        used = 0
        for process in psutil.Process(root_pid).children(recursive=True):
            with suppress(psutil.Error):
                used += process.memory_full_info().pss  # forks share most of their pages
        self.peak_bytes = max(self.peak_bytes, used)
        if used > self.memory_bytes:
            raise SimulationError(
                f"It took more than {format_bytes(self.memory_bytes)} of host memory. "
                f"Set {MEMORY_VARIABLE} to allow more."
            )
        if time.monotonic() > self.deadline:
            raise SimulationError(
                f"It took more than {self.seconds} s. Set {TIME_VARIABLE} to allow more."
            )


class RunningForkServer(ExitStack):
    """Closing it ends the server and its forks."""

    def __init__(self, server: ForkServer) -> None:
        super().__init__()
        self.server = server
        # A home of its own keeps the user's caches and kernels from changing the result.
        home = self.enter_context(tempfile.TemporaryDirectory(prefix="kvscope-"))
        self._socket_path = str(Path(home, "socket"))
        env = {**server.env, "HOME": home, "TMPDIR": home}
        command = (*server.command, self._socket_path)
        self._process = self.enter_context(KeptProcess(command, env, grace_s=0))
        self._output = b""
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        with self._process.output as output:
            self._output = output.read()

    def connect(self, limits: Limits, log: Path) -> socket.socket:
        """Wait until it has imported the engine. If it ends instead, its output goes to `log`."""
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex(self._socket_path):
            if self._process.poll() is not None:
                self._reader.join()
                with log.open("ab") as file:
                    file.write(self._output)
                raise SimulationError(_ended(log))
            limits.check(self._process.keeper_pid)
            time.sleep(_POLL_S)
        return connection

    def exchange(
        self, connection: socket.socket, message: Message, limits: Limits, log: Path
    ) -> Message:
        with suppress(ConnectionError), connection.makefile("rw", encoding="utf-8") as stream:
            print(json.dumps(message), file=stream, flush=True)
            while not select([connection], [], [], _POLL_S)[0]:
                limits.check(self._process.keeper_pid)
            if line := stream.readline():
                answer: Message = json.loads(line)
                return answer
        raise SimulationError(_ended(log))


def _ended(log: Path) -> str:
    last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    return f"Its process ended early. The last output was: {last_line[:400]}"
