"""Reads pages from a server that someone else runs. It only ever sends GET."""

import re
import ssl
from ipaddress import ip_address

import httpx

from profiler.core.errors import InputError
from profiler.core.units import MIB

_TIMEOUT_S = 10
_LARGEST_PAGE_BYTES = 32 * MIB
_ROUTE = re.compile(r"(?:/v1(?:/models|/(?:chat/)?completions)?|/metrics|/health|/info)?/*$")


class UnreachableError(ConnectionError):
    pass


class StatusError(ConnectionError):
    def __init__(self, path: str, status: int) -> None:
        super().__init__(f"{path} answered HTTP {status}")
        self.status = status


def parse_address(text: str) -> httpx.URL:
    """Take a server's address, or that of one of its routes."""
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
        is_valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise InputError("That is not a server's address. Give one like http://localhost:8000.")
    return url.copy_with(path=_ROUTE.sub("", url.path, count=1), query=None, fragment=None)


class Remote:
    def __init__(self, url: httpx.URL, api_key: str | None) -> None:
        self.address = str(url.copy_with(userinfo=b"")).rstrip("/")
        self.port = url.port or (443 if url.scheme == "https" else 80)
        self.peer: str | None = None
        """The IP address that answered."""
        # Redirects are not followed, so the key goes nowhere else.
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_TIMEOUT_S,
            trust_env=not _is_loopback(url.host),
            verify=ssl.create_default_context() if url.scheme == "https" else False,
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> str:
        """Raises UnreachableError or StatusError."""
        body = bytearray()
        try:
            with self._http.stream("GET", path) as response:
                if not response.is_success:
                    raise StatusError(path, response.status_code)
                stream = response.extensions.get("network_stream")
                host, port, *_ = (stream and stream.get_extra_info("server_addr")) or (None, None)
                self.peer = host if port == self.port else None  # otherwise it is a proxy's
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > _LARGEST_PAGE_BYTES:
                        raise UnreachableError(f"{path} does not end")
        except httpx.HTTPError as error:
            raise UnreachableError(str(error) or type(error).__name__) from error
        return body.decode("utf-8", "replace")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"
