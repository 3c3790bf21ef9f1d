"""Host memory: finds the server's processes in /proc, and sums their resident memory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from profiler.capture.sampler import DeviceStatus, Sample

_PF_FORKNOEXEC = 0x40

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_REFRESH_S = 0.1


class _Stat(NamedTuple):
    parent: int
    is_fork: bool
    """It has not executed a program of its own."""


class ProcessTree:
    """The root must be a subreaper. No process then leaves the tree, so each is read only once."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._members: dict[int, bool] = {}
        self._outsiders: set[int] = set()

    def refresh(self) -> dict[int, bool]:
        """Return the root's descendants, each with whether it was a bare fork when first seen."""
        names = os.listdir("/proc")  # noqa: PTH208 (several times faster than iterdir)
        alive = {int(name) for name in names if name.isdigit()} - {self._root_pid}
        self._outsiders &= alive
        self._members = {pid: fork for pid, fork in self._members.items() if pid in alive}
        unplaced = {
            pid: stat
            for pid in sorted(alive - self._outsiders - self._members.keys())
            if (stat := _read_stat(pid))
        }
        # A process whose parent died meanwhile stays unplaced, and is read again next time.
        while placed := [pid for pid, stat in unplaced.items() if self._place(pid, stat)]:
            for pid in placed:
                del unplaced[pid]
        return dict(self._members)

    def _place(self, pid: int, stat: _Stat) -> bool:
        if stat.parent == self._root_pid or stat.parent in self._members:
            self._members[pid] = stat.is_fork
        elif stat.parent == 0 or stat.parent in self._outsiders:
            self._outsiders.add(pid)
        else:
            return False
        return True


def _read_stat(pid: int) -> _Stat | None:
    try:
        # The name comes first, in brackets, and may itself hold brackets and spaces.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return _Stat(int(fields[1]), bool(int(fields[6]) & _PF_FORKNOEXEC))
    except (OSError, IndexError):
        return None


class HostMemory:
    """Pages that processes share count once for each. Reading PSS would cost 1,000 times more."""

    def __init__(self) -> None:
        self._tree: ProcessTree | None = None
        self._refresh_at = 0.0
        self._members: dict[int, bool] = {}
        self._statm_files: dict[int, int] = {}

    def take_baseline(self) -> Sample:
        return [0]

    def read(self) -> Sample:
        pages = 0
        for descriptor in self._statm_files.values():
            with suppress(ProcessLookupError, FileNotFoundError):
                pages += int(os.pread(descriptor, 128, 0).split()[1])
        return [pages * _PAGE_BYTES]

    def refresh(self, now: float, keeper_pid: int | None) -> None:
        if keeper_pid is None or now < self._refresh_at:
            return
        self._refresh_at = now + _REFRESH_S
        self._tree = self._tree or ProcessTree(keeper_pid)
        seen_before, self._members = self._members, self._tree.refresh()
        for pid in self._statm_files.keys() - self._members.keys():
            os.close(self._statm_files.pop(pid))
        for pid in self._members.keys() - self._statm_files.keys():
            # Between fork and exec a child shows all of its parent's memory: a false peak.
            if pid in seen_before or not self._members[pid]:
                with suppress(ProcessLookupError, FileNotFoundError):
                    self._statm_files[pid] = os.open(f"/proc/{pid}/statm", os.O_RDONLY)

    def method(self) -> str:
        return "resident memory of the process tree"

    def device_status(self) -> list[DeviceStatus]:
        return [{}]

    def errors(self) -> list[str]:
        return []
