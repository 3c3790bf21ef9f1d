"""Copies a server's output to a file, without its secrets, and times its phases."""

import codecs
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from profiler.core.figures import Phase
from profiler.core.redaction import Redactor
from profiler.core.units import MIB, format_bytes
from profiler.engines.base.reading import LogReader

LOG_LIMIT_BYTES = 64 * MIB
"""Beyond this only the lines that say something about memory are kept, up to as much again."""

_LONGEST_LINE = MIB
_DOCKERS_WORDS = "port is already allocated"
_LINE_ENDS = {"\r": "\n", "it/s]": "it/s]\n", "s/it]": "s/it]\n"}
"""A progress bar is drawn after a carriage return and ends with no line break at all."""


class LogPump:
    def __init__(
        self,
        output: BinaryIO,
        path: Path,
        reader: LogReader,
        redactor: Redactor,
        on_phase: Callable[[Phase], None],
    ) -> None:
        self._output = output
        self._reader = reader
        self._redactor = redactor
        self._on_phase = on_phase
        self._file = path.open("w", encoding="utf-8", buffering=1)
        self._written = 0
        self.write_error: OSError | None = None
        self.port_was_taken = False
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait for the last lines of a server that has stopped."""
        self._thread.join(timeout=10)

    @property
    def truncation(self) -> str | None:
        if self._written < LOG_LIMIT_BYTES:
            return None
        return f"After {format_bytes(LOG_LIMIT_BYTES)} of log, only lines about memory were kept."

    def _pump(self) -> None:
        for line in self._lines():
            phase = self._reader.phase
            is_informative = self._reader.feed(line)
            if self._reader.phase is not phase:
                self._on_phase(self._reader.phase)
            self.port_was_taken |= "ddress already in use" in line or _DOCKERS_WORDS in line
            if self._written < LOG_LIMIT_BYTES * (2 if is_informative else 1):
                self._write(line)
        self._output.close()
        with suppress(OSError):  # every line was flushed, so `_write` has seen any error
            self._file.close()

    def _write(self, line: str) -> None:
        try:
            self._written += self._file.write(self._redactor.text(line) + "\n")
        except OSError as error:  # keep reading, or the server blocks on a full pipe
            self.write_error = error

    def _lines(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        rest = ""
        while chunk := self._output.read(65536):
            text = rest + decoder.decode(chunk)
            for end, with_break in _LINE_ENDS.items():
                text = text.replace(end, with_break)
            *lines, rest = text.split("\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], ""
            yield from filter(None, lines)
        if rest:
            yield rest
