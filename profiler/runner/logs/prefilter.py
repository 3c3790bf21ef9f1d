"""Picks the few relevant lines from a log of any size, and joins lines that were wrapped."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise

from ahocorasick_rs import AhoCorasick, Implementation

from profiler.core.record import SIMULATED_LOG_MARK
from profiler.engines.base.log_format import EXCEPTIONS, LogFormat, StartupStep, without_spaces
from profiler.engines.base.log_lines import LONGEST_LINE
from profiler.runner.logs.startups import Splitter

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")

_NARROWEST = 60
_WIDEST = 400
# Colours that were removed later, and wrapping between words, leave lines short of the width.
_SHORTEST_SHARE = 0.7
_MOST_PIECES = 400
_AT_LINE_START = (
    r"\s*$|\s\s|\{\"|Traceback|[\w.]{0,80}(?:Error|Exception): |\d+:\S{3} |\d{4}-\d\d-\d\d"
    r"|(?:Killed|MemoryError)$|FAILED: |slurmstepd|\S{1,100} exited with code"
)
_NEAR_LINE_START = r"\b(?:DEBUG|INFO|WARN|WARNING|ERROR)[ :]| pid=\d|%\|| \| |\[rank\d"


def relevant_lines(blocks: Iterator[str], splitter: Splitter) -> Iterator[str]:
    """Yield the lines that have a keyword. Pass each to the splitter before asking for the next."""
    formats, plain = splitter.formats, map(_plain, blocks)
    first, line_start = next(plain, ""), _line_start(formats)
    if width := _wrapping_width(first, line_start):  # a break can fall inside a keyword
        lines = chain.from_iterable(block.splitlines() for block in chain([first], plain))
        yield from _with_keywords(_unwrapped(lines, width, line_start), splitter)
        return
    yield from _relevant_in(first, _finder(formats, with_signatures=True), splitter)
    for block in plain:
        yield from _relevant_in(block, _finder(formats, with_signatures=False), splitter)


def _plain(block: str) -> str:
    """Remove colours, and the ends of lines that are longer than a parser reads."""
    if block.count("\n") * LONGEST_LINE < len(block):
        block = "\n".join(line[:LONGEST_LINE] for line in block.split("\n"))
    return _ESCAPE.sub("", block) if "\x1b" in block else block


def _keywords(formats: Sequence[LogFormat], with_signatures: bool) -> set[str]:
    signatures = [each.signature for each in formats if each.signature and with_signatures]
    of_formats = (keyword for each in formats for keyword in each.keywords)
    return {*signatures, *of_formats, SIMULATED_LOG_MARK}


@cache
def _finder(formats: tuple[LogFormat, ...], with_signatures: bool) -> AhoCorasick:
    """A signature is in every frame of a traceback, so only the first block is searched for it."""
    keywords = _keywords(formats, with_signatures) - {each.usage_keyword for each in formats}
    return AhoCorasick(sorted(keywords), implementation=Implementation.DFA)


def _with_keywords(lines: Iterable[str], splitter: Splitter) -> Iterator[str]:
    keywords = _keywords(splitter.formats, with_signatures=True)
    finder = AhoCorasick(sorted(map(without_spaces, keywords)))
    for line in lines:
        if splitter.wants_next_line or finder.find_matches_as_indexes(without_spaces(line)):
            yield line


def _relevant_in(block: str, finder: AhoCorasick, splitter: Splitter) -> Iterator[str]:
    usage_keywords = [each.usage_keyword for each in splitter.formats if each.usage_keyword]
    position = 0
    # Most errors of a busy server are a request's own. Out-of-memory errors have other keywords.
    hits = (
        start
        for _, start, end in finder.find_matches_as_indexes(block, overlapping=True)
        if start >= position and not (block[start:end] in EXCEPTIONS and splitter.are_all_serving)
    )
    for hit in chain(hits, [len(block)]):
        while splitter.wants_next_line and position < len(block):
            line, position = _line_at(block, position, position)
            yield line
        for keyword in usage_keywords if hit >= position else ():
            yield from _peak_lines(block, position, hit, keyword, splitter.has_several_servers)
        if position <= hit < len(block):
            line, position = _line_at(block, position, hit)
            yield line


def _line_at(block: str, earliest: int, inside: int) -> tuple[str, int]:
    """Return the line around the position `inside`, and where the next line begins."""
    start = block.rfind("\n", earliest, inside) + 1 or earliest
    end = block.index("\n", inside)
    return block[start:end], end + 1


def _peak_lines(block: str, start: int, end: int, keyword: str, per_server: bool) -> Iterator[str]:
    """A server may log its KV use every ten seconds for weeks, and only the highest matters."""
    usage = re.compile(re.escape(keyword) + r"(\d{1,3}(?:\.\d{1,3})?)%")
    if not per_server:
        if figures := set(usage.findall(block, start, end)):
            highest = f"{keyword}{max(figures, key=float)}%"
            yield _line_at(block, start, block.index(highest, start, end))[0]
        return
    peaks: dict[str, tuple[float, str]] = {}
    for found in usage.finditer(block, start, end):
        line, start = _line_at(block, min(start, found.start()), found.start())
        server = line[: line.find(" INFO") + 1]
        peaks[server] = max(peaks.get(server, (-1.0, "")), (float(found[1]), line))
    yield from (line for _, line in peaks.values())


def _line_start(formats: Sequence[LogFormat]) -> re.Pattern[str]:
    """Return a pattern for the lines that cannot be the rest of a wrapped line."""
    marks = (re.escape(mark) for each in formats for mark in each.progress_marks)
    rules = (rule for each in formats for rule in each.rules if rule.step is StartupStep.BANNER)
    starts = "|".join((_AT_LINE_START, *(re.escape(rule.keyword) for rule in rules)))
    return re.compile(f"{starts}|.{{0,120}}?(?:{'|'.join((_NEAR_LINE_START, *marks))})")


def _wrapping_width(block: str, line_start: re.Pattern[str]) -> int | None:
    """Return the width at which a terminal or an editor wrapped the lines, if one did."""
    lines = block.split("\n")
    # Wrapping between words leaves a longer word whole.
    width = max((len(line) for line in lines if " " in line.strip()), default=0)
    if not _NARROWEST <= width <= _WIDEST:
        return None
    return width if any(_continues(*pair, width, line_start) for pair in pairwise(lines)) else None


def _unwrapped(lines: Iterable[str], width: int, line_start: re.Pattern[str]) -> Iterator[str]:
    pieces: list[str] = []
    for line in lines:
        has_room = len(pieces) < _MOST_PIECES
        if pieces and not (has_room and _continues(pieces[-1], line, width, line_start)):
            yield "".join(pieces)
            pieces.clear()
        pieces.append(line)
    if pieces:
        yield "".join(pieces)


def _continues(line: str, following: str, width: int, line_start: re.Pattern[str]) -> bool:
    next_word = following.partition(" ")[0]
    is_full = len(line) >= max(_NARROWEST, _SHORTEST_SHARE * width) or (
        len(line) + len(next_word) >= width
    )
    return is_full and not line.endswith(("it/s]", "s/it]")) and not line_start.match(following)
