"""The user's package indexes: pip's and uv's settings, and finding and downloading a release.

uv reads its own settings but not pip's, so pip's are passed on to it.
"""

import configparser
import hashlib
import netrc
import os
import re
import shutil
import ssl
import sys
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
from packaging.version import InvalidVersion, Version
from pypi_simple import ACCEPT_JSON_PREFERRED, PYPI_SIMPLE_ENDPOINT, ProjectPage

from profiler.core.errors import InputError, MachineError

_TRUE_WORDS = ("1", "true", "yes", "on")

_VARIABLE_OF_OPTION = {
    "--extra-index-url": ("UV_INDEX", " "),
    "--find-links": ("UV_FIND_LINKS", ","),
    "--index-url": ("UV_DEFAULT_INDEX", None),
    "--index-strategy": ("UV_INDEX_STRATEGY", None),
    "--prerelease": ("UV_PRERELEASE", None),
    "--torch-backend": ("UV_TORCH_BACKEND", None),
}
"""With what separates the items of a list."""

_FILE_NAME = re.compile(r"[^-]+-([^-]+?)(?:\.tar\.gz|-.+\.whl)")
_TIMEOUT_S = 120
_CHECK_THE_INDEX = "Check the network and pip's or uv's index settings, then try again."


@dataclass(frozen=True)
class Sources:
    """Where one tool was told to look for packages."""

    index: str | None = None
    extra_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    cert: str | None = None


@dataclass(frozen=True)
class IndexSettings:
    """For each setting, uv's value wins and pip's fills the gap."""

    uv: Sources
    pip: Sources

    @classmethod
    def read(cls) -> "IndexSettings":
        return cls(_uv_sources(), _pip_sources())

    @property
    def merged(self) -> Sources:
        return Sources(
            self.uv.index or self.pip.index,
            self.uv.extra_indexes or self.pip.extra_indexes,
            self.uv.find_links or self.pip.find_links,
            self.uv.no_index or self.pip.no_index,
            # SSL_CERT_FILE is set for every program; pip's is the one meant for the index.
            self.pip.cert or self.uv.cert,
        )

    @property
    def variables_for_uv(self) -> dict[str, str]:
        """Variables and not flags, so that a password in a URL stays out of `ps` and the log."""
        variables = {}
        if self.pip.index and not self.uv.index:
            variables["UV_DEFAULT_INDEX"] = self.pip.index
        if self.pip.extra_indexes and not self.uv.extra_indexes:
            variables["UV_INDEX"] = " ".join(self.pip.extra_indexes)
            # As pip does. uv would stop at the first index that has any version of a package.
            variables["UV_INDEX_STRATEGY"] = os.environ.get(
                "UV_INDEX_STRATEGY", "unsafe-best-match"
            )
        if self.pip.find_links and not self.uv.find_links:
            variables["UV_FIND_LINKS"] = ",".join(self.pip.find_links)
        if self.pip.cert:
            variables["SSL_CERT_DIR" if Path(self.pip.cert).is_dir() else "SSL_CERT_FILE"] = (
                self.pip.cert
            )
        return variables

    def variables_with(self, options: Iterable[tuple[str, str]]) -> dict[str, str]:
        """With the options of engine.install, whose indexes go before the user's usual ones."""
        variables = self.variables_for_uv
        for flag, given in reversed(list(options)):
            name, separator = _VARIABLE_OF_OPTION[flag]
            value = Path(given).as_uri() if given.startswith("/") else given
            usual = variables.get(name, os.environ.get(name))
            variables[name] = f"{value}{separator}{usual}" if separator and usual else value
        return variables


def _pip_sources() -> Sources:
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_config_files():
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            # The parser's message quotes the line, which may hold a password.
            raise InputError(f"Cannot parse pip's settings in {file}. Correct the file.") from None
    values = {
        key.removeprefix("--").replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
    }

    def setting(name: str) -> str:
        return os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or values.get(name, "")

    def locations(name: str) -> tuple[str, ...]:
        return tuple(map(_absolute, setting(name).split()))

    # pip skips a local index or folder that is not there; uv would stop.
    return Sources(
        next(iter(locations("index-url")), None),
        tuple(filter(_may_exist, locations("extra-index-url"))),
        tuple(filter(_may_exist, locations("find-links"))),
        setting("no-index").lower() in _TRUE_WORDS,
        _absolute(setting("cert")) if setting("cert") else None,
    )


def _pip_config_files() -> Iterator[Path]:
    """In pip's order: a later file overrides an earlier one."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return
    yield from (folder / "pip" / "pip.conf" for folder in _system_config_folders())
    yield Path("/etc/pip.conf")
    if not (named and Path(named).exists()):
        yield Path.home() / ".pip" / "pip.conf"
        yield _user_config_folder() / "pip" / "pip.conf"
    yield Path(sys.prefix) / "pip.conf"
    if named:
        yield Path(named)


def _uv_sources() -> Sources:
    config = _uv_config()
    tables = config.get("index", [])
    defaults = [table["url"] for table in tables if table.get("default")]
    extras = [table["url"] for table in tables if not table.get("default")]
    variable = os.environ.get
    named = f"{variable('UV_INDEX', '')} {variable('UV_EXTRA_INDEX_URL', '')}".split()
    links = [link for link in variable("UV_FIND_LINKS", "").split(",") if link]
    index = variable("UV_DEFAULT_INDEX") or variable("UV_INDEX_URL")
    return Sources(
        _without_name(index) if index else next(iter(defaults), config.get("index-url")),
        (*map(_without_name, named), *extras, *config.get("extra-index-url", ())),
        (*links, *config.get("find-links", ())),
        bool(config.get("no-index")),
        variable("SSL_CERT_FILE") or None,
    )


def _uv_config() -> dict[str, Any]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE_WORDS:
        files = []
    else:
        folders = [Path("/etc"), *_system_config_folders(), _user_config_folder()]
        files = [folder / "uv" / "uv.toml" for folder in folders]
    config: dict[str, Any] = {}
    for file in filter(os.path.isfile, files):
        try:
            table = tomllib.loads(file.read_text())
        except ValueError as error:
            raise InputError(f"Cannot parse {file}: {error}. Correct the file.") from error
        config |= table | table.get("pip", {})
    return config


def local_path(location: str) -> Path | None:
    """Return the path that a location names, or None if it is on a server."""
    if location.startswith("file:"):
        return Path(unquote(urlsplit(location).path))
    return None if "://" in location else Path(location)


def _may_exist(location: str) -> bool:
    path = local_path(location)
    return path is None or path.exists()


def _absolute(location: str) -> str:
    """uv runs in another folder than the one a relative path was meant for."""
    if "://" in location or location.startswith("file:"):
        return location
    return str(Path(location).expanduser().absolute())


def _without_name(index: str) -> str:
    """uv also takes `name=URL`."""
    name, separator, url = index.partition("=")
    return url if separator and "/" not in name else index


def _system_config_folders() -> list[Path]:
    return [Path(name) for name in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]


def _user_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


@dataclass(frozen=True)
class ReleaseFile:
    name: str
    url: str
    listed_at: str
    sha256: str | None = None
    uploaded: datetime | None = None

    @property
    def version(self) -> Version | None:
        match = _FILE_NAME.fullmatch(self.name)
        try:
            return Version(match[1]) if match else None
        except InvalidVersion:
            return None


def list_releases(package: str, sources: Sources) -> list[Version]:
    """Oldest first, without release candidates and development builds."""
    listed, failures = _list_everywhere(package, sources)
    if failures:  # a release that is missing from the list could be the one that is looked for
        raise failures[-1]
    versions = {Version(file.version.public) for file in listed if file.version}
    return sorted(version for version in versions if not version.is_prerelease)


def _list_everywhere(
    package: str, sources: Sources
) -> tuple[list[ReleaseFile], list[MachineError]]:
    indexes = (
        () if sources.no_index else (*sources.extra_indexes, sources.index or PYPI_SIMPLE_ENDPOINT)
    )
    listed: list[ReleaseFile] = []
    failures = []
    for page in (*sources.find_links, *(f"{index.rstrip('/')}/{package}/" for index in indexes)):
        try:
            listed += [
                f for f in _list_files(package, page, sources) if f.name.startswith(f"{package}-")
            ]
        except MachineError as error:
            failures.append(error)
    return listed, failures


def find_release(package: str, version: str, sources: Sources) -> list[ReleaseFile]:
    """Return the release's files. An index that is down matters only if no other has them."""
    listed, failures = _list_everywhere(package, sources)
    if files := [file for file in listed if file.version == Version(version)]:
        return files
    if failures:
        raise failures[-1]
    known = sorted({file.version for file in listed if file.version})
    if not known:
        raise MachineError(f"The package index has no {package} at all. {_CHECK_THE_INDEX}")
    earlier = [release for release in known if release < Version(version)]
    nearest = ", ".join(map(str, known[max(len(earlier) - 2, 0) : len(earlier) + 2]))
    raise InputError(
        f"The package index has no {package} {version}. Ask for another; the nearest are {nearest}."
    )


def download(file: ReleaseFile, target: Path, sources: Sources) -> None:
    """Put the file at `target` only once it is complete."""
    draft = target.with_name(f"{target.name}.part")
    if path := local_path(file.url):
        shutil.copyfile(path, draft)
    else:
        with _get(file.url, file.listed_at, sources) as response, draft.open("wb") as output:
            response.raise_for_status()
            output.writelines(response.iter_bytes())
    with draft.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    if file.sha256 and digest != file.sha256.lower():
        draft.unlink()
        raise MachineError(
            f"{file.name} does not have the checksum that its index gives. {_CHECK_THE_INDEX}"
        )
    draft.replace(target)


def remote_fingerprint(url: str, sources: Sources) -> str:
    """It changes when the file does. The file is read only if its server offers no other sign."""
    with _get(url, url, sources) as response:
        headers = response.raise_for_status().headers
        if "etag" in headers:
            return headers["etag"]
        digest = hashlib.sha256()
        for chunk in response.iter_bytes():
            digest.update(chunk)
        return digest.hexdigest()


def _list_files(package: str, location: str, sources: Sources) -> list[ReleaseFile]:
    if path := local_path(location):
        return _list_local_files(package, path.absolute())
    with _get(location, location, sources) as response:
        if response.status_code == httpx.codes.NOT_FOUND:
            return []
        response.raise_for_status().read()
        if "json" in response.headers.get("content-type", ""):
            page = ProjectPage.from_json_data(response.json(), str(response.url))
        else:
            page = ProjectPage.from_html(package, response.text, str(response.url))
    return _files_on(page, location)


def _list_local_files(package: str, path: Path) -> list[ReleaseFile]:
    index = path / "index.html" if path.is_dir() else path
    if index.is_file():
        page = ProjectPage.from_html(package, index.read_bytes(), index.as_uri())
        return _files_on(page, str(path))
    return [ReleaseFile(file.name, file.as_uri(), str(path)) for file in path.glob("*")]


def _files_on(page: ProjectPage, location: str) -> list[ReleaseFile]:
    return [
        ReleaseFile(file.filename, file.url, location, file.digests.get("sha256"), file.upload_time)
        for file in page.packages
    ]


@contextmanager
def _get(url: str, index: str, sources: Sources) -> Iterator[httpx.Response]:
    shown = re.sub(r"//[^/]*@|\?.*", lambda found: "//" if found[0][0] == "/" else "", url)
    try:
        with httpx.stream(
            "GET",
            url,
            headers={"Accept": ACCEPT_JSON_PREFERRED if url == index else "*/*"},
            auth=_credentials(httpx.URL(url), httpx.URL(index)),
            verify=_trust(sources.cert),
            timeout=_TIMEOUT_S,
            follow_redirects=True,
        ) as response:
            yield response
    except httpx.HTTPStatusError as error:
        # Not chained: httpx's message holds the URL with its password.
        status = error.response.status_code
        raise MachineError(f"{shown} answered HTTP {status}. {_CHECK_THE_INDEX}") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise MachineError(f"Cannot read {shown}: {error}. {_CHECK_THE_INDEX}") from error


def _credentials(url: httpx.URL, index: httpx.URL) -> httpx.Auth | None:
    """An index's password is also used for its files, but is sent to no other server."""
    if index.userinfo and (url.scheme, url.netloc) == (index.scheme, index.netloc):
        return httpx.BasicAuth(index.username, index.password)
    try:
        return httpx.NetRCAuth()
    except (OSError, netrc.NetrcParseError):
        return None


def _trust(cert: str | None) -> ssl.SSLContext | bool:
    if cert is None:
        return True
    try:
        if Path(cert).is_dir():
            return ssl.create_default_context(capath=cert)
        return ssl.create_default_context(cafile=cert)
    except OSError as error:
        raise MachineError(
            f"Cannot load the certificates in {cert}: {error}. "
            "Correct pip's `cert` setting or SSL_CERT_FILE."
        ) from error
