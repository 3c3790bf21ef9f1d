"""Finds out which build an `engine.install` means at this moment. Nothing is installed here."""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from uv import find_uv_bin

from profiler.capture.package_index import IndexSettings, local_path, remote_fingerprint
from profiler.core.build import digest_of
from profiler.core.errors import InputError, MachineError
from profiler.core.requirement import Install, without_credentials
from profiler.engines.base.install import Source

_GIT_URL = re.compile(r"git\+(?P<url>\w+://[^/]*/[^@#]*)(?:@(?P<ref>[^#]+))?(?P<rest>#.*)?")
_TIMEOUT_S = 600
"""uv may have to download a wheel to learn its checksum."""
_QUOTED_LINES = 6


def pin(install: Install, python_version: str) -> Source:
    if install.location is None:
        return _pin_requirement(install, python_version)
    if git := _GIT_URL.fullmatch(install.location):
        commit = _commit_of(git["url"], git["ref"] or "HEAD")
        pinned = replace(install, location=f"git+{git['url']}@{commit}{git['rest'] or ''}")
        return Source(pinned, digest_of(pinned.shown))
    if path := local_path(install.location):
        content = _local_fingerprint(path)
    else:
        content = remote_fingerprint(install.location, IndexSettings.read().merged)
    return Source(install, digest_of(install.shown, content))


def _pin_requirement(install: Install, python_version: str) -> Source:
    settings, asked = IndexSettings.read(), Requirement(install.name)
    command = [
        *(find_uv_bin(), "--color", "never", "pip", "compile", "-", "--no-deps", "--no-header"),
        *("--no-annotate", "--generate-hashes", "--refresh-package", asked.name),
        *("--python-version", python_version, *(["--no-index"] * settings.merged.no_index)),
    ]
    variables = settings.variables_with(install.options)
    answer = _output_of(command, f"uv finds no build for {install.shown}", variables, install.name)
    if not (found := re.search(r"==(\S+)", answer)):
        raise InputError(f"engine.install: {install.shown} does not apply to this machine.")
    extras = f"[{','.join(sorted(asked.extras))}]" if asked.extras else ""
    pinned = replace(install, name=f"{asked.name}{extras}=={found[1]}")
    return Source(pinned, digest_of(pinned.shown, answer))


def _commit_of(url: str, ref: str) -> str:
    if re.fullmatch(r"[0-9a-f]{40}", ref):
        return ref
    # As for uv, a branch wins over a tag. `^{}` is the commit behind an annotated tag.
    names = (f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", ref)
    answer = _output_of(["git", "ls-remote", "--", url, *names], f"Cannot read {url}")
    commits = {name: commit for commit, name in map(str.split, answer.splitlines())}
    if commit := next(filter(None, map(commits.get, names)), None):
        return commit
    if re.fullmatch(r"[0-9a-f]{7,}", ref):
        return ref
    raise InputError(
        f"engine.install: {without_credentials(url)} has no branch or tag '{ref}'. Name another."
    )


def _local_fingerprint(path: Path) -> str:
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if not path.is_dir():
        raise InputError(f"engine.install: {path} does not exist on this machine.")
    # A build leaves files in its folder, and only git can tell those from the source.
    failure = f"{path} must be a git checkout, so that kvscope can tell when it has changed"
    git = ("git", "-C", str(path))
    listing = (*git, "ls-files", "-z", "--modified", "--others", "--exclude-standard")
    edited = [path / name for name in _output_of(listing, failure).split("\0") if name]
    return digest_of(
        _output_of((*git, "rev-parse", "HEAD"), failure),
        _output_of((*git, "ls-files", "--stage"), failure),
        *(f"{file} {file.is_file() and _local_fingerprint(file)}" for file in edited),
    )


def _output_of(
    command: Sequence[str], failure: str, variables: Mapping[str, str] = {}, text: str = ""
) -> str:
    try:
        with TemporaryDirectory() as folder:  # uv would read the settings of a project here
            done = subprocess.run(
                command,
                input=text,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_S,
                cwd=folder,
                env={**os.environ, "GIT_TERMINAL_PROMPT": "0", **variables},
            )
    except FileNotFoundError:
        raise MachineError(f"engine.install needs {command[0]} on PATH. Install it.") from None
    except subprocess.TimeoutExpired:
        lines = [f"There was no answer in {_TIMEOUT_S} s."]
    else:
        if done.returncode == 0:
            return done.stdout
        lines = done.stderr.strip().splitlines()[-_QUOTED_LINES:]
    message = [f"{failure}. Check engine.install and the network.", *lines]
    raise MachineError(without_credentials("\n  ".join(message)))
