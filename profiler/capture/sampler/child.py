"""The sampler's own process.

One thread polls. The main thread talks to kvscope and writes the file, so it still reports and
exits when a call into the driver never returns. Standard input is a socket: a line with the
keeper's id, or an empty one, asks for a report at once, and its end asks for the last one.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from profiler.capture.sampler.recorder import Recorder
from profiler.capture.sampler.source import STALL_S, Readings, Report, Source
from profiler.core.samples import HOST

_CHANNEL = 0
_PERIOD_S = 0.01
_REPORT_PERIOD_S = 0.5


class _Poller(threading.Thread):
    def __init__(self, source: Source, recorder: Recorder) -> None:
        super().__init__(daemon=True)
        self.keeper_pid: int | None = None
        self.has_baseline = threading.Event()
        self._source = source
        self._recorder = recorder
        self._lock = threading.Lock()
        self._finishing = False
        self._baseline: Readings = []
        self._latest: Readings = []
        self._first_at = self._latest_at = self._largest_gap_s = 0.0
        self._intervals = 0
        self._crash: str | None = None

    def run(self) -> None:
        self._baseline = self._latest = self._source.take_baseline()
        self._first_at = self._latest_at = time.monotonic()
        self._recorder.add(self._first_at, self._baseline)
        self.has_baseline.set()
        try:
            self._poll()
        except Exception as error:
            self._crash = f"Sampling stopped early: {error!r}."

    def finish(self) -> None:
        self._finishing = True
        self.join(STALL_S)
        with self._lock:
            self._recorder.end_stretch()

    def report(self, final: bool) -> Report:
        with self._lock:
            latest, latest_at, intervals = self._latest, self._latest_at, self._intervals
        now = time.monotonic()
        largest_gap_s = max(self._largest_gap_s, now - latest_at)
        errors = [*self._source.errors(), self._recorder.error, self._crash]
        if largest_gap_s > STALL_S:
            errors.append(f"No reading came for {largest_gap_s:.1f} s.")
        return {
            "method": self._source.method(),
            "baseline": self._baseline,
            "latest": latest,
            "latest_at": latest_at,
            "findings": self._source.findings(),
            "rate_hz": round(intervals / (now - self._first_at), 1) if intervals else None,
            "largest_gap_s": round(largest_gap_s, 4) if intervals else None,
            "errors": [error for error in errors if error],
            "final": final,
        }

    def _poll(self) -> None:
        due = self._latest_at
        last_round = False
        while not last_round:
            now = time.monotonic()
            due = max(due + _PERIOD_S, now)  # missed ticks are dropped, not made up in a burst
            time.sleep(due - now)
            # One more round follows the request to finish, so the file covers that moment.
            last_round = self._finishing
            self._source.tend(due, self.keeper_pid)
            readings = self._source.read()
            if time.monotonic() - self._latest_at > STALL_S:
                readings = self._source.read()  # some may date from before the stall
            self._keep(time.monotonic(), readings)

    def _keep(self, now: float, readings: Readings) -> None:
        with self._lock:
            self._recorder.add(now, readings)
            self._largest_gap_s = max(self._largest_gap_s, now - self._latest_at)
            self._latest, self._latest_at = readings, now
            self._intervals += 1


def _open_source(uuids: list[str]) -> Source:
    """Each source is imported only if needed: the NVML binding takes longer than all the rest."""
    if uuids:
        from profiler.capture.sampler.gpu import GpuMemory

        return GpuMemory(uuids)
    from profiler.capture.sampler.host import HostMemory

    return HostMemory()


def _send(report: Report) -> None:
    with suppress(OSError):  # kvscope may be gone
        os.write(_CHANNEL, f"{json.dumps(report)}\n".encode())


def _serve(poller: _Poller, recorder: Recorder, owner_pid: int) -> None:
    # A forked copy of kvscope can hold the socket open after kvscope itself has died.
    while os.getppid() == owner_pid and poller.is_alive():
        ready = poller.has_baseline.wait(_REPORT_PERIOD_S)
        if ready:
            recorder.flush()
            _send(poller.report(final=False))
        if select.select([_CHANNEL], [], [], _REPORT_PERIOD_S if ready else 0)[0]:
            lines = os.read(_CHANNEL, 65536)
            if not lines:
                return
            for keeper_pid in lines.split():
                poller.keeper_pid = int(keeper_pid)


def main() -> None:
    # These are meant for kvscope, which decides when sampling ends. Slurm sends the last two.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    request = json.loads(sys.argv[1])
    recorder = Recorder(Path(request["path"]), request["uuids"] or [HOST], request["origin"])
    poller = _Poller(_open_source(request["uuids"]), recorder)
    poller.start()
    with suppress(ConnectionError):
        _serve(poller, recorder, request["owner_pid"])
    poller.finish()
    recorder.flush()
    if poller.has_baseline.is_set():
        _send(poller.report(final=True))
    os._exit(0)  # a normal exit could wait for a thread that is stuck in the driver
