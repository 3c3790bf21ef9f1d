"""A vLLM plugin that keeps torch's rendezvous on loopback. It runs in vLLM's own environment.

Data-parallel engines meet at a TCPStore, which has no authentication and listens on every address,
whatever host it is given. It does take a socket that is already bound.
"""

from __future__ import annotations

import socket
from typing import Any

from torch.distributed import TCPStore

_LOOPBACK = "127.0.0.1"
_LEADING_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout")
_torch_init = TCPStore.__init__


def _init_on_loopback(store: TCPStore, *args: Any, **options: Any) -> None:
    options |= dict(zip(_LEADING_PARAMETERS, args, strict=False))
    is_ours = options.get("is_master") and options["host_name"] == _LOOPBACK
    if is_ours and options.get("master_listen_fd") is None:
        options |= _bound_socket(options["port"])
    _torch_init(store, **options)


def _bound_socket(port: int) -> dict[str, Any]:
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError:
        return {}  # torch shares a store that this process has there, or else reports the clash
    bound = listener.getsockname()[1]
    return {"port": bound, "master_listen_fd": listener.detach(), "use_libuv": False}


def register() -> None:
    TCPStore.__init__ = _init_on_loopback
