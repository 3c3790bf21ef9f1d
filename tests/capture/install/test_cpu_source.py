import runpy
from types import SimpleNamespace

import pytest

from profiler.core.errors import MachineError
from profiler.engines.vllm.install.cpu_source import PATCHES, patch, unpack
from tests.capture.install.stand_ins import SOURCE, source_release


def unpacked(tmp_path, changes):
    (tmp_path / "archive").write_bytes(source_release(SOURCE | changes))
    unpack(tmp_path / "archive", tmp_path / "source")
    return tmp_path / "source"


def test_patched_code_needs_no_triton_and_sees_an_amx_host_as_avx2(tmp_path):
    source = unpacked(tmp_path, {})
    amx = SimpleNamespace(_is_avx512_bf16_supported=lambda: True)

    patch(source)

    names = {"HAS_TRITON": False, "torch": SimpleNamespace(cpu=amx)}
    platform = runpy.run_path(source / "vllm/platforms/cpu.py", names)
    assert not platform["refuses"](None)
    assert platform["standalone"](None)
    assert not platform["wide"]()
    assert (
        (source / "csrc/cpu/torch_bindings.cpp").read_text().startswith("#if OTHER\n#endif\n#if 0")
    )


@pytest.mark.parametrize("file", sorted({change.file for change in PATCHES}))
@pytest.mark.parametrize("copies", [0, 2])
def test_an_anchor_must_be_there_exactly_once(tmp_path, file, copies):
    with pytest.raises(MachineError, match=f"{copies} times in {file}"):
        patch(unpacked(tmp_path, {file: SOURCE[file] * copies}))


def test_a_new_way_to_ask_for_avx512_is_not_missed(tmp_path):
    source = unpacked(tmp_path, {"vllm/new.py": "from torch.cpu import _is_avx512_supported\n"})

    with pytest.raises(MachineError, match=r"vllm/new\.py"):
        patch(source)


def test_only_what_the_build_needs_is_written(tmp_path):
    unpacked(tmp_path, {"docs/index.md": "", "vllm/../../outside": ""})

    written = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    assert set(map(str, written)) == {"archive", *(f"source/{name}" for name in SOURCE)}


def test_a_damaged_archive(tmp_path):
    (tmp_path / "archive").write_bytes(b"<html>Sign in</html>")

    with pytest.raises(MachineError, match="damaged"):
        unpack(tmp_path / "archive", tmp_path / "source")
