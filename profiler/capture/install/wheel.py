"""Packs the built `vllm` package as a wheel. Its own setup.py would need CMake and Rust."""

import base64
import csv
import hashlib
import io
import zipfile
from pathlib import Path

_TAG = "py3-none-linux_x86_64"


def write_wheel(source: Path, version: str, folder: Path) -> Path:
    info = f"vllm-{version}.dist-info"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: kvscope\nRoot-Is-Purelib: false\nTag: {_TAG}\n",
        "entry_points.txt": "[console_scripts]\nvllm = vllm.entrypoints.cli.main:main\n",
    }
    contents = {
        file.relative_to(source).as_posix(): file.read_bytes()
        for file in sorted((source / "vllm").rglob("*"))
        if file.is_file()
    } | {f"{info}/{name}": text.encode() for name, text in metadata.items()}
    record = io.StringIO()
    rows = [(name, _digest(content), len(content)) for name, content in contents.items()]
    csv.writer(record).writerows([*rows, (f"{info}/RECORD", "", "")])

    path = folder / f"vllm-{version}-{_TAG}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in (contents | {f"{info}/RECORD": record.getvalue().encode()}).items():
            wheel.writestr(name, content)
    return path


def _digest(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.rstrip(b'=').decode()}"
