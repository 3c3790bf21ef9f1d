"""Compiles vLLM's AVX2 kernels into the library that its CPU platform loads."""

import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from profiler.capture.install.prerequisites import find_compiler
from profiler.capture.install.workshop import Workshop
from profiler.core.errors import MachineError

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


def build(workshop: Workshop, source: Path) -> None:
    environment = workshop.environment
    compiler = find_compiler()
    if compiler is None:
        raise MachineError(f"The C++ compiler is gone. {_TRY_ANOTHER_COMPILER}")
    workshop.announce("Compiling vLLM's CPU kernels, a minute or two")
    kernels = source / "csrc" / "cpu"
    if not workshop.succeeds([environment.python, kernels / "generate_cpu_attn_dispatch.py"]):
        raise workshop.failure("vLLM's attention code generator failed", "Try again.")

    torch = environment.site_packages / "torch"
    folders = (
        _write_lean_torch_header(environment.scratch),
        kernels,
        kernels.parent,
        torch / "include",
        torch / "include" / "torch" / "csrc" / "api" / "include",
    )
    objects = _compile(workshop, [*compiler, *_FLAGS, *(f"-I{folder}" for folder in folders)])

    library = source / "vllm" / "_C_AVX2.abi3.so"
    linked = ("-fopenmp", f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10")
    if not (
        workshop.succeeds([*compiler, "-shared", *objects, "-o", library, *linked])
        # vLLM only warns about a library that does not load, and fails obscurely much later.
        and workshop.succeeds([environment.python, "-c", _LOAD_LIBRARY, library])
    ):
        for file in objects:
            file.unlink()  # They may be the cause, and the next try may have another compiler.
        raise workshop.failure("vLLM's CPU kernels do not link or load", _TRY_ANOTHER_COMPILER)


def _write_lean_torch_header(scratch: Path) -> Path:
    """Stand in for <torch/all.h>: the kernels use tensors, not torch's layers and optimizers."""
    header = scratch / "include" / "torch" / "all.h"
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text("#include <torch/types.h>\n")
    return header.parents[1]


def _compile(workshop: Workshop, compiler: list[str]) -> list[Path]:
    """Compile at once the units that an earlier try did not finish."""
    objects = {name: workshop.environment.scratch / f"{name}.o" for name in UNITS}
    running = {}
    for name, target in objects.items():
        if not target.exists():
            unit = target.with_suffix(".cpp")
            unit.write_text("".join(f'#include "{file}.cpp"\n' for file in UNITS[name]))
            draft = target.with_suffix(".part")
            running[workshop.start([*compiler, "-c", unit, "-o", draft])] = target
    started = len(running)
    while running:
        process = _first_to_end(running)
        target = running.pop(process)
        if process.returncode != 0:
            raise workshop.failure(
                "vLLM's CPU kernels did not compile",
                f"The build needs about 4 GiB of memory. {_TRY_ANOTHER_COMPILER}",
                commands=started,
            )
        target.with_suffix(".part").replace(target)
        workshop.announce(f"Compiled part {len(UNITS) - len(running)} of {len(UNITS)}")
    return list(objects.values())


def _first_to_end(processes: Collection["subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
    while True:
        for process in processes:
            if process.poll() is not None:
                return process
        time.sleep(_POLL_S)
