"""GPU memory through NVML: use at every tick, and each device's processes once a second."""

from collections.abc import Sequence
from contextlib import suppress

import pynvml

from profiler.capture.sampler.gauge import MOST_IDLE_BYTES, MemoryGauge
from profiler.capture.sampler.source import Findings, Readings
from profiler.capture.sampler.tenants import Tenants
from profiler.core.units import format_bytes

_SLOW_PERIOD_S = 1.0
_UNSUPPORTED = "NVML does not report this device's memory, as is usual where memory is unified."


class _Gpu:
    def __init__(self, uuid: str) -> None:
        self.gauge = MemoryGauge()
        self.failing = True
        self._uuid = uuid
        self._handle: object | None = None
        self._tenants = Tenants()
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
        self._tenants.note_baseline(compute + [p.pid for p in graphics if p.pid not in compute])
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

    def check_tenants(self, keeper_pid: int) -> None:
        if pids := self._list_compute_processes():
            self._tenants.note(pids, keeper_pid)

    def findings(self) -> Findings:
        strangers = self._tenants.most_strangers()
        return {
            "other_processes": strangers,
            "shared": bool(strangers or self._busy_baseline),
            "sharing_note": self._sharing_note(strangers),
            "errors": self._errors,
        }

    def _sharing_note(self, strangers: int | None) -> str | None:
        if strangers:
            who = "Another process" if strangers == 1 else f"{strangers} other processes"
            when = "before the server started" if self._tenants.at_baseline else "during the run"
            return f"{who} used this GPU {when}."
        if self._busy_baseline:
            return f"{format_bytes(self._busy_baseline)} was in use before the server started."
        if strangers == 0:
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
        self._tend_at: float | None = None
        self._start_error: str | None = None

    def take_baseline(self) -> Readings:
        self._start_nvml()
        return [gpu.take_baseline() for gpu in self._gpus]

    def read(self) -> Readings:
        return [gpu.read() for gpu in self._gpus]

    def tend(self, now: float, keeper_pid: int | None) -> None:
        """A process list takes milliseconds, so the devices take turns to keep the gaps short."""
        if self._tend_at is not None and now < self._tend_at:
            return
        just_started = self._tend_at is None
        self._tend_at = now + _SLOW_PERIOD_S / len(self._gpus)
        if just_started:
            return
        gpu = self._gpus[self._turn]
        if self._turn == 0 and all(each.failing for each in self._gpus):
            self._restart_nvml()
        elif not gpu.connected and not all(each.failing for each in self._gpus):
            gpu.connect()
        if keeper_pid is not None:
            gpu.check_tenants(keeper_pid)
        self._turn = (self._turn + 1) % len(self._gpus)

    def method(self) -> str:
        versions = sorted({f"v{gpu.gauge.version}" for gpu in self._gpus if gpu.gauge.version})
        return f"NVML memory info {' and '.join(versions)}".strip()

    def findings(self) -> list[Findings]:
        return [gpu.findings() for gpu in self._gpus]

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
