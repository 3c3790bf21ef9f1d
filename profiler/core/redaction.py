"""The one filter that keeps secrets and the home folder out of all that is stored or shown.

It replaces values and leaves the quotes and separators around them, so JSON and CSV stay valid.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from profiler.core.named_secrets import REDACTED, NamedSecrets, is_secret_name, map_named
from profiler.core.variables import is_credential, may_be_shown

__all__ = ["REDACTED", "Redactor", "is_secret_name", "map_strings", "secrets_in"]

_WITH_DIGEST = re.compile(rf"{REDACTED}:[0-9a-f]{{8}}")
# Replacing a shorter text wherever it occurs would damage the words and figures of a log.
_SHORTEST_CREDENTIAL, _SHORTEST_UNKNOWN_VALUE = 6, 9

_SECRET_WORD = (
    r"(?:(?<!per[_ -])(?<!/)(?<!first )token|api key|secret"
    r"|(?:api|access|secret|private|account|license)[_-]?keys?"
    r"|passw(?:or)?d|passphrase|(?<![a-z])(?:pwd|auth)|credentials?|authorization|cookie)"
)
_SECRET_FIELD = re.compile(rf"{_SECRET_WORD}$", re.I)
_SIGNS_OF_WORDS = ("token", "key", "secret", "pass", "pwd", "auth", "cred", "cookie")
_QUOTE = r"""\\{0,3}['"]"""
_TEXT = r"""[^\s'"\\`,]"""
_NO_SECRET = (
    r"(?![<$*{\[(-]|Some\(|"
    rf"(?:none|null|true|false|[\d.]{{1,7}})[.:;)\]}}]*(?!{_TEXT}))"
)
_AFTER_A_NAME = re.compile(
    rf"{_SECRET_WORD}(?:"
    rf"""(?:{_QUOTE})? ?[:=] ?\w{{0,20}}[\[(]"""
    rf"""(?P<listed>(?:(?:, ?)?{_QUOTE}[^'"\\\n]+{_QUOTE}){{1,20}})"""
    rf"""|(?:{_QUOTE})? ?[:=] ?{_QUOTE}{_NO_SECRET}(?P<quoted>[^'"\\\s,][^'"\\\n]{{0,2000}})"""
    rf"|={_NO_SECRET}(?P<assigned>(?:(?![&;)]){_TEXT})+)"
    rf"|: (?:Basic |Bearer |Token )?{_NO_SECRET}(?!(?-i:[A-Z]?[a-z]+)[.:]?(?!{_TEXT}))"
    rf"(?P<stated>{_TEXT}+))",
    re.I,
)
"""`password=a`, `X-Api-Key: a` and `"accessToken": "a"`. A plain word after a colon is prose."""
_AFTER_A_FLAG = re.compile(
    rf"--[\w.-]{{0,60}}?(?:{_SECRET_WORD}|-key)(?:"
    rf"""{_QUOTE}(?P<listed>(?:, ?{_QUOTE}(?!-)[^'"\\\n]+{_QUOTE}){{1,20}})"""
    rf"""| +{_QUOTE}(?P<quoted>[^'"\\\s,][^'"\\\n]*)"""
    rf"| +(?![<$-]|(?-i:[a-z]{{1,5}})[.:]?(?!{_TEXT}))"
    rf"(?P<words>{_TEXT}+(?: (?![<$|&>-])(?={_TEXT}*\d){_TEXT}+){{0,20}}))",
    re.I,
)
"""`--api-key a b`, and `'--api-key', 'a', 'b'` as a traceback has it."""
_AFTER_A_LOGIN_FLAG = re.compile(
    rf"(?<!\S)(?:-u|--user) (?:{_QUOTE})?[\w.@-]{{1,100}}:(?![<$]|\w{{1,5}}\b)(?P<login>{_TEXT}+)"
)
_LISTED_WORD = re.compile(rf"""({_QUOTE})[^'"\\]+({_QUOTE})""")
_URL_LOGIN = re.compile(
    r"""(?<=://)(?:[^\s/'"\\:@]{0,200}:(?!\d+[/,])[^\s'"\\]{1,500}|[^\s/'"\\,]{1,500})(?=@)"""
)
_URL_QUERY = re.compile(rf"://{_TEXT}{{1,2000}}?\?{_TEXT}+")
_QUERY_VALUE = re.compile(
    r"(?<=[?&])(?!(?:ref|job|versionId|subdirectory)=)([\w.-]+=)(?!<|\d{1,6}\b)[^&#)]+"
)
_ISSUED_TOKEN = re.compile(
    r"(?<![\w/+-])(?:(?:sk-|nvapi-|glpat-|xox[a-z]-|gh[pousr]_|github_pat_)"
    r"(?=[\w-]{0,100}?[^\W_]{12})[\w-]{16,}"
    r"|A[KS]IA[A-Z\d]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
_SIGNS_OF_TOKENS = ("sk-", "nvapi-", "glpat-", "xox", "gh", "github_pat_", "KIA", "SIA", "eyJ")
_VARIABLE = re.compile(
    r"(?<![\w.-])(?P<name>[A-Z][A-Z\d_]{1,80})"
    rf"""(?:(?:=|{_QUOTE}: ?){_QUOTE}(?![<$])(?P<quoted>[^'"\\\s,][^'"\\\n]{{0,2000}})"""
    rf"|=(?![<${{(])(?P<bare>{_TEXT}*(?![.:;)\]}}]){_TEXT}))"
)
_STATED_VARIABLE = re.compile(
    rf"(?<![\w.-])(?P<name>[A-Z][A-Z\d]{{0,40}}_[A-Z\d_]{{1,80}})(?:: +| = )(?:{_QUOTE})?"
    rf"{_NO_SECRET}(?![A-Z]?[a-z]+[.:]?(?!{_TEXT}))(?P<value>{_TEXT}+)"
)
"""As YAML and `kubectl describe` have it. So does prose, so only a credential's name counts."""
_LOWERCASE_VARIABLE = re.compile(
    r"(?<![\w.-])(?P<name>[a-z][a-z\d_]{1,80})=(?=[a-zA-Z_-]{0,80}\d)(?P<value>[a-zA-Z][\w-]{7,})"
)
_BARE_LOGIN = re.compile(
    r"""(?<![^\s='"])([\w.-]{1,80}:)[^\s:@/'"\\]{1,200}(?=@(?!sha256)[\w-]+[.:/])"""
)
"""`user:password@host` with no scheme. An image's `name:tag@sha256:` is none."""
_SIGN_OF_A_VARIABLE = re.compile(r"""[A-Z][A-Z\d_](?:=|\\*['"]:)""")
_ASSIGNMENT = re.compile(r"(?P<lead>--env=|-e)?(?P<name>[A-Z_][A-Z\d_]*)=(?P<value>.*)", re.S)
_BARE_IN_JSON = re.compile(rf'(?<=")(: ?\[?){REDACTED}')
_LOGIN_FLAGS = ("-u", "--user", "--proxy-user")


class Redactor:
    """`env` and `args` are what the user gave. Their secrets are also hidden where they recur.

    Of the `inherited` variables only credentials are: a value such as a user's name is no secret.
    """

    def __init__(
        self,
        env: Mapping[str, str],
        args: Sequence[str] = (),
        *,
        inherited: Mapping[str, str] | None = None,
        hides_home: bool = True,
    ) -> None:
        self._named = NamedSecrets({**(inherited or {}), **env}, args, hides_home=hides_home)
        assigned = filter(None, map(_ASSIGNMENT.fullmatch, args))
        given = [*env.items(), *((each["name"], each["value"]) for each in assigned)]
        credentials = {v for n, v in (*given, *(inherited or {}).items()) if is_credential(n, v)}
        credentials |= {
            arg for arg, is_secret in zip(args, _flagged(args), strict=True) if is_secret
        }
        for text in (*(value for _, value in given), *args):
            credentials |= {login.partition(":")[2] for login in _URL_LOGIN.findall(text)}
        unknown = {value for name, value in given if not may_be_shown(name, value)}
        searched = {each for each in credentials if len(each) >= _SHORTEST_CREDENTIAL}
        searched |= {each for each in unknown if len(each) >= _SHORTEST_UNKNOWN_VALUE}
        self._secrets = sorted(
            (each for each in searched if REDACTED not in each), key=len, reverse=True
        )

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        if "://" in text:
            text = _URL_LOGIN.sub(REDACTED, text) if "@" in text else text
            text = _URL_QUERY.sub(_without_query, text) if "?" in text else text
        text = self._named.text(text)
        if any(map(text.lower().__contains__, _SIGNS_OF_WORDS)):
            text = _AFTER_A_FLAG.sub(_without_value, text) if "--" in text else text
            text = _AFTER_A_NAME.sub(_without_value, text)
            text = _STATED_VARIABLE.sub(_without_credential, text)
            text = _LOWERCASE_VARIABLE.sub(_without_credential, text)
        text = _BARE_LOGIN.sub(rf"\1{REDACTED}", text) if "@" in text else text
        text = _AFTER_A_LOGIN_FLAG.sub(_without_value, text) if "-u" in text else text
        if any(sign in text for sign in _SIGNS_OF_TOKENS):
            text = _ISSUED_TOKEN.sub(REDACTED, text)
        if _SIGN_OF_A_VARIABLE.search(text):
            text = _VARIABLE.sub(_without_unknown_value, text)
        return _BARE_IN_JSON.sub(rf'\1"{REDACTED}"', text) if REDACTED in text else text

    def env(self, env: Mapping[str, str]) -> dict[str, str]:
        named = self._named.env(env)
        return {
            name: _with_digest(
                value,
                named[name],
                self.text(value)
                if named[name] != REDACTED and may_be_shown(name, value)
                else REDACTED,
            )
            for name, value in env.items()
        }

    def args(self, args: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            _with_digest(arg, named, REDACTED if is_secret else self._arg(arg, named))
            for arg, named, is_secret in zip(
                args, self._named.args(args), _flagged(args), strict=True
            )
        )

    def _arg(self, arg: str, named: str) -> str:
        if named == REDACTED or named.endswith(f"={REDACTED}"):
            return self.text(named)
        if (given := _ASSIGNMENT.fullmatch(arg)) and not may_be_shown(*given.group(2, 3)):
            return arg[: given.start("value")] + REDACTED
        return self.text(arg)

    def values(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """For JSON values, at any depth."""
        return map_named(self._value, named)

    def _value(self, name: str, value: object) -> object:
        named = self._named.value(name, value)
        if named == REDACTED or not isinstance(value, str):
            return named
        is_variable = name.startswith("env.") or (name.isupper() and "_" in name)
        is_secret = (is_variable and not may_be_shown(name.removeprefix("env."), value)) or (
            _SECRET_FIELD.search(name) and value.lower() not in ("", "true", "false")
        )
        return _with_digest(value, named, REDACTED if is_secret else self.text(value))


def _with_digest(value: str, in_id: str, shown: str) -> str:
    """What counts in a run's id gets a digest, or two runs that differ would pass for repeats."""
    if _WITH_DIGEST.search(value):
        return value
    if shown in (value, in_id):
        return shown
    digest = hashlib.sha256(in_id.encode(errors="replace")).hexdigest()[:8]
    return shown.replace(REDACTED, f"{REDACTED}:{digest}", 1)


def _flagged(args: Sequence[str]) -> list[bool]:
    """Whether each argument is the value of a flag that takes a secret."""
    return [
        not arg.startswith("-")
        and (
            (before in _LOGIN_FLAGS and ":" in arg and not arg.replace(":", "").isdecimal())
            or (
                before.startswith("--") and "=" not in before and bool(_SECRET_FIELD.search(before))
            )
        )
        for before, arg in zip(("", *args), args, strict=False)
    ]


def _without_value(found: re.Match[str]) -> str:
    part = str(found.lastgroup)
    shown = _LISTED_WORD.sub(rf"\1{REDACTED}\2", found[part]) if part == "listed" else REDACTED
    return found[0][: found.start(part) - found.start()] + shown


def _without_unknown_value(found: re.Match[str]) -> str:
    is_shown = may_be_shown(found["name"], found["quoted"] or found["bare"])
    return found[0] if is_shown else _without_value(found)


def _without_credential(found: re.Match[str]) -> str:
    return _without_value(found) if is_credential(found["name"], found["value"]) else found[0]


def _without_query(url: re.Match[str]) -> str:
    return _QUERY_VALUE.sub(rf"\1{REDACTED}", url[0])


def map_strings(change: Callable[[str], str], data: Any) -> Any:
    """Filter JSON data before it is written, so that no escape can hide a secret or be cut."""
    if isinstance(data, dict):
        return {name: map_strings(change, value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_strings(change, each) for each in data]
    return change(data) if isinstance(data, str) else data


def secrets_in(env: Mapping[str, str]) -> dict[str, str]:
    """The variables whose values may not be shown."""
    shown = Redactor(env, hides_home=False).env(env)
    return {name: value for name, value in env.items() if shown[name] != value}
