"""Puts lines together again that a terminal or an editor has broken."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

_NARROWEST = 60
_WIDEST = 400
# Colours that were removed later, and wrapping between words, leave lines short of the width.
_SHORTEST_SHARE = 0.7
_MOST_PIECES = 400
_BEGINNING = re.compile(
    r"\s*$|\s\s|\{\"|Traceback|[\w.]{0,80}(?:Error|Exception): |\d+:\S{3} |\d{4}-\d\d-\d\d"
    r"|.{0,120}?(?:\b(?:DEBUG|INFO|WARN|WARNING|ERROR)[ :]| pid=\d|%\|| \| |\[rank\d|% Completed)"
)


def wrapping_width(block: str) -> int | None:
    """None if no line in the block looks broken."""
    lines = block.split("\n")
    # Wrapping between words leaves a longer word whole.
    width = max((len(line) for line in lines if " " in line.strip()), default=0)
    if not _NARROWEST <= width <= _WIDEST:
        return None
    pairs = pairwise(lines)
    return width if any(_continues(line, following, width) for line, following in pairs) else None


def unwrapped(lines: Iterable[str], width: int) -> Iterator[str]:
    pieces: list[str] = []
    for line in lines:
        if pieces and not (len(pieces) < _MOST_PIECES and _continues(pieces[-1], line, width)):
            yield "".join(pieces)
            pieces.clear()
        pieces.append(line)
    if pieces:
        yield "".join(pieces)


def _continues(line: str, following: str, width: int) -> bool:
    next_word = following.partition(" ")[0]
    is_full = len(line) >= max(_NARROWEST, _SHORTEST_SHARE * width) or (
        len(line) + len(next_word) >= width
    )
    return is_full and not line.endswith(("it/s]", "s/it]")) and not _BEGINNING.match(following)
