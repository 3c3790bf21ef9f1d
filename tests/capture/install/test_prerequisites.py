import platform
import shutil
from types import SimpleNamespace

import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.errors import MachineError
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import cache_root
from profiler.engines.vllm.install import prerequisites

pytestmark = pytest.mark.usefixtures("own_bin", "compiler")


def refusal(index, version="0.35.0", backend="cpu"):
    with pytest.raises(MachineError) as caught:
        ensure_installed(choose_engine(EngineSpec(version=version), backend), pytest.fail)
    assert index.requests == []
    assert not cache_root().is_dir()
    return str(caught.value)


def test_a_release_without_a_cpu_recipe(index):
    assert "builds vLLM 0.34.0 and 0.35.0 only" in refusal(index, "0.19.0")


@pytest.mark.parametrize(("system", "machine"), [("Linux", "aarch64"), ("Darwin", "x86_64")])
def test_another_platform(index, monkeypatch, system, machine):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)

    message = refusal(index)

    assert f"{system} on {machine}" in message
    assert "engine.command" in message


def test_a_processor_without_avx2(index, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : sse2 avx f16c\n")
    monkeypatch.setattr(prerequisites, "_CPU_INFO", tmp_path / "cpuinfo")

    assert "a processor with AVX2." in refusal(index)


def test_no_compiler(index, monkeypatch):
    monkeypatch.delenv("CXX")

    assert "apt install g++" in refusal(index)


def test_an_old_compiler(index, compiler):
    (compiler.folder / "version").write_text("9\n")

    assert "is not g++ 12 or later" in refusal(index)


def test_a_compiler_with_a_version_in_its_name_is_found(compiler, monkeypatch):
    compiler.program.rename(compiler.folder / "g++-13")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(compiler.folder))

    assert prerequisites.find_compiler() == ["g++-13"]


def test_a_full_disk(index, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))

    assert "1.0 GiB free" in refusal(index, backend="cuda")


def test_a_file_where_the_cache_should_be(index):
    cache_root().touch()

    assert "KVSCOPE_CACHE_DIR" in refusal(index)
