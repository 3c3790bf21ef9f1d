"""TGI end to end: the real command, with a stand-in launcher and stand-in GPUs."""

import csv
import io
import json
import os
from types import SimpleNamespace

import pytest

from profiler.records.interpret import interpret
from profiler.store import RunFolder
from tests.support import tgi_stand_in as server
from tests.support.cli import Workspace
from tests.support.nvml import StandInNvml
from tests.support.nvml.waiting import is_running

pytestmark = pytest.mark.slow

WORKLOAD = {"concurrency": 3, "prompt_tokens": [17, 33, 65], "output_tokens": 8}


def with_launcher(workspace, release):
    server.install(workspace.path, release)
    workspace.env |= {
        "PATH": f"{workspace.path}{os.pathsep}{os.defpath}",
        "STAND_IN_SEEN": str(workspace.path / "seen"),
    }
    return workspace


def starts(workspace):
    return [json.loads(line) for line in (workspace.path / "seen").read_text().splitlines()]


@pytest.fixture(scope="module", params=["2.2.0", "3.3.7"])
def sweep(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tgi")
    shell = {"MAX_BATCH_SIZE": "1", "CUDA_GRAPHS": "0"}
    workspace = Workspace(folder, StandInNvml.create(folder, count=2).env | shell)
    with_launcher(workspace, request.param).scenario(
        engine={"name": "tgi", "version": request.param},
        settings={"max_model_len": 1024},
        sweep={"cudagraph_mode": ["NONE", "FULL_AND_PIECEWISE"]},
        workload=WORKLOAD,
    )
    off, on = workspace.run()
    return SimpleNamespace(release=request.param, workspace=workspace, off=off, on=on)


def test_the_record_has_the_pool_and_a_reason_for_all_else(sweep):
    record = sweep.on
    assert (record["outcome"], record["engine_version"]) == ("ok", sweep.release)
    assert record["observed"]["kv_cache_tokens"] == server.POOL_TOKENS
    assert record["observed"]["max_concurrency"] == server.POOL_TOKENS / 1024
    assert sweep.off["observed"]["device_peak_bytes"] == server.WEIGHTS + server.POOL
    assert record["unknown"]["kv_cache_used_peak_bytes"] == "TGI has no gauge of KV use"
    assert ("info" in record["witnesses"]) is (sweep.release == "2.2.0")
    assert [each for each in record["warnings"] if "as None + 8" not in each] == []
    assert (
        interpret(RunFolder(sweep.workspace.out / record["id"])).model_dump(mode="json") == record
    )


def test_requests_have_their_exact_lengths(sweep):
    evidence = json.loads((sweep.workspace.out / sweep.on["id"] / "evidence.json").read_text())
    counts = [(e["prompt_tokens"], e["output_tokens"]) for e in evidence["load"]["exchanges"]]
    assert counts == [(None if sweep.release == "2.2.0" else n, 8) for n in (17, 33, 65)]
    load = sweep.on["workload_result"]
    assert load["peak_running"] == 3
    assert 0 < load["median_first_token_s"] < load["median_latency_s"]


def test_graphs_cost_the_difference_to_the_run_without(sweep):
    report = sweep.workspace.kvscope("report", "out", "--format", "csv").stdout
    # Rows are in the order of the starts, and either GPU may have been the first.
    cost = {row["id"]: row["graph_difference_bytes"] for row in csv.DictReader(io.StringIO(report))}
    assert cost == {sweep.on["id"]: str(6 * server.BYTES_PER_GRAPH), sweep.off["id"]: ""}


def test_each_start_is_private_and_leaves_nothing(sweep):
    first, second = starts(sweep.workspace)
    args = second["args"]
    assert args.get("usage_stats") == "off" or args["disable_usage_stats"] == "true"
    assert (args["max_batch_size"], args["num_shard"]) == (None, 1)
    assert len({args["port"], args["master_port"], args.get("prometheus_port"), 9000}) == 4
    assert first["args"]["shard_uds_path"] != args["shard_uds_path"]
    assert not any(map(is_running, first["pids"] + second["pids"]))


def test_running_out_in_warm_up_is_a_result(gpu_workspace):
    workspace = with_launcher(gpu_workspace, "3.3.7")
    workspace.scenario(engine="tgi", env={"STAND_IN_FAULT": "oom_warmup"})
    (record,) = workspace.run()
    assert record["outcome"] in ("oom_warmup", "oom_profile")
    assert "prefill tokens" in record["reason"]


def test_an_early_end_of_text_is_reported_and_the_key_is_sent(gpu_workspace):
    workspace = with_launcher(gpu_workspace, "3.3.7")
    env = {"STAND_IN_FAULT": "early_eos", "API_KEY": "open-sesame"}
    workspace.scenario(engine="tgi", env=env, workload=WORKLOAD)
    (record,) = workspace.run()
    assert "A request of 17 + 8 tokens was counted by the server as 17 + 2." in record["warnings"]
    assert "open-sesame" not in json.dumps(record)
