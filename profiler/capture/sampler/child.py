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
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from profiler.capture.sampler import STALL_S, Report, Sample, Source
from profiler.core.samples import FAILED_READ, HOST, TIME_COLUMN

_CHANNEL = 0
_PERIOD_S = 0.01
_REPORT_PERIOD_S = 0.5

# A row is stored this often even if nothing changes, so that a killed sampler loses little.
_HEARTBEAT_S = 1.0
_TIME_STEP_S = 1e-6


class Recorder:
    """One thread adds samples and another flushes them, so a slow disk delays no reading."""

    def __init__(self, path: Path, ids: Sequence[str], origin: float) -> None:
        self.error: str | None = None
        self._path = path
        self._origin = origin
        self._rows = deque([",".join([TIME_COLUMN, *ids]) + "\n"])
        self._mode = "w"
        self._stored: Sample | None = None
        self._stored_at = 0.0
        self._latest_at = 0.0

    def add(self, now: float, sample: Sample) -> None:
        if self._stored is not None and now - self._latest_at > STALL_S:
            unknown: Sample = [None] * len(sample)
            self._add(self._latest_at + _TIME_STEP_S, unknown)
            self._add(now - _TIME_STEP_S, unknown)
        self._add(now, sample)

    def store_latest(self) -> None:
        """Store the latest reading, if it was skipped because nothing had changed."""
        if self._stored is not None and self._stored_at < self._latest_at:
            self._store(self._latest_at, self._stored)

    def flush(self) -> None:
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        # After a failed write, more rows would turn a cut last line into a damaged file.
        if not rows or self.error:
            return
        try:
            with self._path.open(self._mode, encoding="utf-8") as file:
                file.write("".join(rows))
        except OSError as error:
            self.error = (
                f"Cannot write {self._path.name}: {error.strerror}. Later samples are lost."
            )
        self._mode = "a"

    def _add(self, now: float, sample: Sample) -> None:
        if sample != self._stored:
            self.store_latest()
            self._store(now, sample)
        elif now - self._stored_at >= _HEARTBEAT_S:
            self._store(now, sample)
        self._latest_at = now

    def _store(self, now: float, sample: Sample) -> None:
        above = self._stored or [-1] * len(sample)
        cells = [
            "" if used == before else FAILED_READ if used is None else str(used)
            for used, before in zip(sample, above, strict=True)
        ]
        self._rows.append(f"{now - self._origin:.6f},{','.join(cells)}\n")
        self._stored, self._stored_at = sample, now


class _Poller(threading.Thread):
    def __init__(self, source: Source, recorder: Recorder) -> None:
        super().__init__(daemon=True)
        self.keeper_pid: int | None = None
        self.has_baseline = threading.Event()
        self._source = source
        self._recorder = recorder
        self._lock = threading.Lock()
        self._finishing = False
        self._baseline: Sample = []
        self._latest: Sample = []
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
            self._recorder.store_latest()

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
            "device_status": self._source.device_status(),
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
            self._source.refresh(due, self.keeper_pid)
            sample = self._source.read()
            if time.monotonic() - self._latest_at > STALL_S:
                sample = self._source.read()  # some may date from before the stall
            self._keep(time.monotonic(), sample)

    def _keep(self, now: float, sample: Sample) -> None:
        with self._lock:
            self._recorder.add(now, sample)
            self._largest_gap_s = max(self._largest_gap_s, now - self._latest_at)
            self._latest, self._latest_at = sample, now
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
