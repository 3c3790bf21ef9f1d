"""Reads `engine.install`: one requirement and its options, as written after `uv pip install`.

A URL may hold credentials, so a message quotes only what `without_credentials` leaves.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from profiler.core.errors import did_you_mean
from profiler.core.redaction import REDACTED
from profiler.core.value_types import Release, parse_as

_LOCATION_OPTIONS = ("--extra-index-url", "--index-url", "--find-links")
_VALUE_OPTIONS = (*_LOCATION_OPTIONS, "--torch-backend", "--index-strategy", "--prerelease")
_ALIASES = {
    "--index": "--extra-index-url",
    "--default-index": "--index-url",
    "-i": "--index-url",
    "-f": "--find-links",
    "--pre": "--prerelease=allow",
}
_ALWAYS_IN_EFFECT = ("-U", "--upgrade")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_PASTED_COMMAND = re.compile(r"^(?:uv\s+)?pip3?\s+install\s+")
_FIRST_OPTION = re.compile(r"(?:^|\s)--?[A-Za-z]")
_NAMED_LOCATION = re.compile(r"([A-Za-z][\w.-]*(?:\[[^\]]*\])?)\s*@\s*(.+)")
_WHEEL_VERSION = re.compile(r"(?:^|/)[\w.]+-([^-/]+)-[^/]+\.whl$")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_NAME_OF_A_BUILD = re.compile(r"(?:\w+[-_])?nightly|latest|stable|dev|main|master|head", re.I)
"""uv would install whatever package has that name."""
_LOGIN = re.compile(r"(?<=://)(?!git@)[^/\s]+(?=@)")
_QUERY_VALUE = re.compile(r"(?<=[?&])(?!(?:ref|job|versionId|subdirectory)=)([\w.-]+=)[^&#\s`')]+")


@dataclass(frozen=True)
class Install:
    name: str
    """The package, with any extras and version specifiers. It may be empty beside a location."""
    location: str | None = None
    """The URL or path of a wheel, a source archive, a git repository or a folder."""
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        wanted, options = _split(_PASTED_COMMAND.sub("", text.strip()))
        if not wanted:
            raise ValueError("names nothing to install. Give a wheel, a git URL or a requirement")
        if wanted.startswith(("git@", "ssh://")) or re.match(r"http.*\.git(@|$)", wanted):
            raise ValueError("write a repository as git+https://HOST/PATH@COMMIT, or git+ssh://...")
        if named := _NAMED_LOCATION.fullmatch(wanted):
            return cls(named[1], named[2], options)
        if "/" in wanted or wanted.startswith((".", "~")) or wanted.endswith(_ARCHIVES):
            return cls("", wanted, options)
        if _COMMIT.fullmatch(wanted):
            raise ValueError(f"a commit needs its repository. Write git+URL@{wanted}")
        if _NAME_OF_A_BUILD.fullmatch(wanted) and not options:
            raise ValueError(
                f"'{wanted}' would install a package of that name. Write a nightly as PACKAGE "
                "--pre --extra-index-url URL, and a branch as git+URL@BRANCH"
            )
        if release := as_release(wanted):
            raise ValueError(f"{release} is a version. Give it as engine.version")
        try:
            return cls(str(Requirement(wanted)), None, options)
        except InvalidRequirement:
            raise ValueError(
                f"{without_credentials(wanted)[:80]!r} is not one requirement, wheel or git URL"
            ) from None

    @property
    def requirement(self) -> str:
        return " @ ".join(filter(None, (self.name, self.location)))

    def __str__(self) -> str:
        options = (f"{flag} {shlex.quote(value)}" for flag, value in self.options)
        return " ".join([self.requirement, *options])

    @property
    def shown(self) -> str:
        return without_credentials(str(self))

    @property
    def version(self) -> str | None:
        """The version that the wheel's name or an exact requirement states."""
        if self.location is None:
            return as_release(str(Requirement(self.name).specifier).removeprefix("=="))
        stated = _WHEEL_VERSION.search(unquote(urlsplit(self.location).path))
        return as_release(stated[1]) if stated else None

    def release_of(self, package: str | None) -> str | None:
        """The version, if this only names a release of `package` on the user's own index."""
        if self.location or self.options:
            return None
        asked = Requirement(self.name)
        is_plain = canonicalize_name(asked.name) == package and not asked.extras
        return self.version if is_plain else None


def as_release(text: str) -> str | None:
    """A vendor's spelling is not taken here, since it may be the name of a file or an image."""
    with suppress(ValueError):
        return str(parse_as(Release, str(Version(text))))
    return None


def read_install(text: str, folder: Path) -> str:
    """Check the text, and make its paths absolute from `folder`. Raises ValueError."""
    install = Install.parse(text)
    options = tuple(
        (flag, _located(value, folder) if flag in _LOCATION_OPTIONS else value)
        for flag, value in install.options
    )
    location = install.location and _located(install.location, folder)
    return str(replace(install, location=location, options=options))


def without_credentials(text: str) -> str:
    """Hide the login and the query's values, such as a signature, of each URL in the text."""
    return _QUERY_VALUE.sub(rf"\1{REDACTED}", _LOGIN.sub(REDACTED, text))


def _located(location: str, folder: Path) -> str:
    if "://" in location:
        urlsplit(location)  # refuses a malformed host
        return location
    path = folder / (Path.home() / location[2:] if location.startswith("~/") else location)
    if not path.exists():
        raise ValueError(
            f"{without_credentials(str(path))} does not exist. "
            "A relative path starts from the scenario's folder"
        )
    return os.path.normpath(path.absolute())


def _split(text: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The requirement needs no quotes, though it may have spaces."""
    start = found.start() if (found := _FIRST_OPTION.search(text)) else len(text)
    wanted, options = [text[:start].strip("'\" ")], []
    words: Iterator[str] = iter(shlex.split(text[start:]))
    for word in words:
        if not word.startswith("-"):
            wanted.append(word)
        elif word not in _ALWAYS_IN_EFFECT:
            written, equals, rest = word.partition("=")
            flag, _, value = (_ALIASES.get(written, written) + equals + rest).partition("=")
            if flag not in _VALUE_OPTIONS:
                hint = did_you_mean(flag, _VALUE_OPTIONS).removesuffix(".")
                raise ValueError(f"{flag[:40]} is not an option that kvscope passes to uv. {hint}")
            if not (value := value or next(words, "")):
                raise ValueError(f"{flag} needs a value")
            options.append((flag, value))
    return " ".join(wanted).strip(), tuple(options)
