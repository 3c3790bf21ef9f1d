"""Learns which engine a command would start, without running the command or importing it."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

_PYTHON_NAME = re.compile(r"python[\d.]*t?")
_ENTRY_POINT = re.compile(r"^from vllm\.(entrypoints\.cli\.main|scripts) import main$", re.M)
# What pip and uv write in place of a shebang that is too long or must survive a move.
_SHELL_TRAMPOLINE = "'''exec' "
_OTHER_HARDWARE = re.compile(r"cpu|rocm|xpu|tpu|neuron|gaudi|hpu|empty")
# The working directory leaves the path first: a checkout of vLLM there is not what would run.
_PRINT_VERSION = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from importlib.metadata import version; print(version(sys.argv[1]))"
)
_QUERY_TIMEOUT_S = 20


@dataclass(frozen=True)
class Build:
    version: str
    """Without its local part, such as `+cpu`."""
    hardware: str
    """`cuda`, `cpu`, `rocm` and so on."""


def identify(command: Sequence[str]) -> Build | None:
    """Return None unless the command is vLLM's own entry point or `python -m vllm...`."""
    program = shutil.which(command[0])
    if program is None:
        return None
    if is_python(program):
        python = program if _runs_vllm_module(command[1:]) else None
    else:
        python = _interpreter_of_entry_point(Path(program))
    return _installed_build(python) if python else None


def _runs_vllm_module(arguments: Sequence[str]) -> bool:
    rest = list(arguments)
    while rest and re.fullmatch(r"-[uBO]+", rest[0]):  # These do not change what is imported.
        del rest[0]
    return len(rest) > 1 and rest[0] == "-m" and rest[1].split(".")[0] == "vllm"


def _interpreter_of_entry_point(script: Path) -> str | None:
    try:
        with script.open("rb") as file:
            text = file.read(4096).decode(errors="replace")
        if not text.startswith("#!") or not _ENTRY_POINT.search(text):
            return None
        shebang, second_line = text.splitlines()[:2]
        if not second_line.startswith(_SHELL_TRAMPOLINE):
            words = shebang[2:].split()
        elif "$(dirname" in second_line:
            words = [str(script.resolve().with_name("python"))]
        else:
            words = shlex.split(second_line)[1:]
    except (OSError, ValueError):
        return None
    python = next((word for word in words if is_python(word)), None)
    return shutil.which(python) if python else None


def is_python(program: str) -> bool:
    return bool(_PYTHON_NAME.fullmatch(Path(program).name))


def installed_version(python: str, package: str) -> Version | None:
    try:
        answer = subprocess.run(
            [python, "-c", _PRINT_VERSION, package],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_QUERY_TIMEOUT_S,
            check=True,
        )
        return Version(answer.stdout.decode(errors="replace").strip().rpartition("\n")[2])
    except (OSError, subprocess.SubprocessError, InvalidVersion):
        return None


def _installed_build(python: str) -> Build | None:
    if (version := installed_version(python, "vllm")) is None:
        return None
    if named := _OTHER_HARDWARE.search(version.local or ""):
        return Build(version.public, named[0])
    return Build(version.public, "cpu" if sys.platform == "darwin" else "cuda")
