"""Finds the processes and GPUs of a server that someone else started on this machine."""

from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from profiler.capture.devices import find_machine, processes_on
from profiler.core.errors import KvscopeError
from profiler.core.machine import Machine
from profiler.engines.registry import all_engines


@dataclass(frozen=True)
class LocalServer:
    command: tuple[str, ...] = ()
    machine: Machine | None = None
    """With only the server's GPUs; None if they are unknown."""
    other_processes: tuple[int | None, ...] = ()
    """For each of those GPUs; None where NVML's list does not show the server."""
    why_no_gpus: str | None = None


def find_local_server(peer: str | None, port: int, gpus: str | None) -> LocalServer:
    """`gpus` is the user's word on the server's GPUs, and is taken wherever the address leads."""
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
    # A port on this machine may be a tunnel, so only a process that NVML lists settles it.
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
