"""Reads variables and commands as a shell would, and runs nothing.

What cannot be resolved stays as it was written, so that `unresolved_in` can name it.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, takewhile

from profiler.core.errors import InputError
from profiler.core.typography import with_plain_quotes

_VARIABLE = re.compile(
    r"\$(?:(?P<bare>[A-Za-z_]\w*|[@*\d])"
    r"|\{(?P<name>\w+|[@*])(?:(?P<how>:?[-=+?])(?P<other>(?:[^{}]|\$\{[^{}]*\})*))?\})"
)
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)"
_TOKEN = re.compile(
    r"""(?P<ignored>(?<!\S)#.*|\\[ \t]*\n)|(?P<end>&&|\|\||[;|\n]|(?<![<>])&(?!>))"""
    rf"""|'[^']*'|(?P<double>"(?:{_SUBSTITUTION}|[^"\\]|\\[\s\S])*+")"""
    rf"""|\\.|{_SUBSTITUTION}|\$\{{[^}}]*\}}|[^'"\\#;&|\n$]+|\$\w*|[#&'"\\]""",
)
_HERE_DOCUMENT = re.compile(r"""(<<-? *['"]?(\w+)['"]?.*\n)(?:.*\n)*?\s*\2$""", re.M)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_ARRAY = re.compile(r"\s*(\w+)(\+?)=\((.*?)(\)\s*)?", re.S)
_ALL_OF_ARRAY = re.compile(r'"?\$\{(\w+)\[[@*]\]\}"?')
_OPENINGS = ("then", "else", "do", "{", "export", "local", "readonly")
_MENTIONS = ("echo", "printf", "grep", "pgrep", "pkill")
"""Their arguments may look like a server's command."""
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
        if how.endswith("?"):
            return f"${{{found['name']}}}"
        return expand(found["other"], env) if how else found[0]

    return _VARIABLE.sub(value_of, text)


def split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError as error:
        raise InputError(f"Cannot read the command: {str(error).lower()}.") from error


def commands_in(script: str, env: Mapping[str, str]) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield each command's words, with the variables that it gets.

    No condition is tested, so after a branch that sets a variable, only `env` can give its value.
    """
    known, line, after_a_test = dict(env), "", False
    branches: list[dict[str, str]] = []  # the variables as they were before each open `if`
    script = _HERE_DOCUMENT.sub(r"\1", with_plain_quotes(script).replace("\r\n", "\n"))
    for token in _TOKEN.finditer(f"{script}\n"):
        array = _ARRAY.fullmatch(line) if token["end"] else None
        if not token["end"] or (array and not array[4]):
            line += _expanded(token, known, line)
            continue
        words = [f"{array[1]}{array[2]}= {array[3]}"] if array else _words_of(line)
        first, line = "".join(words[:1]), ""
        if first in ("if", "case"):
            branches.append(known)
        elif first in ("else", "elif", "fi", "esac") and branches:
            before = branches.pop() if first in ("fi", "esac") else branches[-1]
            known = _without_changes(known, before, env)
        command, own = _without_assignments(words, known)
        if not command:
            known = _without_changes(own, known, env) if after_a_test else own
        elif command[0] not in _MENTIONS:
            yield command, own
        after_a_test = first in ("[", "[[", "test") and token["end"] in ("&&", "||")


def _words_of(command: str) -> list[str]:
    """Without a subshell's brackets, the pattern of a `case`, and redirections."""
    command = re.sub(r"^\s*(((then|else|do)\s+)?\(|[\w*.-]+\))", "", command).rstrip()
    closes_a_subshell = command.count(")") > command.count("(")
    words = split(command.removesuffix(")") if closes_a_subshell else command)
    return list(takewhile(lambda word: not _REDIRECTION.match(word), words))


def _without_assignments(
    words: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    command, own = list(dropwhile(_OPENINGS.__contains__, words)), dict(env)
    while command and (found := _ASSIGNMENT.fullmatch(command[0])):
        name, appends, value = found.groups()
        own[name] = (own.get(name, "") if appends else "") + value
        del command[0]
    return command, own


def _without_changes(
    now: Mapping[str, str], before: Mapping[str, str], env: Mapping[str, str]
) -> dict[str, str]:
    return {
        name: value if value == before.get(name) else env.get(name, f"${{{name}}}")
        for name, value in now.items()
    }


def _expanded(token: re.Match[str], env: Mapping[str, str], before: str) -> str:
    text = token[0]
    if token["ignored"]:
        return " "
    if text in ('"$@"', '"${@}"'):
        return env.get("@", "")
    if array := _ALL_OF_ARRAY.fullmatch(text):
        return env.get(array[1], f"${{{array[1]}}}")
    if token["double"]:
        escaped = {name: re.sub(r'["\\]', r"\\\g<0>", value) for name, value in env.items()}
        # Quotes inside a substitution do not end the word.
        text = re.sub(_SUBSTITUTION, lambda found: found[0].replace('"', ""), text)
        return expand(text, escaped)
    if not text.startswith("$"):
        return text
    value = expand(text, env)
    is_one_word = unresolved_in(value) or re.search(r"(?:^|\s)[A-Za-z_]\w*\+?=(?!\()\S*$", before)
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
