"""Follows the descendants of a process through /proc, cheaply enough to ask ten times a second."""

import os
from pathlib import Path
from typing import NamedTuple

_PF_FORKNOEXEC = 0x40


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
