"""A server that someone else started: its pages, and its processes and GPUs if it is local."""

import re
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

import httpx
import psutil

from profiler.capture.devices import find_machine, processes_on
from profiler.core.errors import InputError, KvscopeError
from profiler.core.machine import Machine
from profiler.core.units import MIB
from profiler.engines.registry import all_engines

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
            trust_env=not _is_loopback(url.host),
            verify=ssl.create_default_context() if url.scheme == "https" else False,
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, within_s: float = _TIMEOUT_S) -> str:
        """Raises UnreachableError or StatusError. A page that trickles in is given up too."""
        body, within_s = bytearray(), min(within_s, _TIMEOUT_S)
        deadline = time.monotonic() + within_s
        try:
            with self._http.stream("GET", path, timeout=within_s) as response:
                if not response.is_success:
                    raise StatusError(path, response.status_code)
                stream = response.extensions.get("network_stream")
                host, port, *_ = (stream and stream.get_extra_info("server_addr")) or (None, None)
                self.peer = host if port == self.port else None  # otherwise it is a proxy's
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > _LARGEST_PAGE_BYTES:
                        raise UnreachableError(f"{path} does not end")
                    if time.monotonic() > deadline:
                        raise UnreachableError(f"{path} took more than {within_s:.0f} s")
        except httpx.HTTPError as error:
            raise UnreachableError(str(error) or type(error).__name__) from error
        return body.decode("utf-8", "replace")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class LocalServer:
    command: tuple[str, ...] = ()
    machine: Machine | None = None
    """With only the server's GPUs; None if they are unknown."""
    other_processes: tuple[int | None, ...] = ()
    """For each of those GPUs; None where NVML's list does not show the server."""
    why_no_gpus: str | None = None


def find_local_server(peer: str | None, port: int, gpus: str | None) -> LocalServer:
    """`gpus` is the --gpus option, which is trusted even if the address is not this machine's."""
    is_here = peer is not None and _is_this_machine(peer)
    command, pids = _listener(peer or "", port) if is_here else ((), set())
    if not is_here and gpus is None:
        return LocalServer(why_no_gpus="the server is on another machine")
    try:
        machine = find_machine(gpus)
    except KvscopeError as error:
        if gpus is not None:
            raise
        return LocalServer(command, why_no_gpus=str(error).rstrip("."))
    if not machine.devices:
        return LocalServer(command, why_no_gpus="no GPU is visible here")
    listed = processes_on(machine.devices)
    # A port on this machine may be a tunnel, so a GPU counts only if NVML lists the process.
    own = [each for each in machine.devices if gpus is not None or listed[each.uuid] & pids]
    if not own:
        return LocalServer(
            command,
            why_no_gpus="no GPU here lists the server's processes, as with a container or a "
            "forwarded port; if it does run here, name its GPUs with --gpus",
        )
    others = (len(listed[each.uuid] - pids) if listed[each.uuid] & pids else None for each in own)
    return LocalServer(command, machine.model_copy(update={"devices": tuple(own)}), tuple(others))


def _is_this_machine(peer: str) -> bool:
    own = (each.address for interface in psutil.net_if_addrs().values() for each in interface)
    return ip_address(peer).is_loopback or peer in own


def _listener(peer: str, port: int) -> tuple[tuple[str, ...], set[int]]:
    """Its command line and its whole tree. Another user's process is hidden from us."""
    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.status != psutil.CONN_LISTEN or not each.pid or not each.laddr:
                continue
            if each.laddr.port == port and each.laddr.ip in (peer, "0.0.0.0", "::"):
                process = psutil.Process(each.pid)
                is_router = any(e.launcher.is_router(process.name()) for e in all_engines())
                root = (process.parent() if is_router else None) or process
                tree = {root.pid, *(child.pid for child in root.children(recursive=True))}
                return tuple(process.cmdline()), tree
    return (), set()
