"""Builds vLLM for a CPU from its source release: the AVX2 kernels, and a wheel that has them."""

import base64
import csv
import hashlib
import io
import shutil
import subprocess
import time
import zipfile
from collections.abc import Collection
from pathlib import Path

from profiler.core.errors import MachineError
from profiler.engines.base.install import TORCH, InstallContext, prefer_cpu_torch
from profiler.engines.vllm.install import cpu_source
from profiler.engines.vllm.install.prerequisites import find_compiler

# The versions that the build is tested with. vLLM's own requirements/cpu.txt needs packages that
# are on no index.
_PINNED = (TORCH, "numba==0.65.0")
_WHEEL_TAG = "py3-none-linux_x86_64"
# Parsing torch's headers costs more than most of the kernels, so the sources are compiled as two
# units of about equal cost. fla and torch_bindings repeat default arguments and cannot share one.
UNITS = {
    "attention": ("cpu_attn", "torch_bindings"),
    "layers": (
        "activation",
        "block_table",
        "cpu_fused_moe",
        "cpu_isa",
        "dynamic_4bit_int_moe_cpu",
        "fp8_quant",
        "input_batch",
        "layernorm",
        "mamba_cpu",
        "mla_decode",
        "pos_encoding",
        "sampling_kernels",
        "spec_decode_utils",
        "utils",
        "sgl-kernels/fla",
    ),
}
_FLAGS = (
    *("-std=c++20", "-O1", "-w", "-pipe", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
    *("-DNDEBUG", "-DTORCH_EXTENSION_NAME=_C", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED"),
    "-DVLLM_STANDALONE_CPU_MRV2",
)
_LOAD_LIBRARY = "import sys, torch; torch.ops.load_library(sys.argv[1])"
_TRY_ANOTHER_COMPILER = "g++ 12 is known to work; set CXX to choose a compiler."
_POLL_S = 0.1


def install_cpu_build(context: InstallContext) -> None:
    environment = context.environment
    released = context.release_date("vllm")
    source = _fetch_source(context)

    context.create_environment()
    context.announce("Installing PyTorch and vLLM's other packages")
    prefer_cpu_torch(context)
    # The usual Triton has no CPU backend, and the build does without one.
    excluded = environment.scratch / "excluded.txt"
    excluded.write_text("triton\n")
    common = source / "requirements" / "common.txt"
    context.install_as_of(released, "--excludes", excluded, *_PINNED, "-r", common)

    _build_kernels(context, source)
    # vLLM picks its CPU platform by the `+cpu` in its version.
    wheel = _write_wheel(source, f"{environment.version}+cpu", environment.scratch)
    context.install("--no-deps", "--no-index", "--no-cache", wheel)


def _fetch_source(context: InstallContext) -> Path:
    environment = context.environment
    archive = environment.scratch / "vllm.tar.gz"
    if not archive.exists():
        context.download_source("vllm", archive)
    source = environment.scratch / "source"
    if source.exists():
        shutil.rmtree(source)
    try:
        cpu_source.unpack(archive, source)
        cpu_source.patch(source)
    except MachineError:
        archive.unlink()  # Or the next try would fail on the same copy.
        raise
    return source


def _build_kernels(context: InstallContext, source: Path) -> None:
    environment = context.environment
    compiler = find_compiler()
    if compiler is None:
        raise MachineError(f"The C++ compiler is gone. {_TRY_ANOTHER_COMPILER}")
    context.announce("Compiling vLLM's CPU kernels, a minute or two")
    kernels = source / "csrc" / "cpu"
    if not context.succeeds([environment.python, kernels / "generate_cpu_attn_dispatch.py"]):
        raise context.failure("vLLM's attention code generator failed", "Try again.")

    torch = environment.site_packages / "torch"
    folders = (
        _write_lean_torch_header(environment.scratch),
        kernels,
        kernels.parent,
        torch / "include",
        torch / "include" / "torch" / "csrc" / "api" / "include",
    )
    objects = _compile(context, [*compiler, *_FLAGS, *(f"-I{folder}" for folder in folders)])

    library = source / "vllm" / "_C_AVX2.abi3.so"
    linked = ("-fopenmp", f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10")
    if not (
        context.succeeds([*compiler, "-shared", *objects, "-o", library, *linked])
        # vLLM only warns about a library that does not load, and fails obscurely much later.
        and context.succeeds([environment.python, "-c", _LOAD_LIBRARY, library])
    ):
        for file in objects:
            file.unlink()  # They may be the cause, and the next try may have another compiler.
        raise context.failure("vLLM's CPU kernels do not link or load", _TRY_ANOTHER_COMPILER)


def _write_lean_torch_header(scratch: Path) -> Path:
    """Replace <torch/all.h>: the kernels use tensors, not torch's layers and optimizers."""
    header = scratch / "include" / "torch" / "all.h"
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text("#include <torch/types.h>\n")
    return header.parents[1]


def _compile(context: InstallContext, compiler: list[str]) -> list[Path]:
    """Compile at once the units that an earlier try did not finish."""
    objects = {name: context.environment.scratch / f"{name}.o" for name in UNITS}
    running = {}
    for name, target in objects.items():
        if not target.exists():
            unit = target.with_suffix(".cpp")
            unit.write_text("".join(f'#include "{file}.cpp"\n' for file in UNITS[name]))
            draft = target.with_suffix(".part")
            running[context.start([*compiler, "-c", unit, "-o", draft])] = target
    started = len(running)
    while running:
        process = _first_to_end(running)
        target = running.pop(process)
        if process.returncode != 0:
            raise context.failure(
                "vLLM's CPU kernels did not compile",
                f"The build needs about 4 GiB of memory. {_TRY_ANOTHER_COMPILER}",
                commands=started,
            )
        target.with_suffix(".part").replace(target)
        context.announce(f"Compiled part {len(UNITS) - len(running)} of {len(UNITS)}")
    return list(objects.values())


def _first_to_end(processes: Collection["subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
    while True:
        for process in processes:
            if process.poll() is not None:
                return process
        time.sleep(_POLL_S)


def _write_wheel(source: Path, version: str, folder: Path) -> Path:
    """vLLM's own setup.py would need CMake and Rust."""
    info = f"vllm-{version}.dist-info"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: kvscope\nRoot-Is-Purelib: false\n"
        f"Tag: {_WHEEL_TAG}\n",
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

    path = folder / f"vllm-{version}-{_WHEEL_TAG}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in (contents | {f"{info}/RECORD": record.getvalue().encode()}).items():
            wheel.writestr(name, content)
    return path


def _digest(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.rstrip(b'=').decode()}"
