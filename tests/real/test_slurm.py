import pytest

from tests.support import daemons
from tests.support.cli import json_lines

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_real_vllm_runs_in_a_task_of_a_real_slurm(workspace):
    settings = {"load_format": "dummy", "max_model_len": 2048, "kv_cache_memory_bytes": "64MiB"}
    workspace.scenario(engine="vllm", settings=settings, slurm={"gres": "none"})
    with daemons.slurm() as env:
        workspace.env |= env
        workspace.kvscope("submit", "scenario.yaml", "--to", "slurm", "--out", "out", "--wait")
        workspace.assert_left_clean()
    (record,) = json_lines(workspace.kvscope("report", "out", "--json"))
    assert (record["outcome"], record["sources"]["kv_cache_bytes"]) == ("ok", "probe")
    assert record["observed"]["kv_cache_tokens"] == record["predicted"]["kv_cache_tokens"]
