"""An install's lock, log and child processes. No child outlives the install."""

import fcntl
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from profiler.capture.install.environment import Environment
from profiler.core.errors import MachineError

Progress = Callable[[str], None]
Command = Sequence[str | Path]

# Leads the children's process group and kills it when its input closes, which happens however
# kvscope ends. It shares the lock, so the next install cannot begin while a child still writes.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -KILL 0")
# These would point the new environment's Python at the packages of another.
_FOREIGN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV")
_QUOTED_LOG_LINES = 8


@dataclass(frozen=True)
class Workshop:
    """The sole right to change one environment, and the means to."""

    environment: Environment
    progress: Progress
    log: IO[str]
    process_group: int

    def announce(self, message: str) -> None:
        self.record(message)
        self.progress(message)

    def record(self, message: str) -> None:
        print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {message}", file=self.log, flush=True)

    def start(
        self, command: Command, variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        self.record(f"$ {shlex.join(map(str, command))}")
        inherited = {k: v for k, v in os.environ.items() if k not in _FOREIGN_VARIABLES}
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            cwd=self.environment.scratch,
            env={**inherited, **(variables or {})},
            process_group=self.process_group,
        )

    def succeeds(self, command: Command, variables: Mapping[str, str] | None = None) -> bool:
        return self.start(command, variables).wait() == 0

    def failure(self, cause: str, next_step: str, commands: int = 1) -> MachineError:
        """Return the error, with the last words of the last `commands`, which ran together."""
        lines = self.environment.log.read_text(errors="replace").splitlines()
        starts = [n for n, line in enumerate(lines) if "] $ " in line[:25]][-commands:]
        said = [lines[n] for n in range(min(starts, default=0), len(lines)) if n not in starts]
        quoted = "".join(f"\n  {line[:300]}" for line in said[-_QUOTED_LOG_LINES:])
        return MachineError(f"{cause}. {next_step}{quoted}")


@contextmanager
def open_workshop(environment: Environment, progress: Progress) -> Iterator[Workshop]:
    environment.folder.mkdir(parents=True, exist_ok=True)
    with environment.lock.open("a") as lock:
        _wait_for(lock, f"Waiting for another kvscope to install {environment.title}", progress)
        with (
            environment.log.open("a") as log,
            subprocess.Popen(
                _WATCHDOG, stdin=subprocess.PIPE, process_group=0, pass_fds=[lock.fileno()]
            ) as watchdog,
        ):
            yield Workshop(environment, progress, log, watchdog.pid)


def _wait_for(lock: IO[str], message: str, progress: Progress) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        progress(message)
        fcntl.flock(lock, fcntl.LOCK_EX)
