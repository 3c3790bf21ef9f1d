import subprocess

import pytest

from tests.support.tools import tool
from tests.support.workflows import EXAMPLES, run_steps


@pytest.mark.parametrize("workflow", ["memory-gate.yml", "simulated-gate.yml"])
def test_it_passes_actionlint(workflow):
    done = subprocess.run([tool("actionlint"), EXAMPLES / workflow], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "status"), [("1GiB", 0), ("512MiB", 1)])
def test_its_steps_gate_a_change(workspace, pool, status):
    root, workspace.path = workspace.path, workspace.path / "memory"
    workspace.path.mkdir()
    workspace.scenario(settings={"kv_cache_memory_bytes": "1GiB"})
    workspace.kvscope("run", "scenario.yaml", "--out", "baseline")
    workspace.scenario(settings={"kv_cache_memory_bytes": pool})
    statuses = run_steps("memory-gate.yml", root, workspace.env)
    assert statuses == {"Measure": 0, "Compare": status, "Report": 0}
    assert (root / "summary.md").read_text().startswith("### Failed" if status else "### Passed")
    assert (root / "measured" / "report.html").exists()
