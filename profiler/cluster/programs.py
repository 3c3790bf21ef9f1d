"""Calls a scheduler's own programs. No shell is involved."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

from profiler.core.errors import MachineError

_TIMEOUT_S = 300


def call(
    command: Sequence[str],
    next_step: str,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    into: IO[bytes] | None = None,
) -> str:
    """Return its output, unless that goes `into` a file, which may take any time."""
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(stdin),
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            timeout=None if into else _TIMEOUT_S,
        )
    except FileNotFoundError as error:
        raise MachineError(
            f"{command[0]} is not on PATH. Install it or use a host that has it; "
            "`submit --dry-run` needs none."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise MachineError(f"{command[0]} gave no answer in {_TIMEOUT_S} s. Try again.") from error
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[-600:].rstrip(".")
        raise MachineError(f"{command[0]} failed: {said}. {next_step}")
    return (done.stdout or b"").decode(errors="replace")
