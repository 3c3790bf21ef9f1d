"""scripts/gpu_check.sh, as far as it can be tried without a GPU."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support import transformers_stand_in
from tests.support.cli import ROOT
from tests.support.containers import write_program
from tests.support.nvml.waiting import is_running, wait_until

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "scripts" / "gpu_check.sh"


@pytest.fixture
def env(tmp_path):
    write_program(tmp_path / "bin" / "nvidia-smi", "echo", "a stand-in")
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "KVSCOPE_CHECK_WHEELS": str(tmp_path / "wheels"),
        "KVSCOPE_TEST_TORCH_PYTHON": str(tmp_path / "bin" / "engine"),
    }


def archived(folder):
    with tarfile.open(folder / "gpu-check.tar.gz") as archive:
        return {
            each.name.removeprefix("gpu-check/"): archive.extractfile(each).read().decode()
            for each in archive
            if each.isfile()
        }


def hang(tmp_path):
    before = f"echo begun; echo $$ >{tmp_path}/pid; set --"
    write_program(tmp_path / "bin" / "engine", "sleep", "100", before=before)


def test_a_step_that_runs_out_of_time_leaves_its_output(tmp_path, env):
    hang(tmp_path)
    done = subprocess.run([SCRIPT, "run"], cwd=tmp_path, env=env | {"KVSCOPE_CHECK_SECONDS": "3"})
    files = archived(tmp_path)
    assert (done.returncode, files["versions.log"]) == (1, "begun\n")
    assert "FAILED: out of time" in files["summary.txt"]
    assert "has no wheels" in files["summary.txt"]


def test_an_interrupted_check_ends_its_step_and_leaves_the_archive(tmp_path, env):
    hang(tmp_path)
    with subprocess.Popen([SCRIPT, "run"], cwd=tmp_path, env=env) as check:
        assert wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        check.terminate()
    assert check.returncode == 1
    assert "interrupted" in archived(tmp_path)["summary.txt"]
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.extended
def test_the_prepared_wheels_suffice_for_the_tests_and_the_sweep(tmp_path, env, nvml):
    """The engine's Python has no torch, so the GPU tests skip. Its starts are the stand-in's."""
    start = f'exec {sys.executable} -S {transformers_stand_in.__file__} "$@"'
    before = f"case $1 in *kvscope_generate.py) {start};; -c) exit 1;; *versions.py) exit;; esac"
    write_program(tmp_path / "bin" / "engine", sys.executable, before=before)
    version = "{}.{}".format(*sys.version_info)
    subprocess.run([SCRIPT, "prepare", version, os.uname().machine], env=env, check=True)
    assert sum(each.stat().st_size for each in (tmp_path / "wheels").iterdir()) < 32 * 2**20

    env.pop("CUDA_VISIBLE_DEVICES", None)
    done = subprocess.run([SCRIPT, "run"], cwd=tmp_path, env=env | nvml.env)

    files = archived(tmp_path)
    assert done.returncode == 0, files["summary.txt"]
    assert "NVIDIA H100" in files["doctor.log"]
    assert 'errors="0"' in files["tests.xml"]
    records = [json.loads(text) for name, text in files.items() if name.endswith("/record.json")]
    graphs = sorted(record["observed"]["cuda_graph_bytes"] or 0 for record in records)
    assert graphs == [0, *[transformers_stand_in.GRAPHS] * 4]
