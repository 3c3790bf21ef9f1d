"""Tells the server's processes on a GPU from other people's, as far as NVML's lists allow.

In a container NVML may give the host's process ids, or no processes at all. So an id that appears
after the start counts as a stranger's only once NVML has listed one of the server's on that GPU.
"""

from collections.abc import Sequence
from pathlib import Path

from profiler.capture.sampler.tree import ProcessTree


class Tenants:
    def __init__(self) -> None:
        self.at_baseline = 0
        self._server_listed = False
        self._most_unmatched = 0
        self._is_ours: dict[int, bool] = {}

    def note_baseline(self, pids: Sequence[int]) -> None:
        self.at_baseline = len(pids)

    def note(self, pids: Sequence[int], keeper_pid: int) -> None:
        new = set(pids) - self._is_ours.keys()
        if new:
            tree = ProcessTree(keeper_pid).refresh()
            self._is_ours.update({pid: pid in tree for pid in new})
        # A brief process of ours may have ended since it was listed, so it has to be listed twice.
        in_doubt = {pid for pid in new if not Path(f"/proc/{pid}").exists()}
        unmatched = sum(not self._is_ours[pid] and pid not in in_doubt for pid in pids)
        self._most_unmatched = max(self._most_unmatched, unmatched)
        self._server_listed |= any(self._is_ours[pid] for pid in pids)

    def most_strangers(self) -> int | None:
        """The most seen at once; None if there were none at first and later ones cannot be told."""
        if self._server_listed:
            return max(self.at_baseline, self._most_unmatched)
        return self.at_baseline or None
