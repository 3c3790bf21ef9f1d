"""Picks from a log of any size the few lines that can say something."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from ahocorasick_rs import AhoCorasick, Implementation

from profiler.engines.vllm.log_rules import USAGE_LINE
from profiler.runner.importing.startups import READERS, Splitter
from profiler.runner.importing.wrapping import unwrapped, wrapping_width

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_USAGE = re.compile(rf"GPU {USAGE_LINE}(\d{{1,3}}(?:\.\d{{1,3}})?)%")


def telling_lines(blocks: Iterator[str], splitter: Splitter) -> Iterator[str]:
    """The splitter must be given each line before the next is asked for."""
    plain = (_ESCAPE.sub("", block) if "\x1b" in block else block for block in blocks)
    first = next(plain, "")
    if width := wrapping_width(first):  # a break can fall inside a keyword
        lines = chain.from_iterable(block.splitlines() for block in chain([first], plain))
        yield from _with_keywords(unwrapped(lines, width), splitter)
        return
    yield from _sift(first, _finder(with_signatures=True), splitter)
    for block in plain:
        yield from _sift(block, _finder(with_signatures=False), splitter)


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
    hits = (start for _, start, _ in finder.find_matches_as_indexes(block))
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
