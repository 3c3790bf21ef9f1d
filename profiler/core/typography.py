"""The dashes and quotes that web pages and word processors put into a command line."""

import re

_DASH = r"[-\u2010-\u2015\u2212\uff0d]"
_PASTED_FLAG = re.compile(rf"(?P<dashes>{_DASH}{{1,3}})(?P<name>[A-Za-z](?:\w|{_DASH})*)", re.A)
_PLAIN_QUOTES = str.maketrans(
    "\u2018\u2019\u201c\u201d\u201e\xa0\u202f", '\'\'"""  ', "\u200b\ufeff"
)


def with_plain_dashes(word: str) -> str:
    """Undo what a web page or a word processor made of a flag's dashes."""
    flag = _PASTED_FLAG.match(word)
    if flag is None or flag[0].isascii():
        return word
    is_short = len(flag["dashes"]) == 1 and re.fullmatch(r"[a-zA-Z]\d?|cc", flag["name"])
    dashes = "-" if is_short or flag["dashes"] == "-" else "--"
    return dashes + re.sub(_DASH, "-", flag["name"]) + word[flag.end() :]


def why_mistyped(word: str) -> str | None:
    """For a word of a command line. The sentence does not quote a value, which may be a secret."""
    if (plain := with_plain_dashes(word)) != word:
        flag = re.split(r"[=\s]", plain)[0]
        return f"{flag} has a typographic dash, as after pasting from a web page. Retype it."
    if re.match(r"(?:-[\w.-]+=)?[{\[]?[\u2018\u2019\u201c-\u201e]", word):
        return "A value has curly quotes, as after pasting from a web page. Use ' and \"."
    return None


def with_plain_quotes(line: str) -> str:
    """The same for the quotes and spaces of a whole line."""
    return line.translate(_PLAIN_QUOTES)
