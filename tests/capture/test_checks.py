import sys
import sysconfig

import pytest

from profiler.capture import checks
from profiler.core.errors import MachineError
from profiler.core.machine import Device, Machine
from profiler.core.units import GIB, MIB
from profiler.engines.vllm.install.locate import managed_environment
from profiler.engines.vllm.releases import NEWEST_RELEASE


def add_program(folder, name, body="echo 12"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.fixture(autouse=True)
def _bare_machine(tmp_path, monkeypatch):
    """Compilers and headers, but no GPU, vLLM or token."""
    for name in ("CC", "CXX", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    for compiler in ("gcc", "g++"):
        add_program(tmp_path / "bin", compiler)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("KVSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(checks, "find_machine", lambda: Machine(host_memory_bytes=16 * GIB))
    monkeypatch.setattr(checks, "nvml_problem", lambda: "Install the NVIDIA driver.")


@pytest.fixture
def with_gpus(monkeypatch):
    def install(*used_bytes, cuda="13.0", reserved_bytes=500 * MIB):
        sizes = {"total_bytes": 80 * GIB, "reserved_bytes": reserved_bytes}
        in_use = {f"GPU-{n}": used for n, used in enumerate(used_bytes)}
        devices = [Device(uuid=uuid, name="H100", visible_as=uuid[4:], **sizes) for uuid in in_use]
        machine = Machine(devices=devices, driver_version="580.1", cuda_version=cuda)
        monkeypatch.setattr(checks, "find_machine", lambda: machine)
        monkeypatch.setattr(checks, "memory_in_use", lambda _: in_use)

    return install


def run():
    found = checks.run_checks()
    assert all(check.next_step for check in found if check.status != "ok")
    return {check.name: check for check in found}


def test_a_machine_without_a_gpu_can_measure_with_limits(tmp_path):
    found = run()

    limits = {name: check.status for name, check in found.items() if check.status != "ok"}
    assert limits == dict.fromkeys(("GPU", "CUDA graphs", "TGI", "Hub token"), "warning")
    assert found["GPU"].next_step == "Install the NVIDIA driver."
    assert f"installs {NEWEST_RELEASE} as a CPU build" in found["vLLM"].detail
    assert "16.00 GiB" in found["host sampling"].detail
    assert not (tmp_path / "cache").exists()


def test_hidden_gpus_are_not_blamed_on_the_driver(monkeypatch):
    monkeypatch.setattr(checks, "nvml_problem", lambda: None)

    assert "CUDA_VISIBLE_DEVICES" in run()["GPU"].next_step


def test_idle_busy_and_silent_gpus(with_gpus):
    with_gpus(4 * MIB, 30 * GIB, None)

    found = run()

    assert [found[f"GPU {n}"].status for n in range(3)] == ["ok", "warning", "warning"]
    assert "busy: 30.00 GiB in use" in found["GPU 1"].detail
    assert found["CUDA graphs"].status == "ok"
    assert "official wheel" in found["vLLM"].detail
    assert not {"compiler", "driver"} & found.keys()


def test_what_an_old_driver_reserves_is_not_taken_for_a_tenant(with_gpus):
    with_gpus(600 * MIB, reserved_bytes=None)

    assert run()["GPU 0"].status == "ok"


def test_a_driver_that_is_too_old_for_the_wheel(with_gpus):
    with_gpus(0, cuda="12.4")

    found = run()

    assert "the driver has 12.4" in found["driver"].detail
    assert (found["driver"].status, found["Transformers"].status) == ("missing", "warning")


def test_a_broken_driver_is_a_finding_and_the_other_checks_go_on(monkeypatch):
    def fail():
        raise MachineError("Driver/library version mismatch. Reboot.")

    monkeypatch.setattr(checks, "find_machine", fail)

    found = run()

    assert found["GPU"].status == "missing"
    assert "mismatch" in found["GPU"].detail
    assert "Hub token" in found


def test_without_a_compiler_vllm_cannot_be_installed(tmp_path):
    (tmp_path / "bin" / "g++").unlink()

    found = run()

    assert (found["vLLM"].status, found["compiler"].status) == ("missing", "missing")


def test_an_installed_vllm_needs_no_compiler(tmp_path):
    (tmp_path / "bin" / "g++").unlink()
    environment = managed_environment(NEWEST_RELEASE, "cpu")
    for file in (environment.python, environment.program, environment.receipt):
        add_program(file.parent, file.name)

    found = run()

    assert found["vLLM"].detail == f"{NEWEST_RELEASE} at {environment.program}"
    assert "compiler" not in found


def test_a_vllm_on_path_is_named_and_not_run(tmp_path):
    add_program(tmp_path / "bin", "vllm", f"echo > {tmp_path}/ran")

    assert run()["vLLM"].detail == f"unknown version at {tmp_path}/bin/vllm"
    assert not (tmp_path / "ran").exists()


def test_headers_are_a_must_only_on_a_gpu(tmp_path, with_gpus):
    (tmp_path / "Python.h").unlink()
    assert run()["run-time compiling"].status == "warning"

    with_gpus(0)
    assert run()["run-time compiling"].status == "missing"


def test_host_sampling_needs_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_OWN_MEMORY_FILE", tmp_path / "absent")

    assert run()["host sampling"].status == "warning"


@pytest.mark.parametrize("place", ["variable", "file"])
def test_a_token_is_found_and_never_shown(tmp_path, monkeypatch, place):
    if place == "file":
        (tmp_path / "token").write_text("hf_madeup")
    else:
        monkeypatch.setenv("HF_TOKEN", "hf_madeup")

    found = run()

    assert found["Hub token"].status == "ok"
    assert "hf_madeup" not in repr(found)
