"""Arguments that several use cases share. Every command imports this module, so it stays light."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from profiler.core.errors import InputError
from profiler.core.redaction import Redactor

OnMessage = Callable[[str], None]
"""Receives notes and warnings for the user while a function runs."""


def ignore(*_: object) -> None:
    """The default for a callback."""


def to_stderr(message: str) -> None:
    print(Redactor({}, hides_home=False).text(message), file=sys.stderr)


def optional_path(path: str | Path | None) -> Path | None:
    return Path(path).expanduser() if path else None


def path_list(paths: Iterable[str | Path | Iterable[str | Path]]) -> list[Path]:
    return [Path(path).expanduser() for path in _flatten(paths)]


def name_list(names: str | Iterable[str]) -> list[str]:
    return list(_flatten([names]))


def gpu_list(gpus: int | str | Iterable[int | str] | None) -> str | None:
    return None if gpus is None else ",".join(map(str, _flatten([gpus])))


def _flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        yield from value if is_several else [value]


def check_writable(out: Path | None, *inputs: Path | None) -> None:
    from profiler.store import is_stored_file

    if out is None:
        return
    if out.is_dir() or not out.parent.is_dir() or is_stored_file(out):
        raise InputError(
            f"Cannot write to {out}. Give a file in a folder that exists, "
            "outside the runs' own folders."
        )
    if out.exists() and any(each and each.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"{out} is an input, and would be overwritten. Name another file.")
