import platform
import sys
from pathlib import Path

import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.errors import InputError
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import RECIPE_REVISION, cache_root
from profiler.engines.vllm.install.locate import managed_environment
from profiler.engines.vllm.releases import NEWEST_RELEASE
from tests.capture.install.stand_ins import PYTHON

pytestmark = pytest.mark.usefixtures("own_bin")

ENTRY_POINT = "import sys\nfrom vllm.entrypoints.cli.main import main\nsys.exit(main())\n"


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install_vllm(bin_dir, version, header="#!{python}\n"):
    """Make a Python whose only package is a vLLM that must not be imported."""
    packages = bin_dir.parent / "packages"
    write_program(packages / "vllm" / "__init__.py", "raise SystemExit('imported')")
    write_program(packages / "vllm-0.dist-info" / "METADATA", f"Name: vllm\nVersion: {version}\n")
    python = write_program(
        bin_dir / "python", f'#!/bin/sh\nPYTHONPATH="{packages}" exec "{PYTHON}" -S "$@"\n'
    )
    return write_program(bin_dir / "vllm", header.format(python=python) + ENTRY_POINT)


@pytest.fixture
def on_path(tmp_path, monkeypatch, own_bin):
    folder = tmp_path / "theirs" / "bin"
    monkeypatch.setenv("PATH", str(folder))
    return folder


def test_with_nothing_at_hand_the_newest_release_is_managed_and_nothing_is_written():
    choice = choose_engine(EngineSpec(), "cpu")

    assert (choice.environment.version, choice.version, choice.ready) == (
        NEWEST_RELEASE,
        NEWEST_RELEASE,
        False,
    )
    assert choice.command == (str(choice.bin_dir / "vllm"), "serve")
    assert choice.bin_dir.is_relative_to(cache_root())
    assert not cache_root().exists()


@pytest.mark.parametrize(
    "header",
    [
        "#!{python}\n",
        "#!/usr/bin/env python\n",
        "#!/bin/sh\n'''exec' '{python}' \"$0\" \"$@\"\n' '''\n",
        "#!/bin/sh\n'''exec' \"$(dirname -- \"$(realpath -- \"$0\")\")\"/'python' \"$0\"\n' '''\n",
    ],
    ids=["shebang", "env", "long path", "relocatable"],
)
def test_a_vllm_on_path_is_used_and_its_version_read(on_path, header):
    program = install_vllm(on_path, "0.34.0+cpu", header)

    choice = choose_engine(EngineSpec(), "cpu")

    assert (choice.environment, choice.version, choice.ready) == (None, "0.34.0", True)
    assert choice.command == (str(program), "serve")


def test_the_vllm_of_an_environment_that_is_not_activated_is_found(own_bin):
    program = install_vllm(own_bin, "0.20.0+cu129")

    choice = choose_engine(EngineSpec(version="0.20"), "cuda")

    assert (choice.command[0], choice.bin_dir) == (str(program), own_bin)


@pytest.mark.parametrize(
    ("installed", "asked", "backend", "reason"),
    [
        ("0.34.0+cpu", "0.35.0", "cpu", "it is vLLM 0.34.0"),
        ("0.35.0", None, "cpu", "CUDA build"),
        ("0.35.0+cpu", None, "cuda", "CPU build"),
        ("0.35.0+rocm700", None, "cpu", "ROCM build"),
    ],
)
def test_a_vllm_that_does_not_suit_is_passed_over(on_path, installed, asked, backend, reason):
    install_vllm(on_path, installed)

    choice = choose_engine(EngineSpec(version=asked), backend)

    assert choice.command[0] == str(choice.environment.program)
    assert reason in choice.notes[0]


@pytest.mark.parametrize("asked", [None, "0.19.0"])
def test_a_wrapper_is_used_as_it_is_and_never_run(tmp_path, asked):
    ran = tmp_path / "ran"
    wrapper = write_program(tmp_path / "wrapper", f"#!/bin/sh\necho > {ran}\n")

    choice = choose_engine(EngineSpec(command=(str(wrapper), "up"), version=asked), "cpu")
    ensure_installed(choice, pytest.fail)

    assert (choice.environment, choice.version) == (None, asked)
    assert choice.command == (str(wrapper), "up")
    assert bool(choice.notes) == bool(asked)
    assert not ran.exists()


@pytest.mark.parametrize(
    ("arguments", "version"),
    [
        (("-u", "-m", "vllm.entrypoints.cli.main", "serve"), "0.34.0"),
        (("-m", "vllm_lookalike"), None),
        (("server.py", "-m", "vllm"), None),
    ],
)
def test_python_has_a_version_only_when_it_runs_vllm(on_path, arguments, version):
    install_vllm(on_path, "0.34.0+cpu")

    assert choose_engine(EngineSpec(command=("python", *arguments)), "cpu").version == version


def test_a_command_of_another_version_gives_way_to_the_asked_one(on_path):
    install_vllm(on_path, "0.34.0+cpu")

    choice = choose_engine(EngineSpec(command=("vllm", "serve"), version="0.35.0"), "cpu")

    assert (choice.environment.version, choice.version) == ("0.35.0", "0.35.0")
    assert "engine.command" in choice.notes[0]


def test_a_command_for_other_hardware_is_kept_and_flagged(on_path):
    install_vllm(on_path, "0.35.0")

    choice = choose_engine(EngineSpec(command=("vllm", "serve")), "cpu")

    assert choice.command == ("vllm", "serve")
    assert "CUDA build" in choice.notes[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ((), "is empty"),
        (("my-vllm",), "'my-vllm' is not on PATH"),
        (("/no/such/vllm",), "does not exist"),
        ((__file__,), "not executable"),
    ],
)
def test_a_command_that_cannot_run_is_an_input_error(command, message):
    with pytest.raises(InputError, match=message):
        choose_engine(EngineSpec(command=command), "cpu")


def test_environments_that_cannot_be_shared_have_their_own_folders(monkeypatch):
    folders = [
        managed_environment(version, backend).folder
        for version, backend in [("0.35.0", "cpu"), ("0.34.0", "cpu"), ("0.35.0", "cuda")]
    ]
    monkeypatch.setitem(RECIPE_REVISION, "cpu", 999)
    folders.append(managed_environment("0.35.0", "cpu").folder)
    monkeypatch.setattr(sys, "version_info", (3, 10))
    folders.append(managed_environment("0.35.0", "cpu").folder)

    assert len(set(folders)) == 5


def test_an_engine_that_an_earlier_kvscope_installed_is_found(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 11))
    folder = cache_root() / "engines" / f"vllm-0.35.0-cpu-{platform.machine()}-py3.11-r1"
    for name in ("installed", "venv/bin/python", "venv/bin/vllm"):
        write_program(folder / name, "")

    assert choose_engine(EngineSpec(version="0.35.0"), "cpu").ready


@pytest.mark.parametrize(
    ("release", "own", "chosen"),
    [("0.8.5", (3, 13), "3.12"), ("0.19.0", (3, 14), "3.12"), ("0.10.2", (3, 13), "3.13")],
)
def test_a_release_gets_a_python_that_it_supports(monkeypatch, release, own, chosen):
    monkeypatch.setattr(sys, "version_info", own)

    assert managed_environment(release, "cuda").python_version == chosen


def test_the_cache_is_the_users_unless_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("KVSCOPE_CACHE_DIR", "here")
    assert cache_root() == Path.cwd() / "here"

    monkeypatch.delenv("KVSCOPE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == tmp_path / "kvscope"
