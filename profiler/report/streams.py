"""Standard error for progress and messages, which nobody may be reading any more."""

import os
import sys
from typing import Any, TextIO


def discard(stream: TextIO) -> None:
    """Send a broken stream to nowhere, so that Python's last flush cannot change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Messages:
    """A closed pipe or terminal must not end a sweep, or hide why it ended."""

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            discard(sys.stderr)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
