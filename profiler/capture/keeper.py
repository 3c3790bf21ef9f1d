"""The keeper: a process between kvscope and a server, which stops the server when kvscope ends.

It runs as a script and imports nothing of ours. Its standard input is a socket to kvscope. One JSON
request arrives on it, and `started PID` or `failed REASON`, then `exited STATUS`, go back. Closing
the socket stops the server. The keeper's standard error becomes the server's output.

A Docker container belongs to the daemon and outlives its client, so the request may hold a command
that removes it. That runs last, however the server ended, and `left REASON` says that it failed.

It signals only children that it has not reaped, whose ids cannot have been reused.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_CHANNEL = 0
_OUTPUT = 2
_PR_SET_CHILD_SUBREAPER = 36
_OWNER_CHECK_S = 0.2
_ORPHAN_CHECK_S = 0.05
_REMOVAL_TIMEOUT_S = 100


class _Signals:
    """Notes the signals that arrive, and lets a wait end when one does."""

    def __init__(self) -> None:
        self.stop_asked = False
        self.skip_grace = False
        self._wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Slurm sends its USR warnings to every process of a job.
        for name in ("CHLD", "HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
            signal.signal(signal.Signals[f"SIG{name}"], self._note)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def _note(self, number: int, _frame: object) -> None:
        self.stop_asked |= number != signal.SIGCHLD
        self.skip_grace |= number == signal.SIGQUIT

    def wait(self, timeout_s: float, *descriptors: int) -> list[int]:
        """Sleep until a signal comes or a descriptor is readable, and return the readable ones."""
        readable = select.select([self._wakeup, *descriptors], [], [], timeout_s)[0]
        with suppress(BlockingIOError):
            os.read(self._wakeup, 4096)
        return readable


class _Tree:
    """The server, and the orphans that the kernel hands to us as its subreaper."""

    def __init__(self, command: list[str], env: dict[str, str], signals: _Signals) -> None:
        self._signals = signals
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            raise OSError(ctypes.get_errno(), "this kernel refuses PR_SET_CHILD_SUBREAPER")
        self.server = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=_OUTPUT,
            stderr=_OUTPUT,
            start_new_session=True,
        )

    def wait_for_the_end(self, owner_pid: int) -> None:
        # A forked copy of kvscope can hold the socket open after kvscope itself has died.
        while os.getppid() == owner_pid and not self._signals.stop_asked:
            if self._server_exited() or _CHANNEL in self._signals.wait(_OWNER_CHECK_S, _CHANNEL):
                return

    def terminate(self, grace_s: float) -> None:
        deadline = time.monotonic() + grace_s
        with suppress(OSError):
            os.killpg(self.server.pid, signal.SIGTERM)
        warned: set[int] = set()
        while self._reap() and not self._signals.skip_grace and time.monotonic() < deadline:
            for pid, group in _children().items():
                if group != self.server.pid and pid not in warned:
                    warned.add(pid)
                    _send(pid, signal.SIGTERM)
            self._signals.wait(_ORPHAN_CHECK_S)

    def kill(self) -> None:
        """Each death makes that process's children ours, so this works down the tree."""
        while self._reap():
            for pid in _children():
                _send(pid, signal.SIGKILL)
            self._signals.wait(_ORPHAN_CHECK_S)

    def _server_exited(self) -> bool:
        """Reap dead orphans but not the server, whose id must go on naming its group."""
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if dead.si_pid == self.server.pid:
                return True
            os.waitpid(dead.si_pid, 0)
        return False

    def _reap(self) -> bool:
        """Collect the dead, and return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.server.pid and self.server.returncode is None:
                self.server.returncode = os.waitstatus_to_exitcode(status)
                _report(f"exited {self.server.returncode}")


def _children() -> dict[int, int]:
    """Our direct children, each with its process group."""
    groups = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib slows the start)
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            _state, parent, group = stat.read().rpartition(b")")[2].split()[:3]
            if int(parent) == os.getpid():
                groups[int(name)] = int(group)
    return groups


def _send(pid: int, number: int) -> None:
    with suppress(PermissionError):  # a set-uid child, such as sudo
        os.kill(pid, number)


def remove_container(command: list[str], env: dict[str, str]) -> str | None:
    """Return the reason if the container may still be there."""
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_REMOVAL_TIMEOUT_S,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    error_text = " ".join(done.stderr.decode(errors="replace").split())
    if done.returncode == 0 or "no such container" in error_text.lower():
        return None
    return error_text or f"exit status {done.returncode}"


def _report(line: str) -> None:
    with suppress(OSError):  # kvscope may be gone
        os.write(_CHANNEL, f"{line}\n".encode(errors="replace"))


def main() -> None:
    signals = _Signals()
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return
    request = json.loads(line)
    try:
        tree = _Tree(request["command"], request["env"], signals)
    except (OSError, ValueError) as error:
        _report(f"failed {getattr(error, 'strerror', error)}")
        return
    try:
        _report(f"started {tree.server.pid}")
        tree.wait_for_the_end(request["owner_pid"])
        tree.terminate(request["grace_s"])
    finally:
        tree.kill()
        if request["removal"] and (reason := remove_container(request["removal"], request["env"])):
            _report(f"left {reason}")


if __name__ == "__main__":
    main()
