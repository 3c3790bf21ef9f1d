import os
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.cli import ROOT
from tests.support.tools import tool

WORKFLOW = ROOT / "examples" / "memory-gate.yml"


def test_it_passes_actionlint():
    done = subprocess.run([tool("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "status"), [("1GiB", 0), ("512MiB", 1)])
def test_its_steps_gate_a_change(workspace, pool, status):
    root, workspace.path = workspace.path, workspace.path / "memory"
    workspace.path.mkdir()
    workspace.scenario(settings={"kv_cache_memory_bytes": "1GiB"})
    workspace.kvscope("run", "scenario.yaml", "--out", "baseline")
    workspace.scenario(settings={"kv_cache_memory_bytes": pool})
    env = os.environ | workspace.env | {"GITHUB_STEP_SUMMARY": str(root / "summary.md")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    statuses = {
        step["name"]: subprocess.run(["bash", "-ec", step["run"]], cwd=root, env=env).returncode
        for step in YAML(typ="safe").load(WORKFLOW)["jobs"]["gate"]["steps"]
        if step.get("run", "").startswith("kvscope")
    }
    assert statuses == {"Measure": 0, "Compare": status, "Report": 0}
    assert (root / "summary.md").read_text().startswith("### Failed" if status else "### Passed")
    assert (root / "measured" / "report.html").exists()
