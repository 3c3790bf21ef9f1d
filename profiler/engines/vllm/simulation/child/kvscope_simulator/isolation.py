"""Keeps a simulated start off the network, away from a real GPU, and from running compilers.

It guards against vLLM's ordinary behaviour, and is no sandbox for a model's own code.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-ml)\.so")


def isolate() -> None:
    # Compiled libraries see that no GPU may be used. vLLM reads Python's copy, and sees no limit.
    os.environ.pop(_VISIBLE_DEVICES, None)
    os.putenv(_VISIBLE_DEVICES, "")
    _replace_the_toolkit()
    sys.addaudithook(_refuse)


def _replace_the_toolkit() -> None:
    """vLLM chooses kernels by which compilers it finds, and the official image has both.

    Empty files stand for them, so that the result is the same with or without a CUDA toolkit.
    """
    programs = Path.home() / "cuda" / "bin"
    programs.mkdir(parents=True)
    for name in ("nvcc", "ninja"):
        (programs / name).touch(mode=0o700)
    os.environ.update(CUDA_HOME=str(programs.parent), PATH=str(programs))


def _refuse(event: str, args: tuple[Any, ...]) -> None:
    """Each error is the one that a host without that network, program or driver would give."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(args[1], tuple)):
        address = args[0] if event == "socket.getaddrinfo" else args[1][0]
        raise ConnectionRefusedError(f"A simulated start opens no connection ({address}).")
    if event in ("subprocess.Popen", "os.system"):
        raise FileNotFoundError(f"A simulated start runs no other program ({args[0]}).")
    if event == "ctypes.dlopen" and _DRIVER_LIBRARY.search(str(args[0])):
        raise OSError(f"A simulated start does not load the GPU's driver ({args[0]}).")
