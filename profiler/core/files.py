"""Reading text and JSON lines as people save them, and writing a file whole or not at all."""

import errno
import glob
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from profiler.core.errors import InputError, MachineError
from profiler.core.units import MIB

STDIN = Path("-")
LARGEST_DOCUMENT = 64 * MIB
LARGEST_LIST = 256 * MIB
"""For a file with a line for each request, measurement, record or sample."""


def read_whole(path: Path, limit: int = LARGEST_DOCUMENT) -> bytes:
    """Raises OSError, also for a file of more than `limit` bytes."""
    if path.stat().st_size > limit:
        raise _too_large(limit, path)
    with path.open("rb") as file:
        return _read_within(file, limit, path)


def read_file_or_stdin(path: Path, limit: int = LARGEST_DOCUMENT) -> bytes:
    """As `read_whole`, where `-` is standard input."""
    return _read_within(sys.stdin.buffer, limit, path) if path == STDIN else read_whole(path, limit)


def _read_within(file: BinaryIO, limit: int, path: Path) -> bytes:
    """A pipe or a device states no size."""
    content = file.read(limit + 1)
    if len(content) > limit:
        raise _too_large(limit, path)
    return content


def _too_large(limit: int, path: Path) -> OSError:
    cause = f"it is too large; the limit for such a file is {limit // MIB} MiB"
    return OSError(errno.EFBIG, cause, str(path))


def decode_text(content: bytes) -> tuple[str, str]:
    """The text and its encoding: UTF-8, 16 or 32, with or without a mark, or else cp1252."""
    from bs4 import UnicodeDammit

    if not content:  # the library would log a warning
        return "", "utf-8"
    # Latin-1 takes any bytes, so that the library never goes on to guess among code pages.
    encodings = [json.detect_encoding(content), "cp1252", "latin-1"]
    decoded = UnicodeDammit(content, user_encodings=encodings)
    return str(decoded.unicode_markup), str(decoded.original_encoding)


def read_json_lines(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each line's number and its value, or an InputError in place of a bad one.

    `-` is standard input. A file that is one JSON array or object, on several lines, is read too.
    """
    try:
        data = read_file_or_stdin(path, LARGEST_LIST)
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        next_step = " Split it into smaller files." * (error.errno == errno.EFBIG)
        raise InputError(f"Cannot read {path}: {error.strerror}.{next_step}") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text. Give a file with one JSON object per line."
        ) from error
    whole = _parse(text, "")
    if not isinstance(whole, InputError):
        yield from enumerate(whole if isinstance(whole, list) else [whole], start=1)
        return
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield number, _parse(line, f"{path}:{number}")


def _parse(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        return InputError(f"{where}: not valid JSON ({cause}). Write one object per line.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """It also removes the drafts that killed writers of this file left."""
    data = content.encode() if isinstance(content, str) else content
    try:
        while not _replace(path, data):
            continue
    except OSError as error:
        raise MachineError(
            f"Cannot write {path}: {error.strerror}. Check the folder's free space and permissions."
        ) from error
    for left in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
        with suppress(OSError):  # it is another user's, or already gone
            left.unlink()


def _replace(path: Path, data: bytes) -> bool:
    """False if another writer finished meanwhile, and took our draft for a killed writer's."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.replace(path)
            return True
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
