"""A server whose whole process tree ends when we say so, or when kvscope dies."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self, cast

import psutil

from profiler.capture import keeper
from profiler.capture.sampler.host import ProcessTree
from profiler.core.errors import MachineError

# Unpinning hundreds of gigabytes takes a killed process a long time.
_KILL_TIMEOUT_S = 120.0
_TCP_LISTEN = "0A"


class KeptProcess:
    """Starts a command under a keeper (see keeper.py). Leaving the context stops the whole tree."""

    pid: int
    keeper_pid: int
    """Every process of the server descends from it, orphans too."""
    output: BinaryIO
    """The tree's stdout and stderr. It ends once the tree is gone, and its reader closes it."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        grace_s: float,
        removal: Sequence[str] = (),
        locks: Sequence[int] = (),
    ) -> None:
        """`removal` is the command that removes a container which `command` makes.

        `locks` are open files that stay open for as long as the tree lives.
        """
        if sys.platform != "linux":
            raise MachineError(
                "Starting a server needs Linux. Run the scenario on a Linux host or in WSL2."
            )
        self._grace_s = grace_s
        self._env = dict(env)
        self._removal = list(removal)
        self._removal_failure: str | None = None
        self._status: int | None = None
        self._gone = threading.Event()
        self._start_keeper(locks)
        self._reports = self._channel.makefile(encoding="utf-8")
        try:
            self.pid = self._start_server(command)
        except BaseException:
            self._ask_to_stop()
            self._keeper.wait()
            for stream in (self._reports, self._channel, self.output):
                stream.close()
            raise
        threading.Thread(target=self._follow_keeper, name="keeper", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def poll(self) -> int | None:
        """The server's exit status, negative for a signal; None while it runs."""
        return self._status

    def stop(self) -> None:
        """Send TERM, allow the grace period, send KILL, and return once the tree is gone.

        An interruption skips the rest of the grace period, and is raised when the tree is gone.
        """
        try:
            self._ask_to_stop()
            gone = self._gone.wait(self._grace_s + _KILL_TIMEOUT_S)
        except BaseException:
            self._keeper.send_signal(signal.SIGQUIT)
            self._gone.wait(_KILL_TIMEOUT_S)
            raise
        if not gone:
            left = ", ".join(map(str, sorted(ProcessTree(self.keeper_pid).refresh())))
            raise MachineError(
                f"The server's processes ({left}) outlived SIGKILL, which usually means that they "
                "are stuck in the GPU driver or on a network disk. Check `dmesg` and `nvidia-smi`."
            )
        self._channel.close()
        if self._removal_failure:
            raise MachineError(
                f"The container may still be running: {self._removal_failure.rstrip('.')}. "
                f"Remove it with: {shlex.join(self._removal)}"
            )

    def listens_on(self, port: int) -> bool | None:
        """Whether a process of this tree listens on the TCP port; None if that cannot be told."""
        listeners = _listening_sockets(port)
        if listeners is None:
            return None
        if not listeners or self._gone.is_set():
            return False
        held = [_open_files(pid) for pid in ProcessTree(self.keeper_pid).refresh()]
        if any(files and files & listeners for files in held):
            return True
        return None if None in held else False

    def shares_port(self, port: int) -> bool:
        """With SO_REUSEPORT, which vLLM sets, two servers listen and either may answer."""
        listeners = _listening_sockets(port) or set()
        if len(listeners) < 2:
            return False
        held = [_open_files(pid) or set() for pid in ProcessTree(self.keeper_pid).refresh()]
        return set() < listeners & set().union(*held) < listeners

    def _start_keeper(self, locks: Sequence[int]) -> None:
        self._channel, keepers_end = socket.socketpair()
        try:
            # The server's environment is sent in the request, so it cannot disturb the keeper.
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__],
                stdin=keepers_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=locks,
                start_new_session=True,
            )
        except OSError as error:
            self._channel.close()
            raise MachineError(f"Cannot start a process: {error}.") from error
        finally:
            keepers_end.close()
        self.keeper_pid = self._keeper.pid
        self.output = cast(BinaryIO, self._keeper.stdout)

    def _start_server(self, command: Sequence[str]) -> int:
        request = {
            "command": [os.fspath(word) for word in command],
            "env": self._env,
            "removal": self._removal,
            "grace_s": self._grace_s,
            "owner_pid": os.getpid(),
        }
        answer = ""
        with suppress(OSError):
            self._channel.sendall(f"{json.dumps(request)}\n".encode(), socket.MSG_NOSIGNAL)
            answer = self._reports.readline()
        status, _, detail = answer.strip().partition(" ")
        if status == "started":
            return int(detail)
        raise MachineError(
            f"Cannot run {command[0]}: {detail or 'the process that starts it died'}. "
            "Check that the command exists and is executable."
        )

    def _ask_to_stop(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def _follow_keeper(self) -> None:
        server = None
        with suppress(psutil.Error):
            server = psutil.Process(self.pid)
        with suppress(OSError), self._reports:
            for line in self._reports:
                word, _, detail = line.strip().partition(" ")
                if word == "exited":
                    self._status = int(detail)
                else:
                    self._removal_failure = detail
        was_killed = self._keeper.wait() != 0
        if self._status is None:
            if server:
                _kill_descendants(server)
            self._status = -signal.SIGKILL.value
        if was_killed and self._removal:
            self._removal_failure = keeper.remove_container(self._removal, self._env)
        self._gone.set()


def _kill_descendants(server: psutil.Process) -> None:
    """Without the keeper, the server's orphans can no longer be told from other processes."""
    with suppress(psutil.Error):
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()  # psutil first checks that the id has not been reused


def _listening_sockets(port: int) -> set[str] | None:
    """The sockets that listen on a port, named as /proc/PID/fd names them."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows += Path("/proc/net", table).read_text().splitlines()
    if not rows:
        return None
    return {
        f"socket:[{fields[9]}]"
        for fields in map(str.split, rows)
        if fields[3] == _TCP_LISTEN and fields[1].endswith(f":{port:04X}")
    }


def _open_files(pid: int) -> set[str] | None:
    """None if the process may not be inspected."""
    files = set()
    try:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                files.add(str(descriptor.readlink()))
    except (FileNotFoundError, ProcessLookupError):
        return set()
    except OSError:
        return None
    return files
