"""Memory samples: the file that holds them, and questions about a moment or a phase.

The file is a CSV with a `time_s` column and a column of bytes in use for each device. An empty cell
repeats the value above it, and `?` is a failed read. Of a stretch in which nothing changes only the
ends are sure to be stored, which is enough to answer every question as the full series would.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from profiler.core.errors import InputError
from profiler.core.files import LARGEST_LIST, read_whole

HOST = "host"
"""The id of the series that follows the server's process tree where there is no GPU."""
TIME_COLUMN = "time_s"
FAILED_READ = "?"


@dataclass(frozen=True)
class Series:
    """One device's readings in order of time: bytes in use, or None where a read failed."""

    times_s: Sequence[float]
    used_bytes: Sequence[int | None]

    def before(self, t: float) -> int | None:
        """The last reading taken at or before t; None if sampling had ended by then."""
        index = bisect_right(self.times_s, t) - 1
        return self.used_bytes[index] if index >= 0 and t <= self.times_s[-1] else None

    def after(self, t: float) -> int | None:
        """The first reading taken at or after t."""
        index = bisect_left(self.times_s, t)
        return self.used_bytes[index] if index < len(self.times_s) else None

    def peak(self, start: float = -math.inf, end: float = math.inf) -> int | None:
        """The highest reading from start to end, both included: a lower bound on the true peak."""
        stored = self.used_bytes[bisect_left(self.times_s, start) : bisect_right(self.times_s, end)]
        if not stored and start <= end and self.before(start) == self.after(end):
            return self.before(start)  # inside a flat stretch
        return max((used for used in stored if used is not None), default=None)


def read_samples(path: Path) -> dict[str, Series]:
    """Read each device's series by its id. A sampler that wrote nothing gives no series."""
    try:
        text = read_whole(path, 4 * LARGEST_LIST).decode(errors="replace").replace("\r\n", "\n")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    lines = text.split("\n")[:-1]  # what follows the last newline is a row that was cut short
    if not lines:
        return {}
    first_column, *ids = lines[0].split(",")
    if first_column != TIME_COLUMN:
        raise InputError(f"{path}:1: expected memory samples, which begin with '{TIME_COLUMN}'.")
    times_s: list[float] = []
    columns: list[list[int | None]] = [[] for _ in ids]
    for number, line in enumerate(lines[1:], start=2):
        time_s, *cells = line.split(",")
        try:
            times_s.append(float(time_s))
            for column, cell in zip(columns, cells, strict=True):
                column.append(None if cell == FAILED_READ else int(cell) if cell else column[-1])
        except (ValueError, IndexError):
            raise InputError(
                f"{path}:{number}: this row of samples is damaged. Restore the file or run again."
            ) from None
    return {name: Series(times_s, column) for name, column in zip(ids, columns, strict=True)}
