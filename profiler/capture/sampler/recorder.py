"""Writes readings in the format that profiler.core.samples describes and reads."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from profiler.capture.sampler.source import STALL_S, Readings
from profiler.core.samples import FAILED_READ, TIME_COLUMN

# A row is stored this often even if nothing changes, so that a killed sampler loses little.
_HEARTBEAT_S = 1.0
_TIME_STEP_S = 1e-6


class Recorder:
    """One thread adds readings and another flushes them, so a slow disk delays no reading."""

    def __init__(self, path: Path, ids: Sequence[str], origin: float) -> None:
        self.error: str | None = None
        self._path = path
        self._origin = origin
        self._rows = deque([",".join([TIME_COLUMN, *ids]) + "\n"])
        self._mode = "w"
        self._stored: Readings | None = None
        self._stored_at = 0.0
        self._latest_at = 0.0

    def add(self, now: float, readings: Readings) -> None:
        if self._stored is not None and now - self._latest_at > STALL_S:
            unknown: Readings = [None] * len(readings)
            self._add(self._latest_at + _TIME_STEP_S, unknown)
            self._add(now - _TIME_STEP_S, unknown)
        self._add(now, readings)

    def end_stretch(self) -> None:
        """Store the latest reading, if it was passed over for being no change."""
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

    def _add(self, now: float, readings: Readings) -> None:
        if readings != self._stored:
            self.end_stretch()
            self._store(now, readings)
        elif now - self._stored_at >= _HEARTBEAT_S:
            self._store(now, readings)
        self._latest_at = now

    def _store(self, now: float, readings: Readings) -> None:
        above = self._stored or [-1] * len(readings)
        cells = [
            "" if used == before else FAILED_READ if used is None else str(used)
            for used, before in zip(readings, above, strict=True)
        ]
        self._rows.append(f"{now - self._origin:.6f},{','.join(cells)}\n")
        self._stored, self._stored_at = readings, now
