"""Finds logs, and reads each as blocks of whole lines."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from profiler.core.errors import InputError
from profiler.core.files import STDIN
from profiler.core.units import MIB
from profiler.store import is_stored_file

_BLOCK_BYTES = MIB
_BINARY_OPENING = re.compile(rb"\A(?:\0{2,}|[\1\2]\0\0\0....)", re.DOTALL)
"""Not text: the gap that logrotate's copytruncate leaves, or the frame header of Docker's API."""
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_NOT_LOGS = (".safetensors", ".bin", ".pt", ".gguf", ".parquet", ".py", ".pyc", ".png", ".so")


@dataclass
class LogFile:
    path: Path
    was_named: bool = True
    """False for one that was found in a folder, which may hold other files too."""
    damage: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "stdin" if self.path == STDIN else str(self.path)

    def blocks(self) -> Iterator[str]:
        rest = ""
        for chunk in self._text():
            lines, newline, rest = (rest + chunk).rpartition("\n")
            if len(rest) > _BLOCK_BYTES:
                lines, newline, rest = lines + newline + rest, "\n", ""
            if newline:
                yield lines + newline
        if rest:
            yield rest + "\n"

    def _text(self) -> Iterator[str]:
        chunks = self._bytes()
        first = next(chunks, b"")
        if first.startswith(_OTHER_ARCHIVES):
            raise InputError(f"{self.name} is an archive, and only gzip is read. Unpack it first.")
        # JSON's rule needs no valid bytes but the first few, so it suits a damaged stream.
        encoding = json.detect_encoding(_BINARY_OPENING.sub(b"", first))
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)(errors="replace"), translate=True
        )
        yield decoder.decode(first)
        for chunk in chunks:
            yield decoder.decode(chunk)
        yield decoder.decode(b"", final=True)

    def _bytes(self) -> Iterator[bytes]:
        block = bytearray()
        try:
            with ExitStack() as stack:
                file = self._open(stack)
                # In small reads, so that damage to a compressed file costs only its end.
                while chunk := file.read1(_BLOCK_BYTES):
                    block += chunk
                    if len(block) >= _BLOCK_BYTES:
                        yield bytes(block)
                        block.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damage.append("The compressed file is damaged, and was read up to the damage.")
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from error
        yield bytes(block)

    def _open(self, stack: ExitStack) -> io.BufferedIOBase:
        if self.path != STDIN:
            file = stack.enter_context(self.path.open("rb"))
        elif sys.stdin is None or sys.stdin.isatty():
            raise InputError("Nothing is piped in. Try: kubectl logs POD | kvscope import -")
        else:
            file = cast(io.BufferedReader, sys.stdin.buffer)
        if file.peek(2).startswith(_GZIP_MAGIC):
            return stack.enter_context(gzip.GzipFile(fileobj=cast(IO[bytes], file)))
        return file


def find_logs(paths: Iterable[Path]) -> list[LogFile]:
    """Raises InputError before anything is read."""
    logs: dict[Path, LogFile] = {}
    for path in paths:
        if path != STDIN and path.is_dir():
            found = [LogFile(each, was_named=False) for each in _files_in(path)]
            if not found:
                raise InputError(f"{path} holds no log. Give files, or a folder that has some.")
        elif path == STDIN or path.exists():
            found = [LogFile(path)]
        else:
            raise InputError(f"{path} does not exist. Give a log file, a folder, or - for stdin.")
        for log in found:
            logs.setdefault(log.path.resolve(), log)
    return list(logs.values())


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not (is_hidden or path.suffix in _NOT_LOGS or is_stored_file(path)):
            yield path
