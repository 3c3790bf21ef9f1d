"""Stand-in GPUs behind the real nvidia-ml-py binding, for machines that have none.

    nvml = StandInNvml.create(tmp_path, count=2)
    nvml.devices[0].set_used(2**30)
    subprocess.run(command, env=os.environ | nvml.env)

The loader reads LD_LIBRARY_PATH only as a process starts, so only children see the library. A child
reaches the same state through `StandInNvml.from_env()`. Only the standard library is used here.
"""

import atexit
import ctypes
import enum
import fcntl
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

STATE_VARIABLE = "STAND_IN_NVML_STATE"
_MIB = 2**20


class Error(enum.IntEnum):
    """NVML's return codes."""

    NONE = 0
    UNINITIALIZED = 1
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    VERSION_MISMATCH = 18
    UNKNOWN = 999


def _words(names: str) -> list[tuple[str, type[ctypes.c_uint64]]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


class _Process(ctypes.Structure):
    _fields_ = _words("listed_pid owner_pid bytes graphics")


class _Device(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_char * 96),
        ("name", ctypes.c_char * 96),
        *_words("total reserved used capability_major capability_minor mig_enabled mig_parent"),
        *_words("open_error query_error v2_error list_error hung lists_served"),
        ("processes", _Process * 32),
    )


class _State(ctypes.Structure):
    _fields_ = (*_words("init_error count"), ("devices", _Device * 16))


@functools.cache
def build_library() -> Path:
    """Compile the library once per process and return its folder. With no compiler, skip."""
    compiler = shutil.which("gcc") or shutil.which("cc")
    if compiler is None:
        from unittest import SkipTest

        raise SkipTest("the stand-in NVML library needs a C compiler")
    folder = Path(tempfile.mkdtemp(prefix="stand-in-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source, library = Path(__file__).with_name("stand_in.c"), folder / "libnvidia-ml.so.1"
    subprocess.run([compiler, "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    return folder


def _is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


class StandInDevice:
    """One GPU or MIG instance. Every process that reads it sees a change at once."""

    def __init__(self, state: _Device, path: Path) -> None:
        self._state = state
        self._path = path
        self.uuid: str = state.uuid.decode()
        self.name: str = state.name.decode()
        self.total_bytes: int = state.total
        self.reserved_bytes: int = state.reserved

    @property
    def used_bytes(self) -> int:
        """What NVML's v2 interface reports."""
        owned = [p.bytes for p in self._state.processes if p.owner_pid and _is_alive(p.owner_pid)]
        return int(self._state.used + sum(owned))

    @property
    def lists_served(self) -> int:
        """How many process lists have been read, so that a test can wait for the next."""
        return int(self._state.lists_served)

    def set_used(self, size_bytes: int) -> None:
        """Set the memory that belongs to no process, and so is never freed by itself."""
        self._state.used = size_bytes

    def add_used(self, size_bytes: int) -> None:
        with self._locked():
            self._state.used += size_bytes

    def allocate(
        self, size_bytes: int, *, pid: int | None = None, listed_as: int | None = None
    ) -> None:
        """Give memory to this process or to `pid`; a negative size frees some.

        As on a real GPU the process is listed, and its memory is freed however it ends. To imitate
        a container, give the host's id for it as `listed_as`, or 0 to leave it out of the list.
        """
        pid = pid or os.getpid()
        with self._locked():
            entry = next((p for p in self._state.processes if p.owner_pid == pid), None)
            if entry is None:
                entry = self._free_entry()
                entry.owner_pid = pid
                entry.listed_pid = pid if listed_as is None else listed_as
            entry.bytes += size_bytes

    def set_processes(self, bytes_by_pid: Mapping[int, int], *, graphics: bool = False) -> None:
        """List these processes beside those that allocate. The memory in use does not change."""
        with self._locked():
            for entry in self._state.processes:
                if not entry.owner_pid and entry.graphics == graphics:
                    entry.listed_pid = 0
            for pid, size_bytes in bytes_by_pid.items():
                entry = self._free_entry()
                entry.bytes, entry.graphics, entry.listed_pid = size_bytes, graphics, pid

    def set_error(self, error: Error) -> None:
        """Fail every query of memory or processes, until this is given `Error.NONE`."""
        self._state.query_error = error

    def set_open_error(self, error: Error) -> None:
        self._state.open_error = error

    def set_v2_error(self, error: Error) -> None:
        """Fail only the v2 memory query, as old drivers and WSL do."""
        self._state.v2_error = error

    def set_list_error(self, error: Error) -> None:
        self._state.list_error = error

    def set_hung(self, hung: bool) -> None:
        """Make queries wait until this is set back."""
        self._state.hung = hung

    def _free_entry(self) -> _Process:
        entries: list[_Process] = self._state.processes[:]
        for entry in entries:
            if not (_is_alive(entry.owner_pid) if entry.owner_pid else entry.listed_pid):
                entry.listed_pid = entry.bytes = entry.owner_pid = entry.graphics = 0
                return entry
        raise RuntimeError("the stand-in GPU has no room for another process")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


class StandInNvml:
    """The state of one machine's GPUs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("r+b") as file:
            self._state = _State.from_buffer(mmap.mmap(file.fileno(), 0))
        self.devices = [StandInDevice(d, path) for d in self._state.devices[: self._state.count]]

    @classmethod
    def create(
        cls,
        folder: Path,
        count: int = 1,
        *,
        name: str = "NVIDIA H100 80GB HBM3",
        total_bytes: int = 81559 * _MIB,
        reserved_bytes: int = 480 * _MIB,
        capability: tuple[int, int] = (9, 0),
    ) -> Self:
        build_library()
        path = folder / "stand-in-nvml.state"
        path.write_bytes(bytes(ctypes.sizeof(_State)))
        nvml = cls(path)
        for _ in range(count):
            nvml._add("GPU", name, total_bytes, reserved_bytes, capability=capability)
        return nvml

    @classmethod
    def from_env(cls) -> Self | None:
        """Open the state that this process was started with, if there is one."""
        path = os.environ.get(STATE_VARIABLE)
        return cls(Path(path)) if path else None

    @property
    def env(self) -> dict[str, str]:
        """The variables that put a child process on these GPUs."""
        folders = [str(build_library()), os.environ.get("LD_LIBRARY_PATH")]
        return {STATE_VARIABLE: str(self._path), "LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def visible_devices(self) -> list[StandInDevice]:
        """The devices that CUDA_VISIBLE_DEVICES gives this process, by index or whole UUID."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return self.devices
        by_name = {str(index): device for index, device in enumerate(self.devices)}
        by_name |= {device.uuid: device for device in self.devices}
        return [by_name[entry] for entry in visible.split(",") if entry]

    def set_init_error(self, error: Error) -> None:
        self._state.init_error = error

    def split_into_mig(self, index: int, count: int) -> list[StandInDevice]:
        """Put a card in MIG mode, with this many instances of a seventh of its memory each."""
        card = self.devices[index]
        self._state.devices[index].mig_enabled = True
        name, size_bytes = f"{card.name} MIG 1g.10gb", card.total_bytes // 7
        return [self._add("MIG", name, size_bytes, 0, mig_parent=index + 1) for _ in range(count)]

    def _add(
        self,
        kind: str,
        name: str,
        total_bytes: int,
        reserved_bytes: int,
        *,
        capability: tuple[int, int] = (0, 0),
        mig_parent: int = 0,
    ) -> StandInDevice:
        position = self._state.count
        state = self._state.devices[position]
        machine = zlib.crc32(bytes(self._path))  # kvscope locks a card by its UUID, host-wide
        state.uuid = f"{kind}-{position:x}a1b2c3d-0000-4000-8000-{machine:012x}".encode()
        state.name = name.encode()
        state.total, state.reserved, state.mig_parent = total_bytes, reserved_bytes, mig_parent
        state.capability_major, state.capability_minor = capability
        self._state.count += 1
        self.devices.append(StandInDevice(state, self._path))
        return self.devices[-1]
