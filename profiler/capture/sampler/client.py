"""kvscope's side of the sampler: starts its process, follows its reports and sums them up."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from profiler.capture.sampler import STALL_S, Report
from profiler.core.machine import Device, SampledDevice, Sampling
from profiler.core.samples import HOST
from profiler.core.units import MIB

# Isolated from the working directory and PYTHON* variables, the child is told where to import from.
_BOOTSTRAP = (
    "import sys; sys.path += sys.argv[2:]; from profiler.capture.sampler.child import main; main()"
)
_EXIT_TIMEOUT_S = 5.0
_RELEASE_CHECK_S = 0.02
# The driver's own use drifts by a few megabytes. The smallest CUDA context is far larger.
_GPU_DRIFT_BYTES = 32 * MIB


class Sampler:
    """Samples the devices, or with none the server's host memory, into a file at 100 Hz.

    Nothing that goes wrong with sampling is raised; it is reported in the summary. Stored times are
    time.monotonic() less `origin`. NVML can take many seconds to start where GPUs are not kept in
    persistence mode, and after `start_timeout_s` the run goes on without a baseline.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        path: Path,
        origin: float = 0.0,
        *,
        start_timeout_s: float = 30.0,
    ) -> None:
        self._uuids = [device.uuid for device in devices]
        self._ids = self._uuids or [HOST]
        self._path = path
        self._origin = origin
        self._start_timeout_s = start_timeout_s
        self._process: subprocess.Popen[bytes] | None = None
        self._changed = threading.Condition()
        self._report: Report | None = None
        self._ended = False
        self.is_watching = False
        self._last_error_line = ""
        self._released: list[bool | None] = [None] * len(self._ids)
        self._errors: list[str] = []

    @property
    def pid(self) -> int | None:
        """The id of the sampling process, while there is one."""
        return self._process.pid if self._process else None

    def __enter__(self) -> Self:
        try:
            self._start()
            with self._changed:
                self._changed.wait_for(lambda: self._report or self._ended, self._start_timeout_s)
                timed_out = not (self._report or self._ended)
        except OSError as error:
            self._errors.append(f"The sampler could not be started: {error}.")
            return self
        except BaseException:
            self._discard_process()
            raise
        if timed_out:
            # A baseline that came later could include the server's own memory.
            self._errors.append(
                f"Nothing was sampled: no baseline came within {self._start_timeout_s:g} s."
            )
            self._discard_process()
            self._report = None
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._process is None:
            return
        try:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)
            self._listener.join(_EXIT_TIMEOUT_S)
            cause = self._last_error_line or (
                "it was killed" if self._ended else "it stopped answering"
            )
        finally:
            self._discard_process()
        if not (self._report and self._report["final"]):
            self._errors.append(f"The sampler ended early: {cause}.")

    def watch(self, keeper_pid: int) -> None:
        """Name the keeper, or a container's init, whose descendants are the server."""
        self.is_watching = True
        self._send(f"{keeper_pid}\n")

    def give_up_on_server(self, reason: str) -> None:
        """A GPU can be sampled without knowing the server's processes, but the host cannot."""
        if not self._uuids:
            self._errors.append(f"Nothing was sampled: {reason}.")
            self._discard_process()
            self._report = None

    def latest_bytes(self) -> int | None:
        """Use above the baseline on the fullest device, up to a quarter of a second ago."""
        report = self._report
        if report is None or time.monotonic() - report["latest_at"] > STALL_S:
            return None
        known = [max(0, above) for above in _above_baseline(report) if above is not None]
        return max(known, default=None)

    def wait_for_release(self, timeout_s: float) -> None:
        """Wait until use is back at the baseline, which on a GPU lags the server's exit."""
        if self._process is None:
            return
        asked_at = time.monotonic()
        allowed_bytes = _GPU_DRIFT_BYTES if self._uuids else 0
        while not self._ended:
            self._send("\n")
            time.sleep(_RELEASE_CHECK_S)
            report = self._report
            fresh = report is not None and report["latest_at"] >= asked_at
            if report and fresh:
                self._released = [
                    None if above is None else above <= allowed_bytes
                    for above in _above_baseline(report)
                ]
                if False not in self._released:
                    return
            # However short the timeout, there is time for one reading.
            if time.monotonic() - asked_at >= (timeout_s if fresh else max(timeout_s, STALL_S)):
                return

    def summary(self) -> Sampling:
        """What sampling found. It is complete once the context has been left."""
        report = self._report
        if report is None:
            return Sampling(
                kind="nvml" if self._uuids else "host",
                method="none",
                devices=tuple(SampledDevice(id=name, baseline_bytes=None) for name in self._ids),
                errors=tuple(self._errors),
            )
        columns = zip(
            self._ids, report["baseline"], self._released, report["device_status"], strict=True
        )
        return Sampling(
            kind="nvml" if self._uuids else "host",
            method=report["method"],
            devices=tuple(
                SampledDevice(id=name, baseline_bytes=baseline, released=released, **device_status)
                for name, baseline, released, device_status in columns
            ),
            rate_hz=report["rate_hz"],
            largest_gap_s=report["largest_gap_s"],
            errors=(*report["errors"], *self._errors),
        )

    def _start(self) -> None:
        request = {
            "uuids": self._uuids,
            "path": str(self._path.absolute()),
            "origin": self._origin,
            "owner_pid": os.getpid(),
        }
        command = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, json.dumps(request)]
        channel, childs_end = socket.socketpair()
        with childs_end:
            process = subprocess.Popen(
                [*command, *_import_roots("profiler", "pynvml")],
                stdin=childs_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=childs_end.fileno(),
                start_new_session=True,
            )
        self._channel = channel
        self._listener = threading.Thread(target=self._listen, name="sampler", daemon=True)
        self._listener.start()
        self._process = process

    def _listen(self) -> None:
        """Keep the newest report. Any other line is from the child's standard error."""
        with suppress(OSError), self._channel.makefile(errors="replace") as lines:
            for line in lines:
                with self._changed:
                    if line.startswith("{"):
                        with suppress(ValueError):  # cut short by the child's death
                            self._report = json.loads(line)
                    else:
                        self._last_error_line = line.strip()
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _send(self, line: str) -> None:
        if self._process:
            with suppress(OSError):
                self._channel.send(line.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _discard_process(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # one stuck in the driver outlives SIGKILL
            process.wait(_EXIT_TIMEOUT_S)


def _above_baseline(report: Report) -> list[int | None]:
    return [
        None if used is None or baseline is None else used - baseline
        for used, baseline in zip(report["latest"], report["baseline"], strict=True)
    ]


def _import_roots(*modules: str) -> list[str]:
    """The folders from which this process imports the top-level modules."""
    roots = []
    for spec in map(find_spec, modules):
        if spec and spec.origin:
            roots.append(str(Path(spec.origin).parents[1 if spec.parent else 0]))
    return roots
