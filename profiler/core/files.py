"""Reading text and JSON lines as people save them, and writing a file whole or not at all."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from profiler.core.errors import InputError, MachineError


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
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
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
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise MachineError(
            f"Cannot write {path}: {error.strerror}. Check the folder's free space and permissions."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
