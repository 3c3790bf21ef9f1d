"""Files with one JSON value per line, as editors and shells save them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from profiler.core.errors import InputError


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
