"""A server that kvscope started, from launch to exit, and the copying of its log."""

import codecs
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO, Self

from profiler.capture.container import Container
from profiler.capture.process import KeptProcess
from profiler.core.evidence import Ending
from profiler.core.figures import Phase
from profiler.core.redaction import Redactor
from profiler.core.units import MIB, format_bytes
from profiler.engines.base import Engine
from profiler.engines.base.reading import LogReader

LOOPBACK = "127.0.0.1"
_HEALTH_INTERVAL_S = 0.05
_BINDING_S = 3


_assigned_ports: deque[int] = deque(maxlen=256)
"""A server binds its port long after it is chosen, and meanwhile the kernel may offer it again."""
_ports_lock = threading.Lock()

LOG_LIMIT_BYTES = 64 * MIB
"""Beyond this only the lines that say something about memory are kept, up to as much again."""

_LONGEST_LINE = MIB
_DOCKER_PORT_ERROR = "port is already allocated"
_LINE_ENDS = {"\r": "\n", "it/s]": "it/s]\n", "s/it]": "s/it]\n"}
"""A progress bar is drawn after a carriage return and ends with no line break at all."""


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    with _ports_lock, ExitStack() as stack:
        while len(ports) < count:
            listener = stack.enter_context(socket.socket())
            listener.bind((LOOPBACK, 0))
            if (port := listener.getsockname()[1]) not in _assigned_ports:
                ports.append(port)
        _assigned_ports.extend(ports)
    return ports


class LogPump:
    def __init__(
        self,
        output: BinaryIO,
        path: Path,
        reader: LogReader,
        redactor: Redactor,
        on_phase: Callable[[Phase], None],
    ) -> None:
        self._output = output
        self._reader = reader
        self._redactor = redactor
        self._on_phase = on_phase
        self._file = path.open("w", encoding="utf-8", buffering=1)
        self._written = 0
        self.write_error: OSError | None = None
        self.port_was_taken = False
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait for the last lines of a server that has stopped."""
        self._thread.join(timeout=10)

    @property
    def truncation(self) -> str | None:
        if self._written < LOG_LIMIT_BYTES:
            return None
        return f"After {format_bytes(LOG_LIMIT_BYTES)} of log, only lines about memory were kept."

    def _pump(self) -> None:
        for line in self._lines():
            phase = self._reader.phase
            is_informative = self._reader.feed(line)
            if self._reader.phase is not phase:
                self._on_phase(self._reader.phase)
            self.port_was_taken |= "ddress already in use" in line or _DOCKER_PORT_ERROR in line
            if self._written < LOG_LIMIT_BYTES * (2 if is_informative else 1):
                self._write(line)
        self._output.close()
        with suppress(OSError):  # every line was flushed, so `_write` has seen any error
            self._file.close()

    def _write(self, line: str) -> None:
        try:
            self._written += self._file.write(self._redactor.text(line) + "\n")
        except OSError as error:  # keep reading, or the server blocks on a full pipe
            self.write_error = error

    def _lines(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        rest = ""
        while chunk := self._output.read(65536):
            text = rest + decoder.decode(chunk)
            for end, with_break in _LINE_ENDS.items():
                text = text.replace(end, with_break)
            *lines, rest = text.split("\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], ""
            yield from filter(None, lines)
        if rest:
            yield rest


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
        port_variables: Sequence[str] = (),
        container: Container | None = None,
        locks: Sequence[int] = (),
        redactor: Redactor | None = None,
    ) -> None:
        self._engine = engine
        self._container = container
        self._port, *other_ports = free_ports(1 + len(port_variables))
        self.url = f"http://{LOOPBACK}:{self._port}"
        redactor = redactor or Redactor({}, command, inherited=env)
        env = {**env, **dict(zip(port_variables, map(str, other_ports), strict=True))}
        host = container.listen_host if container else LOOPBACK
        self._address_args = engine.launcher.address_args(host, self._port)
        self.command = (*command, *self._address_args)
        if container:
            container.prepare()
            self.command = container.command(self.command, env, self._port)
            env = container.client_environment(env)
        removal = container.removal if container else ()
        self._reader = engine.reader.new_log_reader()
        with ExitStack() as stack:
            if container:
                stack.callback(container.return_files)
            self.process = stack.enter_context(
                KeptProcess(self.command, env, grace_s, removal, locks)
            )
            self.log = LogPump(self.process.output, log, self._reader, redactor, on_phase)
            stack.callback(self.log.finish)
            stack.callback(self.process.stop)
            from profiler.capture.client import Client  # httpx loads while the engine starts

            self.client = stack.enter_context(closing(Client(self.url)))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def root_pid(self) -> int | None:
        """The ancestor of all the server's processes; None while it cannot be found."""
        if self._container is None:
            return self.process.keeper_pid
        return self._container.root_pid(self.process.keeper_pid, self._address_args)

    def wait_until_ready(self, timeout_s: float, tick: Callable[[], None]) -> Ending | None:
        """Return None once it is healthy, or else how the wait ended."""
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None:
            if self.is_healthy():
                if self._owns_port():
                    return None
                time.sleep(1)  # another server took the port, and ours is about to fail
            if time.monotonic() > deadline:
                return Ending.TIMED_OUT
            tick()
            time.sleep(_HEALTH_INTERVAL_S)
        return Ending.DIED

    def is_healthy(self, timeout_s: float = 1) -> bool:
        return self.client.answers(self._engine.launcher.health_path, timeout_s)

    def is_serving(self) -> bool:
        """Whether a server that was ready still is. It may be slow to answer after a load."""
        return self.is_healthy(timeout_s=10) and self.process.poll() is None

    def is_port_shared(self) -> bool:
        """Whether an answer on its port may have been another server's."""
        has_ended = self.process.poll() is not None
        return self.process.shares_port(self._port) or (has_ended and self.is_healthy())

    def _owns_port(self) -> bool:
        if self.process.listens_on(self._port) is not False:
            return True
        # The engine may run in a container, outside our tree. Its log shows if it is ready.
        if self._reader.phase is not Phase.IDLE:
            return False
        if self._container is None:  # uvicorn says that it is ready, and only then tries to bind
            time.sleep(_BINDING_S)
        return self.process.poll() is None
