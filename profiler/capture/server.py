"""A serving engine that we started, from launch to exit."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from profiler.capture.log_pump import LogPump
from profiler.capture.process import KeptProcess
from profiler.core.evidence import Ending
from profiler.core.figures import Phase
from profiler.core.redaction import Redactor
from profiler.engines.base import Engine

LOOPBACK = "127.0.0.1"
_HEALTH_INTERVAL_S = 0.05


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


class Server:
    """Leaving the context stops every process of the server."""

    def __init__(
        self,
        engine: Engine,
        command: Sequence[str],
        env: Mapping[str, str],
        log: Path,
        grace_s: float,
        on_phase: Callable[[Phase], None],
    ) -> None:
        self._engine = engine
        self._port = free_port()
        self.url = f"http://{LOOPBACK}:{self._port}"
        self.command = (*command, *engine.address_args(LOOPBACK, self._port))
        self._reader = engine.new_log_reader()
        with ExitStack() as stack:
            self.process = stack.enter_context(KeptProcess(self.command, env, grace_s))
            self.log = LogPump(
                self.process.output, log, self._reader, Redactor(env, command), on_phase
            )
            stack.callback(self.log.finish)
            stack.callback(self.process.stop)
            from profiler.capture.client import Client  # httpx loads while the engine starts

            self.client = stack.enter_context(closing(Client(self.url)))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait_until_ready(self, timeout_s: float, tick: Callable[[], None]) -> Ending | None:
        """Return None once it is healthy, or else how the wait ended."""
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None:
            if self.is_healthy():
                if self._owns_port():
                    return None
                time.sleep(1)  # a stranger took the port, and ours is about to fail
            if time.monotonic() > deadline:
                return Ending.TIMED_OUT
            tick()
            time.sleep(_HEALTH_INTERVAL_S)
        return Ending.DIED

    def is_healthy(self, timeout_s: float = 1) -> bool:
        return self.client.answers(self._engine.health_path, timeout_s)

    def _owns_port(self) -> bool:
        # A command may start the engine outside our tree, in a container; its log still tells.
        return self.process.listens_on(self._port) is not False or self._reader.phase is Phase.IDLE
