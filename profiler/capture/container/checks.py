"""The lines of `kvscope doctor` on TGI and containers. The default run needs neither."""

import shutil
import subprocess
from collections.abc import Iterator

from profiler.capture.install.for_tgi import LAUNCHER, USE_AN_IMAGE, reported_version
from profiler.core.check import Check

_QUERIES = {
    "docker": ("version", "--format", "{{.Server.Version}}"),
    "apptainer": ("version",),
}
_QUERY_TIMEOUT_S = 10


def tgi_and_container_checks() -> Iterator[Check]:
    runtimes = [_runtime(name) for name in _QUERIES if shutil.which(name)]
    yield from runtimes
    if launcher := shutil.which(LAUNCHER):
        yield Check("TGI", "ok", f"{reported_version(launcher) or 'unknown version'} at {launcher}")
    elif any(runtime.status == "ok" for runtime in runtimes):
        yield Check("TGI", "ok", "it can run in its container image (engine.image)")
    else:
        yield Check(
            "TGI",
            "warning",
            f"no {LAUNCHER}, and no Docker or Apptainer to run an image",
            f"To measure TGI, install either runtime and {USE_AN_IMAGE}",
        )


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
