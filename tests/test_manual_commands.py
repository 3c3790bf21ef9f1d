"""Every command in the README and docs/ is run, page by page, as a shell would.

vLLM, the GPUs and kubectl are stand-ins here, and Slurm is real. tests/real runs the README's
install and its quickstart on real vLLM, and `.ci/run` its test script. tests/simulated runs the
simulated starts, tests/real_transformers GPT-2, and test_gpu_check.py the check for a GPU host.
"""

import gzip
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import daemons
from tests.support.cli import ROOT, STAND_IN_COMMAND
from tests.support.logs import text_of, vllm_log
from tests.support.nvml import StandInNvml
from tests.support.pages import PageServer, vllm_pages

pytestmark = pytest.mark.slow

RUN_ELSEWHERE = re.compile(r"scripts/|pip install |.*gpu-check/|kvscope estimate .*--simulate")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.fixture
def shell(tmp_path):
    """Returns the environment of a folder that has what the examples name."""
    (tmp_path / "results").symlink_to(ROOT / "results")
    for folder in ("bin", "logs"):
        (tmp_path / folder).mkdir()
    log = text_of(vllm_log(168_960))  # about what an L40S holds
    for name in ("before.log", "after.log", "logs/a.log"):
        (tmp_path / name).write_text(log)
    (tmp_path / "crash.log.gz").write_bytes(gzip.compress(log.encode()))
    programs = {
        "kubectl": "cat before.log",
        "vllm": f'shift; exec {shlex.join(STAND_IN_COMMAND)} "$@"',
    }
    for name, line in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    nvml = StandInNvml.create(tmp_path, daemons.SLURM_GPUS, total_bytes=10 * 2**30)
    path = [tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return (
        env
        | nvml.env
        | {
            "PATH": os.pathsep.join(map(str, path)),
            "KVSCOPE_CACHE_DIR": str(tmp_path / "cache"),
            "STAND_IN_TOKEN_S": "0",
        }
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda page: page.name)
def test_the_commands_of_a_page(page, shell, tmp_path):
    lines = [line.partition(" #")[0] for block in blocks(page, "sh") for line in block.splitlines()]
    with ExitStack() as stack:
        server = PageServer(vllm_pages())
        stack.callback(server.stop)
        if any("--to slurm" in line and "--dry-run" not in line for line in lines):
            shell |= stack.enter_context(daemons.slurm())
        for line in (each for each in lines if not RUN_ELSEWHERE.match(each)):
            if "kvscope attach" in line:
                line = f"{line.replace('http://localhost:8000', server.url)} --duration 0.1"
            if line.startswith("kvscope run gpt2") or "--simulate" in line:  # run elsewhere
                line += " --dry-run"
            command = ["bash", "-o", "pipefail", "-c", line]
            done = subprocess.run(command, cwd=tmp_path, env=shell, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stderr}"


def test_the_notebook_example(shell, tmp_path):
    (code,) = (block for page in PAGES for block in blocks(page, "python"))
    check = "assert list(frame['outcome']) == ['ok', 'ok']"
    subprocess.run([sys.executable, "-c", code + check], cwd=tmp_path, env=shell, check=True)
