"""Runs the real command in a child process, as a user does."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from profiler.records.interpret import interpret
from profiler.store import RunFolder, read_record
from tests.support import vllm_stand_in
from tests.support.models import LLAMA
from tests.support.nvml.waiting import wait_until

ROOT = Path(__file__).parents[2]
KVSCOPE = [sys.executable, "-m", "profiler"]
STAND_IN_COMMAND = [sys.executable, "-S", vllm_stand_in.__file__]


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@dataclass
class Workspace:
    """A folder to run kvscope in. It has no GPU unless `env` brings stand-in ones."""

    path: Path
    env: dict = field(default_factory=lambda: {"CUDA_VISIBLE_DEVICES": ""})
    command: list = field(default_factory=lambda: KVSCOPE)

    @property
    def out(self):
        return self.path / "out"

    def scenario(self, config=LLAMA, **keys):
        """Write a scenario for the stand-in server and a tiny model."""
        (self.path / "model").mkdir(exist_ok=True)
        (self.path / "model" / "config.json").write_text(json.dumps(config))
        content = {"model": "./model", "engine": {"command": STAND_IN_COMMAND}} | keys
        (self.path / "scenario.yaml").write_text(json.dumps(content))

    def start(self, *args, **options):
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        return subprocess.Popen(
            [*self.command, *map(str, args)],
            cwd=self.path,
            env=inherited | {"PYTHONPATH": str(ROOT), "COLUMNS": "80"} | self.env,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def kvscope(self, *args, status=0):
        child = self.start(*args)
        try:
            stdout, stderr = child.communicate()
        finally:
            child.kill()  # at the test's time limit; kvscope's servers end with it
        assert child.returncode == status, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def run(self, *args, status=0):
        """Run the scenario and return its records."""
        done = self.kvscope("run", "scenario.yaml", "--out", "out", "--json", *args, status=status)
        return json_lines(done)

    def strays(self):
        """The processes that still work in this folder, as all of a sweep's do."""
        return [
            each.info
            for each in psutil.process_iter(["cwd", "cmdline", "pid"])
            if each.info["cwd"] == str(self.path) and each.pid != os.getpid()
        ]

    def assert_left_clean(self):
        """No process is left, and every run that is in the folder is whole."""
        assert wait_until(lambda: not self.strays()), self.strays()
        for run in self.out.glob("[!.]*"):
            assert interpret(RunFolder(run)).outcome == read_record(run / "record.json").outcome
