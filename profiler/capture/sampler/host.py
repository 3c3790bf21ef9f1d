"""Host memory: the resident memory of the server's processes, summed."""

import os
from contextlib import suppress

from profiler.capture.sampler.source import Findings, Readings
from profiler.capture.sampler.tree import ProcessTree

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_REFRESH_S = 0.1


class HostMemory:
    """Pages that processes share count once for each. Reading PSS would cost 1,000 times more."""

    def __init__(self) -> None:
        self._tree: ProcessTree | None = None
        self._refresh_at = 0.0
        self._members: dict[int, bool] = {}
        self._statm_files: dict[int, int] = {}

    def take_baseline(self) -> Readings:
        return [0]

    def read(self) -> Readings:
        pages = 0
        for descriptor in self._statm_files.values():
            with suppress(ProcessLookupError, FileNotFoundError):
                pages += int(os.pread(descriptor, 128, 0).split()[1])
        return [pages * _PAGE_BYTES]

    def tend(self, now: float, keeper_pid: int | None) -> None:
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

    def findings(self) -> list[Findings]:
        return [{}]

    def errors(self) -> list[str]:
        return []
