"""The lines of `kvscope doctor` on container runtimes. The default run needs none."""

import shutil
import subprocess

from profiler.core.check import Check

_QUERIES = {
    "docker": ("version", "--format", "{{.Server.Version}}"),
    "apptainer": ("version",),
}
_QUERY_TIMEOUT_S = 10


def runtime_checks() -> list[Check]:
    return [_runtime(name) for name in _QUERIES if shutil.which(name)]


def _runtime(name: str) -> Check:
    try:
        done = subprocess.run(
            (name, *_QUERIES[name]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_QUERY_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        complaint = str(error)
    else:
        if done.returncode == 0:
            return Check(name.title(), "ok", f"{done.stdout.strip()}, for engine.image")
        complaint = done.stderr.strip().partition("\n")[0]
    next_step = f"Before using engine.image, get `{name} version` to work for your user."
    return Check(name.title(), "warning", f"it does not answer: {complaint}", next_step)
