"""What conftest.py promises to every test, checked in a pytest of its own."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cli import ROOT
from tests.support.containers import write_program

pytestmark = pytest.mark.slow


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *args, **options):
        (tmp_path / "test_inner.py").write_text(f"import pytest, subprocess, sys, time\n{source}")
        ours = ("-c", ROOT / "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider")
        command = [sys.executable, "-m", "pytest", *ours, tmp_path / "test_inner.py", *args]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options).stdout

    return run


def test_children_of_a_background_job_can_be_interrupted(run_pytest):
    source = """
def test_it():
    child = subprocess.Popen(["sleep", "20"])
    child.send_signal(2)
    assert child.wait() == -2
"""
    output = run_pytest(source, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "1 passed" in output


def test_a_docker_that_kvscope_calls_is_pointed_at_no_socket(run_pytest, tmp_path):
    seen = tmp_path / "seen"
    note = f'echo "$DOCKER_HOST$DOCKER_CONTEXT" >"{seen}"'
    write_program(tmp_path / "bin" / "docker", "false", before=note)
    users = {"DOCKER_HOST": f"unix://{tmp_path}/users.sock", "DOCKER_CONTEXT": "users"}
    env = os.environ | users | {"PATH": str(tmp_path / "bin")}
    assert "1 passed" in run_pytest("def test_it(workspace): workspace.kvscope('doctor')", env=env)
    assert seen.read_text() == "unix:///dev/null/docker.sock\n"


def test_extended_tests_run_only_with_all_and_every_test_has_a_time_limit(run_pytest):
    source = "@pytest.mark.extended\ndef test_it(): time.sleep(20)"
    default = run_pytest(source)
    assert ("1 deselected" in default, "timeout: 300" in default) == (True, True)
    assert "Failed: Timeout" in run_pytest(source, "--all", "--timeout", "0.2")
