"""kvscope's own code, small enough for a ConfigMap."""

import io
import lzma
import zipfile
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

from packaging.requirements import Requirement

from profiler.core.errors import MachineError

_PACKAGE = Path(__file__).parents[2]
_NOT_FOR_A_TASK = frozenset({"jinja2", "numpy", "pandas", "plotly", "pyarrow"})
_UNSENT_FOLDERS = frozenset({"__pycache__", "html", "examples"})


def bootstrap_files() -> dict[str, str]:
    try:
        declared = map(Requirement, requires("kvscope") or ())
    except PackageNotFoundError as error:
        raise MachineError("kvscope is not installed here. Run `pip install` on it.") from error
    needed = (each for each in declared if not each.marker and each.name not in _NOT_FOR_A_TASK)
    return {
        "bootstrap.py": Path(__file__).with_name("bootstrap.py").read_text("utf-8"),
        "requirements.txt": "".join(f"{each}\n" for each in needed),
    }


def packed_package() -> bytes:
    """The same bytes each time. Compressed as a whole, it is a third smaller than a wheel."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(_PACKAGE.rglob("*")):
            name = path.relative_to(_PACKAGE.parent)
            if path.is_file() and _UNSENT_FOLDERS.isdisjoint(name.parts):
                archive.writestr(zipfile.ZipInfo(name.as_posix()), path.read_bytes())
    return lzma.compress(buffer.getvalue())
