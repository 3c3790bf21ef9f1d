"""Finds a release on the user's package indexes, and downloads its files."""

import hashlib
import netrc
import re
import shutil
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import httpx
from packaging.version import InvalidVersion, Version
from pypi_simple import ACCEPT_JSON_PREFERRED, PYPI_SIMPLE_ENDPOINT, ProjectPage

from profiler.capture.install.index_settings import Sources, local_path
from profiler.core.errors import InputError, MachineError

_FILE_NAME = re.compile(r"[^-]+-([^-]+?)(?:\.tar\.gz|-.+\.whl)")
_TIMEOUT_S = 120
_CHECK_THE_INDEX = "Check the network and pip's or uv's index settings, then try again."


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


def find_release(package: str, version: str, sources: Sources) -> list[ReleaseFile]:
    """Return the release's files. An index that is down matters only if no other has them."""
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
    """Put the file at `target` only once it is whole."""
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
    """An index's password also opens its files, but goes to no other server."""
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
