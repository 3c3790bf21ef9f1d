"""Picks from a log of any size the few lines that can say something."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise

from ahocorasick_rs import AhoCorasick, Implementation

from profiler.engines.base.log_format import EXCEPTIONS
from profiler.engines.base.log_lines import LONGEST_LINE
from profiler.engines.vllm.log_rules import USAGE_LINE
from profiler.runner.logs.startups import READERS, Splitter

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_USAGE = re.compile(rf"GPU {USAGE_LINE}(\d{{1,3}}(?:\.\d{{1,3}})?)%")

_NARROWEST = 60
_WIDEST = 400
# Colours that were removed later, and wrapping between words, leave lines short of the width.
_SHORTEST_SHARE = 0.7
_MOST_PIECES = 400
_BEGINNING = re.compile(
    r"\s*$|\s\s|\{\"|Traceback|[\w.]{0,80}(?:Error|Exception): |\d+:\S{3} |\d{4}-\d\d-\d\d"
    r"|.{0,120}?(?:\b(?:DEBUG|INFO|WARN|WARNING|ERROR)[ :]| pid=\d|%\|| \| |\[rank\d|% Completed)"
)


def relevant_lines(blocks: Iterator[str], splitter: Splitter) -> Iterator[str]:
    """The splitter must be given each line before the next is asked for."""
    plain = map(_plain, blocks)
    first = next(plain, "")
    if width := wrapping_width(first):  # a break can fall inside a keyword
        lines = chain.from_iterable(block.splitlines() for block in chain([first], plain))
        yield from _with_keywords(unwrapped(lines, width), splitter)
        return
    yield from _relevant_in(first, _finder(with_signatures=True), splitter)
    for block in plain:
        yield from _relevant_in(block, _finder(with_signatures=False), splitter)


def _plain(block: str) -> str:
    """Without colours, and without the ends of lines that no reader would get to."""
    if block.count("\n") * LONGEST_LINE < len(block):
        block = "\n".join(line[:LONGEST_LINE] for line in block.split("\n"))
    return _ESCAPE.sub("", block) if "\x1b" in block else block


def _keywords(with_signatures: bool) -> set[str]:
    grammars = [reader.log_format for reader in READERS]
    signatures = [log_format.signature for log_format in grammars] if with_signatures else []
    return {*signatures, *(keyword for log_format in grammars for keyword in log_format.keywords)}


@cache
def _finder(with_signatures: bool) -> AhoCorasick:
    """Signatures are in every frame of a traceback, so they are looked for only at first."""
    keywords = {each for each in _keywords(with_signatures) if USAGE_LINE not in each}
    return AhoCorasick(sorted(keywords), implementation=Implementation.DFA)


def _with_keywords(lines: Iterable[str], splitter: Splitter) -> Iterator[str]:
    finder = AhoCorasick(sorted(each.replace(" ", "") for each in _keywords(with_signatures=True)))
    for line in lines:
        if splitter.wants_next_line or finder.find_matches_as_indexes(line.replace(" ", "")):
            yield line


def _relevant_in(block: str, finder: AhoCorasick, splitter: Splitter) -> Iterator[str]:
    position = 0
    # Most of a busy server's errors are a request's own. A lack of memory has other keywords.
    hits = (
        start
        for _, start, end in finder.find_matches_as_indexes(block, overlapping=True)
        if start >= position and not (block[start:end] in EXCEPTIONS and splitter.are_all_serving)
    )
    for hit in chain(hits, [len(block)]):
        while splitter.wants_next_line and position < len(block):
            line, position = _line_at(block, position, position)
            yield line
        if hit >= position:
            yield from _usage_lines(block, position, hit, splitter.has_several_servers)
        if position <= hit < len(block):
            line, position = _line_at(block, position, hit)
            yield line


def _line_at(block: str, earliest: int, inside: int) -> tuple[str, int]:
    """The line, and where the next begins."""
    start = block.rfind("\n", earliest, inside) + 1 or earliest
    end = block.index("\n", inside)
    return block[start:end], end + 1


def _usage_lines(block: str, start: int, end: int, wants_each_server: bool) -> Iterator[str]:
    """A server prints one every ten seconds for weeks, and only the highest matters."""
    if not wants_each_server:
        if figures := set(_USAGE.findall(block, start, end)):
            highest = f"GPU {USAGE_LINE}{max(figures, key=float)}%"
            yield _line_at(block, start, block.index(highest, start, end))[0]
        return
    peaks: dict[str, tuple[float, str]] = {}
    for found in _USAGE.finditer(block, start, end):
        line, start = _line_at(block, min(start, found.start()), found.start())
        server = line[: line.find(" INFO") + 1]
        peaks[server] = max(peaks.get(server, (-1.0, "")), (float(found[1]), line))
    yield from (line for _, line in peaks.values())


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
