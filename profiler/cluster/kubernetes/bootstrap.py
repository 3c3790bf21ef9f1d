"""Starts kvscope in an engine's image, which does not have it. It imports nothing of ours.

It unpacks the package that lies beside it, and installs the few libraries that a task needs, into
the folder KVSCOPE_SCRATCH. Neither goes on PYTHONPATH, so the engine keeps its own libraries.
"""

import importlib
import io
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def _installer() -> list[str]:
    has_pip = (
        subprocess.run([sys.executable, "-m", "pip", "-V"], capture_output=True).returncode == 0
    )
    if has_pip:
        return [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    sys.exit("The image has neither pip nor uv. Install kvscope in it, and set has_kvscope.")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            "kvscope needs Python 3.11. Name one with kubernetes.python, or use a newer image."
        )
    sent = Path(sys.argv[0]).parent
    target = tempfile.mkdtemp(prefix="kvscope-", dir=os.environ["KVSCOPE_SCRATCH"])
    wanted = ["--quiet", "--target", target, "--requirement", str(sent / "requirements.txt")]
    if subprocess.run([*_installer(), *wanted], stdout=sys.stderr).returncode:
        sys.exit("Cannot install kvscope's libraries. Set PIP_INDEX_URL under kubernetes.env.")
    package = lzma.decompress((sent / "kvscope.zip.xz").read_bytes())
    zipfile.ZipFile(io.BytesIO(package)).extractall(target)
    sys.path[0] = target
    importlib.invalidate_caches()
    importlib.import_module("profiler.cli.main").main()


if __name__ == "__main__":
    main()
