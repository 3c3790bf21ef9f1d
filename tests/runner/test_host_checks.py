"""What a run needs from a GPU host is checked before anything is installed."""

import platform
import sys
import sysconfig

import pytest

from profiler.core.machine import Device, Machine
from profiler.engines.vllm.install import prerequisites
from profiler.reporting.dry_run import dry_run_notes
from profiler.runner.host_checks import obstacles
from profiler.runner.plan import plan_for_gpu, plan_sweep
from profiler.scenario import scenario_from_dict
from tests.support.containers import write_program

SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """It has a C compiler and Python's headers, but no vLLM and no nvcc."""
    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    write_program(tmp_path / "bin" / "gcc", "true")
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("KVSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr("profiler.engines.base.install._DISK_NEEDED_BYTES", {"cuda": 0})
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(prerequisites, "_USUAL_NVCC", str(tmp_path / "absent"))
    return tmp_path


def scenario(host, version="0.35.0", engine=(), **keys):
    content = {"model": "Qwen/Qwen3-4B", "engine": {"version": version, **dict(engine)}, **keys}
    return scenario_from_dict(content, host)


def plan(host, version="0.35.0", cuda="13.0", names=("0",), **keys):
    devices = [Device(uuid=f"GPU-{name}", name="NVIDIA L4", visible_as=name) for name in names]
    return plan_sweep(scenario(host, version, **keys), Machine(devices=devices, cuda_version=cuda))


def why_not(host, *args, **keys):
    return " ".join(obstacles(plan(host, *args, **keys).runs))


def test_an_old_driver_stops_only_the_builds_for_cuda_13(host):
    assert "built for CUDA 13; the driver has 12.8" in why_not(host, cuda="12.8")
    assert "PyTorch is built for" in why_not(host, "5.0.0", "12.8", engine={"name": "transformers"})
    assert why_not(host) == why_not(host, "0.19.0", cuda="12.8") == ""


@pytest.mark.parametrize(("driver", "may_start"), [("580.65.06", True), ("570.86.10", False)])
def test_forward_compatibility_libraries_of_the_scenario(host, driver, may_start):
    (host / f"libcuda.so.{driver}").touch()
    (host / "libcuda.so.1").symlink_to(f"libcuda.so.{driver}")
    planned = plan(host, cuda="12.8", env={"LD_LIBRARY_PATH": f"/absent:{host}"})
    assert (obstacles(planned.runs) == []) == may_start
    assert any("relies on forward compatibility" in note for note in planned.notes) == may_start


def test_vllms_own_switch_for_forward_compatibility(host):
    assert why_not(host, cuda="12.8", env={"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}) == ""


@pytest.mark.parametrize("engine", [{"command": ["mine"]}, {"image": "vllm:v0.35.0"}])
def test_the_users_own_build_is_neither_refused_nor_changed(host, engine):
    (host / "Python.h").unlink()
    for program in ("mine", "docker"):
        write_program(host / "bin" / program, "false")
    (run,) = plan(host, cuda="12.8", engine=engine).runs
    assert obstacles([run]) == []
    assert SAMPLER not in run.environment()


@pytest.mark.parametrize("build", ["vllm==0.35.0+cu128", "git+https://example.org/vllm@main"])
def test_an_old_driver_is_only_a_warning_for_a_build_that_may_be_for_it(host, build):
    planned = plan(host, None, "12.8", engine={"install": build})
    assert obstacles(planned.runs) == []
    assert any("usual wheel is built for CUDA 13" in note for note in planned.notes)


def test_a_compiler_is_a_must_once_every_start_runs_triton(host):
    (host / "bin" / "gcc").rename(host / "bin" / "cc")
    assert "lacking a C compiler for Triton's kernels" in why_not(host, "0.19.0")
    assert "Check CC, or unset it" in why_not(host, env={"CC": "gcc"})
    assert why_not(host, env={"CC": "cc"}) == why_not(host, "0.18.0") == ""
    assert any("lacking a C compiler" in note for note in plan(host, "0.18.0").notes)


def test_headers_may_come_from_the_compilers_search_path(host):
    (host / "Python.h").rename(host / "bin" / "Python.h")
    assert "lacking Python's headers" in why_not(host)
    assert why_not(host, env={"CPATH": str(host / "bin")}) == ""


def test_a_glibc_that_is_too_old_for_the_wheel(host, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.28"))
    assert "needs glibc 2.31, and this host has 2.28" in why_not(host, "0.19.0")
    assert why_not(host, "0.11.0") == why_not(host, "0.35.0") == ""


def test_a_release_that_crashes_on_a_uuid_is_not_given_one(host):
    assert "only by number, and GPU-b has" in why_not(host, "0.23.0", names=("0", "GPU-b"))
    assert why_not(host, "0.24.0", names=("0", "GPU-b")) == why_not(host, "0.23.0") == ""


@pytest.mark.parametrize("version", ["0.21.0", "0.35.0"])
def test_without_nvcc_flashinfers_sampler_is_off_and_the_record_says_so(host, version):
    (run,) = plan(host, version).runs
    for each in (run, run.with_setting("max_model_len", 1024)):
        assert each.environment()[SAMPLER] == each.request().env[SAMPLER] == "0"
        assert sum("no nvcc" in note for note in each.launch.notes) == 1
    assert obstacles([run]) == []


def test_the_sampler_is_left_alone_where_it_works_or_was_chosen(host):
    def sampler(*args, **env):
        return plan(host, *args, env=env).runs[0].environment().get(SAMPLER)

    assert (sampler("0.20.0"), sampler(**{SAMPLER: "1"})) == (None, "1")
    without_nvcc = plan(host).runs[0].id
    write_program(host / "bin" / "nvcc", "true")
    assert (sampler(), sampler(CUDA_HOME=str(host)), sampler(CUDA_HOME="/no")) == (None, None, "0")
    assert plan(host).runs[0].id == without_nvcc


def test_a_dry_run_warns_of_this_machine_and_not_of_a_described_one(host):
    (host / "Python.h").unlink()
    assert "the real run would stop" in " ".join(dry_run_notes(plan(host)))
    notes = " ".join(dry_run_notes(plan_for_gpu(scenario(host), "h100")))
    assert "would stop" not in notes
    assert "nvcc" not in notes


@pytest.mark.slow
def test_run_exits_3_and_installs_nothing(gpu_workspace):
    gpu_workspace.scenario(engine="vllm", env={"CC": "absent"})
    gpu_workspace.env |= {"PATH": "", "PIP_NO_INDEX": "1"}
    assert "CC=absent" in gpu_workspace.kvscope("run", "scenario.yaml", status=3).stderr
    assert not (gpu_workspace.path / "own-cache" / "engines").exists()
