"""Reads variables and commands as a shell would, and runs nothing.

What cannot be resolved stays as it was written, so that `unresolved_in` can name it.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from profiler.core.errors import InputError
from profiler.core.typography import with_plain_quotes

_VARIABLE = re.compile(
    r"\$(?:(?P<bare>[A-Za-z_]\w*|[@*\d])"
    r"|\{(?P<name>\w+|[@*])(?:(?P<how>:?[-=+?])(?P<other>(?:[^{}]|\$\{[^{}]*\})*))?\})"
)
_TOKEN = re.compile(
    r"""(?P<comment>(?<!\S)#.*)|(?P<end>&&|\|\||[;|\n]|(?<![<>])&(?!>))"""
    r"""|(?P<single>'[^']*')|(?P<double>"(?:[^"\\]|\\.)*")|\\.|\$\([^()]*\)|\$\{[^}]*\}"""
    r"""|[^'"\\#;&|\n$]+|\$\w*|[#&'"\\]""",
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_REDIRECTION = re.compile(r"[\d&]?>|<<?(?!\w.*>)")
_UNRESOLVED = re.compile(r"\{\{.*?\}\}|\$\{[^}]*\}?|\$\([^)]*\)?|\$[A-Za-z_@]\w*|`[^`]*`?")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")


def unresolved_in(text: str) -> str | None:
    found = _UNRESOLVED.search(text)
    return found and found[0]


def expand(text: str, env: Mapping[str, str]) -> str:
    """`$NAME`, `${NAME}` and `${NAME:-default}`, which Compose has too."""

    def value_of(found: re.Match[str]) -> str:
        value, how = env.get(found["bare"] or found["name"]), found["how"] or ""
        is_set = bool(value) if how.startswith(":") else value is not None
        if how.endswith("+"):
            return expand(found["other"], env) if is_set else ""
        if is_set:
            return value or ""
        return expand(found["other"], env) if how.endswith(("-", "=")) else found[0]

    return _VARIABLE.sub(value_of, text)


def split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError as error:
        raise InputError(f"Cannot read the command: {str(error).lower()}.") from error


def commands_in(script: str, env: Mapping[str, str]) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield each command's words, with the variables that it gets."""
    known, line = dict(env), ""
    script = re.sub(r"\\[ \t]*\r?\n", " ", with_plain_quotes(script)).replace("\r\n", "\n")
    for token in _TOKEN.finditer(f"{script}\n"):
        if not token["end"]:
            line += _expanded(token, known, line)
            continue
        words, line = split(line), ""
        own = dict(known)
        words = words[1:] if words[:1] == ["export"] else words
        while words and _ASSIGNMENT.match(words[0]):
            name, _, own[name] = words.pop(0).partition("=")
        if words:
            ends = (n for n, word in enumerate(words) if _REDIRECTION.match(word))
            yield words[: next(ends, None)], own
        else:
            known = own


def _expanded(token: re.Match[str], env: Mapping[str, str], before: str) -> str:
    text = token[0]
    if token["comment"]:
        return ""
    if text in ('"$@"', '"${@}"'):
        return env.get("@", "")
    if token["double"]:
        escaped = {name: re.sub(r'["\\]', r"\\\g<0>", value) for name, value in env.items()}
        return expand(text, escaped)
    if not text.startswith("$"):
        return text
    value = expand(text, env)
    is_one_word = unresolved_in(value) or re.search(r"(?:^|\s)[A-Za-z_]\w*=\S*$", before)
    return shlex.quote(value) if is_one_word else shlex.join(value.split())


def script_of(words: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """The script of `sh -c SCRIPT NAME ARGS`, with its arguments as variables."""
    if not words or words[0].rpartition("/")[2] not in _SHELLS:
        return None
    options = (n for n, word in enumerate(words) if re.fullmatch(r"-[a-z]*c[a-z]*", word))
    if (at := next(options, None)) is None:
        return None
    script, *args = [word for word in words[at + 1 :] if word != "--"] or [""]
    return script, {"@": shlex.join(args[1:])} | {str(n): arg for n, arg in enumerate(args)}
