"""Picks from a log of any size the few lines that can say something."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from ahocorasick_rs import AhoCorasick, Implementation

from profiler.engines.logs.entries import LONGEST_LINE
from profiler.engines.logs.rules import EXCEPTIONS
from profiler.engines.vllm.log_rules import USAGE_LINE
from profiler.runner.importing.startups import READERS, Splitter
from profiler.runner.importing.wrapping import unwrapped, wrapping_width

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_USAGE = re.compile(rf"GPU {USAGE_LINE}(\d{{1,3}}(?:\.\d{{1,3}})?)%")


def telling_lines(blocks: Iterator[str], splitter: Splitter) -> Iterator[str]:
    """The splitter must be given each line before the next is asked for."""
    plain = map(_plain, blocks)
    first = next(plain, "")
    if width := wrapping_width(first):  # a break can fall inside a keyword
        lines = chain.from_iterable(block.splitlines() for block in chain([first], plain))
        yield from _with_keywords(unwrapped(lines, width), splitter)
        return
    yield from _sift(first, _finder(with_signatures=True), splitter)
    for block in plain:
        yield from _sift(block, _finder(with_signatures=False), splitter)


def _plain(block: str) -> str:
    """Without colours, and without the ends of lines that no reader would get to."""
    if block.count("\n") * LONGEST_LINE < len(block):
        block = "\n".join(line[:LONGEST_LINE] for line in block.split("\n"))
    return _ESCAPE.sub("", block) if "\x1b" in block else block


def _keywords(with_signatures: bool) -> set[str]:
    grammars = [reader.grammar for reader in READERS]
    signatures = [grammar.signature for grammar in grammars] if with_signatures else []
    return {*signatures, *(keyword for grammar in grammars for keyword in grammar.keywords)}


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


def _sift(block: str, finder: AhoCorasick, splitter: Splitter) -> Iterator[str]:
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
