"""Hands out GPUs so that no two runs share a card, in this kvscope or in another on the host."""

import fcntl
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profiler.capture.devices import memory_in_use, processes_on
from profiler.capture.sampler.gpu import MOST_IDLE_BYTES
from profiler.core.machine import Device


@dataclass(frozen=True)
class Lease:
    devices: tuple[Device, ...] = ()
    locks: tuple[int, ...] = ()
    """Open files. The keeper holds them too, so a card stays taken until its server is gone."""


class GpuPool:
    """Not thread-safe."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._leased: set[Device] = set()

    def acquire(self, like: Sequence[Device]) -> Lease | None:
        """GPUs of the same kinds as `like`, or None if the run has to wait.

        A GPU that another process uses is leased only if there are too few idle ones.
        """
        kinds = [each.name for each in like]
        matching = [each for each in self._devices if each.name in kinds]
        free = [each for each in matching if each not in self._leased]
        if not self._pick(free, kinds):
            return None
        locks = {each: lock for each in free if (lock := _lock(each)) is not None}
        busy = _in_use(list(locks)) if len(matching) > len(like) else []
        idle = [each for each in locks if each not in busy]
        chosen = self._pick(idle, kinds)
        if not chosen and not self._pick([each for each in matching if each not in busy], kinds):
            chosen = self._pick([*idle, *busy], kinds)
        for device in locks.keys() - set(chosen):
            os.close(locks[device])
        self._leased |= set(chosen)
        return Lease(chosen, tuple(map(locks.__getitem__, chosen))) if chosen else None

    def release(self, lease: Lease) -> None:
        self._leased -= set(lease.devices)
        for lock in lease.locks:
            os.close(lock)

    def _pick(self, offered: Sequence[Device], kinds: Sequence[str]) -> tuple[Device, ...]:
        """An aligned block if there is one, since neighbouring cards have the fastest links."""
        count = len(kinds)
        for start in range(0, len(self._devices), count) if count > 1 else ():
            block = tuple(self._devices[start : start + count])
            if set(block) <= set(offered) and [each.name for each in block] == kinds:
                return block
        left, chosen = list(offered), []
        for kind in kinds:
            if (device := next((each for each in left if each.name == kind), None)) is None:
                return ()
            left.remove(device)
            chosen.append(device)
        return tuple(chosen)


def _lock(device: Device) -> int | None:
    """None if another kvscope has the GPU. If locking is impossible, the file is unlocked."""
    path = Path(tempfile.gettempdir(), f"kvscope-{device.uuid.replace('/', '-')}.lock")
    with suppress(OSError):  # the file may be another user's, which can still be locked
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
    try:
        lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return os.open(os.devnull, os.O_RDONLY)
    with suppress(OSError):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
    return lock


def _in_use(devices: Sequence[Device]) -> list[Device]:
    used, processes = memory_in_use(devices), processes_on(devices)
    return [
        each
        for each in devices
        if processes[each.uuid]
        or (used[each.uuid] or 0) > MOST_IDLE_BYTES[1 if each.reserved_bytes is None else 2]
    ]
