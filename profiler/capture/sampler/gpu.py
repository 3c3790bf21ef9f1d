"""GPU memory through NVML: its use at every tick, and each GPU's processes once a second."""

from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_uint64
from pathlib import Path
from typing import Any

import pynvml

from profiler.capture.sampler import DeviceStatus, Sample
from profiler.capture.sampler.host import ProcessTree
from profiler.core.units import MIB, format_bytes

MOST_IDLE_BYTES = {2: 256 * MIB, 1: 1536 * MIB}
"""By version of the interface. An idle A100 reads 8 MB in v2 and 912 MB in v1."""

_SLOW_PERIOD_S = 1.0
_UNSUPPORTED = "NVML does not report this device's memory, as is usual where memory is unified."


class MemoryGauge:
    """Reads one GPU's memory through version 2 of NVML's interface, or else version 1.

    It keeps to the version that first answers, since v1's `used` includes reserved memory.
    """

    def __init__(self) -> None:
        self.version: int | None = None
        self._query: Any = None
        answer = pynvml.c_nvmlMemory_v2_t(version=pynvml.nvmlMemory_v2)
        self._answer = byref(answer)
        self._used = c_uint64.from_buffer(answer, pynvml.c_nvmlMemory_v2_t.used.offset)

    def used_bytes(self, handle: object) -> int:
        """The polling path. The binding's own wrapper builds a new structure for each call."""
        if self.version != 2:
            return int(self.read(handle).used)
        if self._query is None:
            self._query = pynvml.nvmlLib.nvmlDeviceGetMemoryInfo_v2
        if code := self._query(handle, self._answer):
            raise pynvml.NVMLError(code)
        return self._used.value

    def read(self, handle: object) -> Any:
        """Return NVML's memory structure, or raise NVMLError."""
        if self.version == 2:
            return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        if self.version == 1:
            return pynvml.nvmlDeviceGetMemoryInfo(handle)
        try:
            memory, version = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2), 2
        except pynvml.NVMLError:  # drivers before R510, and WSL
            memory, version = pynvml.nvmlDeviceGetMemoryInfo(handle), 1
        if not memory.total:  # how some unified-memory systems say that they cannot answer
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self.version = version
        return memory


class _GpuProcesses:
    """Tells the server's processes on a GPU from other processes, as far as NVML allows.

    In a container NVML may give the host's process ids, or none. So a new id counts as another
    process only once NVML has listed one of the server's processes on that GPU.
    """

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
        ended = {pid for pid in new if not Path(f"/proc/{pid}").exists()}
        unmatched = sum(not self._is_ours[pid] and pid not in ended for pid in pids)
        self._most_unmatched = max(self._most_unmatched, unmatched)
        self._server_listed |= any(self._is_ours[pid] for pid in pids)

    def most_other_processes(self) -> int | None:
        """The most seen at once; None if there were none at first and later ones cannot be told."""
        if self._server_listed:
            return max(self.at_baseline, self._most_unmatched)
        return self.at_baseline or None


class _Gpu:
    def __init__(self, uuid: str) -> None:
        self.gauge = MemoryGauge()
        self.failing = True
        self._uuid = uuid
        self._handle: object | None = None
        self._processes = _GpuProcesses()
        self._busy_baseline: int | None = None
        self._list_error: str | None = None
        self._errors: tuple[str, ...] = ()

    @property
    def connected(self) -> bool:
        return self._handle is not None

    def connect(self) -> None:
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except pynvml.NVMLError as error:
            self._note_error(f"NVML cannot open this device: {error}.")

    def disconnect(self) -> None:
        self._handle = None

    def take_baseline(self) -> int | None:
        # Graphics processes are listed only now, since that call stalls the GPU's other users.
        compute = self._list_compute_processes() or []
        graphics = []
        if self.connected:
            with suppress(pynvml.NVMLError):
                graphics = pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle)
        self._processes.note_baseline(compute + [p.pid for p in graphics if p.pid not in compute])
        used = self.read()
        if used and self.gauge.version and used > MOST_IDLE_BYTES[self.gauge.version]:
            self._busy_baseline = used
        return used

    def read(self) -> int | None:
        if self._handle is None:
            return None
        try:
            used = self.gauge.used_bytes(self._handle)
        except pynvml.NVMLError as error:
            self.failing = error.value != pynvml.NVML_ERROR_NOT_SUPPORTED
            self._note_error(f"Reading memory failed: {error}." if self.failing else _UNSUPPORTED)
            return None
        self.failing = False
        return used

    def check_processes(self, keeper_pid: int) -> None:
        if pids := self._list_compute_processes():
            self._processes.note(pids, keeper_pid)

    def device_status(self) -> DeviceStatus:
        others = self._processes.most_other_processes()
        return {
            "other_processes": others,
            "shared": bool(others or self._busy_baseline),
            "sharing_note": self._sharing_note(others),
            "errors": self._errors,
        }

    def _sharing_note(self, others: int | None) -> str | None:
        if others:
            who = "Another process" if others == 1 else f"{others} other processes"
            when = "before the server started" if self._processes.at_baseline else "during the run"
            return f"{who} used this GPU {when}."
        if self._busy_baseline:
            return f"{format_bytes(self._busy_baseline)} was in use before the server started."
        if others == 0:
            return None
        if self._list_error:
            return f"Other users cannot be ruled out: NVML lists no processes ({self._list_error})."
        return (
            "Other users cannot be ruled out: NVML never listed a process of the server, "
            "as happens in containers."
        )

    def _list_compute_processes(self) -> list[int] | None:
        if not self.connected:
            return None
        try:
            return [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)]
        except pynvml.NVMLError as error:
            self._list_error = str(error)
            return None

    def _note_error(self, message: str) -> None:
        if message not in self._errors:
            self._errors += (message,)


class GpuMemory:
    def __init__(self, uuids: Sequence[str]) -> None:
        self._gpus = [_Gpu(uuid) for uuid in uuids]
        self._turn = 0
        self._refresh_at: float | None = None
        self._start_error: str | None = None

    def take_baseline(self) -> Sample:
        self._start_nvml()
        return [gpu.take_baseline() for gpu in self._gpus]

    def read(self) -> Sample:
        return [gpu.read() for gpu in self._gpus]

    def refresh(self, now: float, keeper_pid: int | None) -> None:
        """A process list takes milliseconds, so the devices take turns to keep the gaps short."""
        if self._refresh_at is not None and now < self._refresh_at:
            return
        just_started = self._refresh_at is None
        self._refresh_at = now + _SLOW_PERIOD_S / len(self._gpus)
        if just_started:
            return
        gpu = self._gpus[self._turn]
        if self._turn == 0 and all(each.failing for each in self._gpus):
            self._restart_nvml()
        elif not gpu.connected and not all(each.failing for each in self._gpus):
            gpu.connect()
        if keeper_pid is not None:
            gpu.check_processes(keeper_pid)
        self._turn = (self._turn + 1) % len(self._gpus)

    def method(self) -> str:
        versions = sorted({f"v{gpu.gauge.version}" for gpu in self._gpus if gpu.gauge.version})
        return f"NVML memory info {' and '.join(versions)}".strip()

    def device_status(self) -> list[DeviceStatus]:
        return [gpu.device_status() for gpu in self._gpus]

    def errors(self) -> list[str]:
        return [self._start_error] if self._start_error else []

    def _start_nvml(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self._start_error = f"NVML failed to start: {str(error).rstrip('.')}."
            return
        for gpu in self._gpus:
            gpu.connect()

    def _restart_nvml(self) -> None:
        for gpu in self._gpus:
            gpu.disconnect()
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
        self._start_nvml()
