"""A package index on loopback, tiny packages for it, and a compiler that can be held up."""

import base64
import hashlib
import io
import json
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PYTHON = sys.executable
RELEASE_DAY = "2026-01-10T12:00:00Z"
MAIN = "def main():\n    import transformers\n    print('transformers', transformers.VERSION)\n"

# Just enough of a source release for each patch to find its anchor.
SOURCE = {
    "vllm/__init__.py": "",
    "vllm/entrypoints/cli/main.py": MAIN,
    "vllm/platforms/cpu.py": (
        "def refuses(cls):\n"
        "    if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:\n"
        "        return True\n"
        "def standalone(cls):\n"
        "    return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86\n"
        "def wide():\n"
        "    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()\n"
    ),
    "vllm/_cpu_ops.py": "def fp8():\n    return bool(torch.ops._C.cpu_has_amx_fp8())\n",
    "csrc/core/registration.h": "#include <Python.h>\n",
    "csrc/cpu/torch_bindings.cpp": (
        "#if OTHER\n#endif\n#if A || \\\n    B\n// release oneDNN\n#endif\nREGISTER_EXTENSION(X)\n"
    ),
    "csrc/cpu/generate_cpu_attn_dispatch.py": "ISA_FOR_FP8 = ['VEC']\n",
    "requirements/common.txt": "transformers\n",
}


def source_release(files=SOURCE):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"vllm-0/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Index:
    def __init__(self):
        self.files = {}
        self.requests = []
        self.login = None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, content=b"", uploaded=RELEASE_DAY, sha256=None):
        self.files[name] = (content, uploaded, sha256 or hashlib.sha256(content).hexdigest())

    def add_wheel(self, name, version, files=None, requires=(), uploaded=RELEASE_DAY):
        info = f"{name}-{version}.dist-info"
        contents = {
            **(files or {f"{name}.py": f"VERSION = '{version}'"}),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        if name == "vllm":
            script = "[console_scripts]\nvllm = vllm.entrypoints.cli.main:main\n"
            contents[f"{info}/entry_points.txt"] = script
        contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in contents)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as wheel:
            for path, text in contents.items():
                wheel.writestr(path, text)
        self.add(f"{name}-{version}-py3-none-any.whl", buffer.getvalue(), uploaded)

    def stock(self):
        """vLLM 0.35.0 and what it needs, with a transformers that came out months later."""
        package = {"vllm/__init__.py": "", "vllm/entrypoints/cli/main.py": MAIN}
        torch = {"torch/__init__.py": "class ops:\n    load_library = open\n"}
        self.add("vllm-0.35.0.tar.gz", source_release())
        self.add_wheel("vllm", "0.35.0", package, requires=["transformers", "torch==2.13.0"])
        self.add_wheel("torch", "2.13.0", torch, requires=["triton"])
        self.add_wheel("torch", "2.13.0+cpu", torch)
        self.add_wheel("numba", "0.65.0")
        self.add_wheel("setuptools", "80.0")
        self.add_wheel("triton", "3.0")
        self.add_wheel("transformers", "1.0")
        self.add_wheel("transformers", "2.0", uploaded="2026-06-01T00:00:00Z")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        index.requests.append((self.path, self.headers["Authorization"]))
        expected = index.login and f"Basic {base64.b64encode(index.login.encode()).decode()}"
        folder, name = self.path.replace("%2B", "+").strip("/").split("/")
        listed = [
            {
                "filename": file,
                "url": f"{index.root}/files/{file}",
                "hashes": {"sha256": sha256},
                "upload-time": uploaded,
            }
            for file, (_, uploaded, sha256) in index.files.items()
            if file.startswith(f"{name}-")
        ]
        if expected and self.headers["Authorization"] != expected:
            self._answer(401)
        elif folder == "files" and name in index.files:
            self._answer(200, index.files[name][0])
        elif listed:
            page = {"meta": {"api-version": "1.0"}, "name": name, "files": listed}
            self._answer(200, json.dumps(page).encode(), "application/vnd.pypi.simple.v1+json")
        else:
            self._answer(404)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, body=b"", content_type="application/octet-stream"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


_COMPILER = """#!/bin/sh
here=${0%/*}
[ "$1" = -dumpversion ] && { read -r version < "$here/version"; echo "$version"; exit; }
while [ "$1" != -o ]; do shift; done
unit=${2##*/}; unit=${unit%%.*}
echo "$unit" >> "$here/calls"
echo half > "$2"
[ -e "$here/fail-$unit" ] && { echo "error: no such intrinsic"; exit 1; }
# A child of its own, as a real compiler driver has.
sh -c 'echo $$ > "$0/pid-$1"; while [ -e "$0/hold-$1" ]; do sleep 0.05; done' "$here" "$unit"
echo whole > "$2"
"""


class Compiler:
    """Fails on a unit while `fail-UNIT` is in its folder, and waits while `hold-UNIT` is."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.program = folder / "g++"
        self.program.write_text(_COMPILER)
        self.program.chmod(0o755)
        (folder / "version").write_text("12.2.0\n")
        (folder / "calls").touch()

    @property
    def calls(self):
        return (self.folder / "calls").read_text().split()
