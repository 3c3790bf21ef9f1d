"""Runs the kvscope steps of an example workflow for GitHub Actions."""

import os
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.cli import ROOT

EXAMPLES = ROOT / "examples"


def run_steps(workflow, folder, env):
    """Return each step's exit status. The job's summary goes to summary.md."""
    env = os.environ | env | {"GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    return {
        step["name"]: subprocess.run(["bash", "-ec", step["run"]], cwd=folder, env=env).returncode
        for step in YAML(typ="safe").load(EXAMPLES / workflow)["jobs"]["gate"]["steps"]
        if step.get("run", "").startswith("kvscope")
    }
