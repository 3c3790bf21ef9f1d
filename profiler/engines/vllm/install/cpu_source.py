"""Unpacks vLLM's source release and adapts it to a build that needs only a C++ compiler."""

import re
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from profiler.core.errors import MachineError

_NEEDED_FOLDERS = ("vllm", "csrc", "requirements")


@dataclass(frozen=True)
class Patch:
    purpose: str
    file: str
    anchor: str
    """A regular expression that must match exactly once."""
    replacement: str


PATCHES = (
    Patch(
        "allow x86 without Triton",
        "vllm/platforms/cpu.py",
        r"(?<=if )cls\.get_cpu_architecture\(\) == CpuArchEnum\.X86 and not HAS_TRITON",
        "False",
    ),
    Patch(
        "use the model runner that other CPUs without Triton get",
        "vllm/platforms/cpu.py",
        r"(?<=return not HAS_TRITON) and .*X86",
        "",
    ),
    Patch(
        "hide AMX-FP8, whose kernels are not built",
        "vllm/_cpu_ops.py",
        r"bool\(torch\.ops\._C\.cpu_has_amx_fp8\(\)\)",
        "False",
    ),
    Patch(
        "leave oneDNN out, so that vLLM falls back to torch's linear layers",
        "csrc/cpu/torch_bindings.cpp",
        r"#if (?:.*\\\n)*.*\n(?=.*release oneDNN)",
        "#if 0\n",
    ),
    # vLLM loads the library for the operators that it registers, and expects no module in it.
    Patch(
        "define no Python module",
        "csrc/cpu/torch_bindings.cpp",
        r"REGISTER_EXTENSION\(\w+\)",
        "",
    ),
    Patch("need no Python headers", "csrc/core/registration.h", r"#include <Python\.h>", ""),
    Patch(
        "skip FP8 attention, which vLLM refuses without AVX-512",
        "csrc/cpu/generate_cpu_attn_dispatch.py",
        r"(?m)(?<=^ISA_FOR_FP8 = )\[.*\]",
        "[]",
    ),
)

# vLLM asks these to pick its library, attention ISA, MLA backend, GEMM packing and state dtype.
# Only the AVX2 library is built, so each must answer as on an AVX2 host. Torch itself is left
# alone and still uses whatever the processor has.
_WIDER_THAN_AVX2 = re.compile(rb"torch\.cpu\._is_(?:avx512|amx)\w*\(\)")
_ANY_SUCH_QUERY = re.compile(rb"\b_is_(?:avx512|amx|vnni)\w*_supported\b")


def unpack(archive: Path, source: Path) -> None:
    """Write the plain files that the build needs, without the archive's top folder."""
    try:
        with tarfile.open(archive, "r|gz") as tar:
            for member in tar:
                parts = PurePosixPath(member.name).parts[1:]
                needed = bool(parts) and parts[0] in _NEEDED_FOLDERS and ".." not in parts
                if needed and member.isfile() and (content := tar.extractfile(member)):
                    target = source.joinpath(*parts)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(content.read())
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise MachineError(
            f"vLLM's source release is damaged: {error}. Try again to download it anew."
        ) from error


def patch(source: Path) -> None:
    for change in PATCHES:
        file = source / change.file
        before = file.read_text(encoding="utf-8") if file.is_file() else ""
        after, count = re.subn(change.anchor, change.replacement, before)
        if count != 1:
            raise _patch_error(change.purpose, f"its anchor is {count} times in {change.file}")
        file.write_text(after, encoding="utf-8")
    _hide_wider_instruction_sets(source)


def _hide_wider_instruction_sets(source: Path) -> None:
    purpose = "hide AVX-512 and AMX"
    total = 0
    for file in (source / "vllm").rglob("*.py"):
        before = file.read_bytes()
        if b"_is_a" not in before and b"_is_vnni" not in before:
            continue
        after, count = _WIDER_THAN_AVX2.subn(b"False", before)
        if _ANY_SUCH_QUERY.search(after):
            raise _patch_error(
                purpose, f"{file.relative_to(source)} asks for them in an unknown way"
            )
        file.write_bytes(after)
        total += count
    if total == 0:
        raise _patch_error(purpose, "no file asks for them")


def _patch_error(purpose: str, reason: str) -> MachineError:
    return MachineError(
        f"The patch to {purpose} does not fit this source of vLLM: {reason}. Check that your "
        "package index serves the official release, or set engine.command to a vLLM of your own."
    )
