"""Whole installs with the real uv, from a tiny index on loopback."""

import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from profiler.capture.install import EngineChoice, choose_engine, ensure_installed
from profiler.core.errors import MachineError
from profiler.core.spec import EngineSpec
from profiler.engines.vllm.install.locate import Build, identify, managed_environment
from tests.capture.install.stand_ins import PYTHON, SOURCE, source_release

pytestmark = pytest.mark.slow

INSTALL = """
import signal
from tests.capture.install.test_installer import install
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
install(progress=lambda message: print(message, flush=True))
"""


def install(backend="cpu", progress=lambda message: None):
    environment = managed_environment("0.35.0", backend)
    choice = EngineChoice((), "0.35.0", environment=environment)
    ensure_installed(choice, progress)
    return environment


def output_of(environment):
    return subprocess.check_output([environment.program, "serve"], text=True).strip()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True)
def _stocked(index, compiler):
    index.stock()


@pytest.fixture
def start_install():
    started = []

    def start():
        root = Path(__file__).parents[3]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([PYTHON, "-c", INSTALL], cwd=root, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def hold_while_compiling(compiler, start_install):
    """Return an install that has finished one unit and is in the middle of the other."""
    (compiler.folder / "hold-layers").touch()
    process = start_install()
    assert any("Compiled part 1" in line for line in process.stdout)
    pid_file = compiler.folder / "pid-layers"
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    return process, int(pid_file.read_text())


@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_an_install_runs_with_the_packages_of_its_release_day(index, monkeypatch, backend):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    environment = install(backend)

    assert environment.ready
    assert output_of(environment) == "transformers 1.0"
    assert identify([str(environment.program)]) == Build("0.35.0", backend)
    assert list(environment.site_packages.glob("vllm/__pycache__/*.pyc"))
    assert not environment.scratch.exists()
    index.requests.clear()
    install(backend, progress=pytest.fail)
    assert index.requests == []


@pytest.mark.parametrize(("backend", "torch"), [("cpu", "2.13.0+cpu"), ("cuda", "2.13.0")])
def test_transformers_gets_the_torch_of_its_backend(index, backend, torch):
    index.add_wheel("transformers", "4.99.0")
    index.add_wheel("accelerate", "1.16.0")
    index.add_wheel("bitsandbytes", "0.50.2")
    choice = choose_engine(EngineSpec(name="transformers", version="4.99.0"), backend)

    ensure_installed(choice, lambda message: None)

    assert choice.ready
    installed = {path.name for path in choice.environment.site_packages.glob("t*.dist-info")}
    assert {"transformers-4.99.0.dist-info", f"torch-{torch}.dist-info"} <= installed


def test_a_cpu_build_of_torch_is_preferred():
    assert list(install().site_packages.glob("torch-2.13.0+cpu.dist-info"))


def test_a_gpu_does_not_get_the_cpu_build_of_torch_that_lies_beside_the_cuda_one():
    installed = {path.name for path in install("cuda").site_packages.glob("t*.dist-info")}

    assert {"torch-2.13.0.dist-info", "triton-3.0.dist-info"} <= installed
    assert "torch-2.13.0+cpu.dist-info" not in installed


def test_the_default_torch_is_the_fallback_and_comes_without_triton(index):
    del index.files["torch-2.13.0+cpu-py3-none-any.whl"]
    messages = []

    environment = install(progress=messages.append)

    assert list(environment.site_packages.glob("torch-2.13.0.dist-info"))
    assert not list(environment.site_packages.glob("triton*"))
    assert any("no CPU build of PyTorch" in message for message in messages)
    assert "--torch-backend" not in environment.log.read_text()


def test_an_index_without_the_packages_of_that_day_gives_its_newest(index):
    del index.files["transformers-1.0-py3-none-any.whl"]
    messages = []

    assert output_of(install("cuda", messages.append)) == "transformers 2.0"
    assert any("taking the newest" in message for message in messages)


def test_a_password_opens_the_index_and_stays_out_of_the_log(index, monkeypatch):
    index.login = "me:hunter2"
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:hunter2@"))

    assert "hunter2" not in install().log.read_text()


def test_a_missing_package_is_quoted_with_the_log(index):
    del index.files["setuptools-80.0-py3-none-any.whl"]

    with pytest.raises(MachineError, match=r"(?s)setuptools.*install\.log"):
        install("cuda")
    assert not managed_environment("0.35.0", "cuda").ready


def test_a_failed_compile_ends_the_other_one_and_can_be_tried_again(compiler):
    (compiler.folder / "fail-attention").touch()
    (compiler.folder / "hold-layers").touch()

    with pytest.raises(MachineError, match=r"(?s)did not compile.*no such intrinsic.*install\.log"):
        install()

    assert not [p for p in psutil.Process().children(recursive=True) if is_alive(p.pid)]
    (compiler.folder / "fail-attention").unlink()
    (compiler.folder / "hold-layers").unlink()
    assert install().ready


def test_a_source_that_the_patches_do_not_fit_is_fetched_anew(index):
    index.add("vllm-0.35.0.tar.gz", source_release(SOURCE | {"vllm/_cpu_ops.py": ""}))
    with pytest.raises(MachineError, match="does not fit"):
        install()

    index.stock()
    assert install().ready


def test_an_environment_whose_python_is_gone_is_made_again():
    environment = install("cuda")
    environment.python.unlink()
    environment.python.symlink_to("/no/such/python")
    assert not environment.ready

    assert output_of(install("cuda")) == "transformers 1.0"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_install_leaves_no_child_and_resumes(index, compiler, start_install, stop):
    process, compiler_child = hold_while_compiling(compiler, start_install)

    process.send_signal(stop)

    assert process.wait(30) != 0
    wait_until(lambda: not is_alive(compiler_child))
    assert not managed_environment("0.35.0", "cpu").ready
    (compiler.folder / "hold-layers").unlink()
    assert output_of(install()) == "transformers 1.0"
    assert (compiler.calls.count("attention"), compiler.calls.count("layers")) == (1, 2)
    assert sum(path.endswith(".tar.gz") for path, _ in index.requests) == 1


def test_a_second_install_waits_for_the_first_and_does_no_work(compiler, start_install):
    first, _ = hold_while_compiling(compiler, start_install)

    second = start_install()
    assert "Waiting for another kvscope" in second.stdout.readline()
    (compiler.folder / "hold-layers").unlink()

    assert (first.wait(60), second.wait(60)) == (0, 0)
    assert second.stdout.read() == ""
    assert compiler.calls.count("layers") == 1
