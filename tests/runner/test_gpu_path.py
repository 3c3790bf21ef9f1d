"""The GPU path end to end: the real command and NVML binding, a stand-in library and server."""

import csv
import io
import shutil

import pytest

from profiler.records.interpret import interpret
from profiler.store import RunFolder
from tests.support import vllm_stand_in as server
from tests.support.cli import STAND_IN_COMMAND, Workspace, json_lines
from tests.support.nvml import StandInNvml

pytestmark = pytest.mark.slow

WORKLOAD = {"concurrency": 3, "prompt_tokens": [17, 33, 65], "output_tokens": 8}
USED_BLOCKS = 2 + 3 + 5


@pytest.fixture(scope="module", params=["0.35.0", "0.19.0"])
def sweep(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    nvml = StandInNvml.create(folder, count=2)
    nvml.devices[1].set_used(8 * server.MIB)
    workspace = Workspace(folder, nvml.env | {"KVSCOPE_CACHE_DIR": str(folder / "own-cache")})
    workspace.scenario(
        engine={"command": STAND_IN_COMMAND, "version": request.param},
        settings={"gpu_memory_utilization": 0.1},  # about the stand-in's budget
        sweep={"cudagraph_mode": ["NONE", "FULL_AND_PIECEWISE"]},
        env={"STAND_IN_VERSION": request.param, "STAND_IN_START_S": "1.2"},
        workload=WORKLOAD,
    )
    off, on = workspace.run("--gpus", "1")
    return workspace, nvml, off, on


def test_each_figure_comes_from_the_most_exact_witness(sweep):
    *_, record = sweep
    observed, sources = record["observed"], record["sources"]
    assert (record["outcome"], record["warnings"]) == ("ok", [])
    assert (observed["weights_bytes"], sources["weights_bytes"]) == (server.WEIGHTS, "probe")
    assert observed["activation_bytes"] == server.ACTIVATION
    assert observed["non_torch_bytes"] == server.NON_TORCH
    assert observed["budget_bytes"] == server.BUDGET
    assert observed["kv_cache_bytes"] == observed["kv_cache_blocks"] * server.BLOCK_BYTES
    assert observed["kv_cache_tokens"] == observed["kv_cache_blocks"] * server.BLOCK_SIZE
    assert (sources["cuda_graph_bytes"], sources["device_peak_bytes"]) == ("log", "nvml")


def test_every_figure_has_a_source_or_a_reason(sweep):
    *_, record = sweep
    for name, value in record["observed"].items():
        assert (name in record["unknown"]) is (value is None)
        assert (name in record["sources"]) is (value is not None)


def test_samples_are_of_the_chosen_gpu_above_its_baseline(sweep):
    _, nvml, _, record = sweep
    assert record["gpu"] == nvml.devices[1].name
    assert record["machine"]["driver_version"]
    (device,) = record["sampling"]["devices"]
    assert (device["id"], device["released"]) == (nvml.devices[1].uuid, True)
    resident = server.CONTEXT + server.WEIGHTS + server.NON_TORCH + server.GRAPHS
    pool = record["observed"]["kv_cache_bytes"]
    assert record["observed"]["device_peak_bytes"] == resident + pool
    assert record["witnesses"]["nvml"]["kv_cache_bytes"] == pool
    assert record["unexplained_bytes"] == pytest.approx(server.CONTEXT, abs=0.0051 * server.GIB)


def test_phases_are_marked(sweep):
    *_, record = sweep
    phases = {phase["phase"]: phase for phase in record["phases"]}
    assert {"load", "profile", "kv_allocation", "graph_capture", "idle", "workload"} <= set(phases)
    assert phases["load"]["end_bytes"] - phases["load"]["start_bytes"] == server.WEIGHTS
    assert phases["profile"]["peak_bytes"] - phases["profile"]["end_bytes"] == server.ACTIVATION


def test_used_kv_is_the_blocks_that_the_requests_held(sweep):
    *_, record = sweep
    assert record["observed"]["kv_cache_used_peak_bytes"] == USED_BLOCKS * server.BLOCK_BYTES
    load = record["workload_result"]
    assert (load["completed"], load["peak_running"], load["preemptions"]) == (3, 3, 0)
    assert 0 < load["median_first_token_s"] < load["median_latency_s"]


def test_graph_overhead_is_reported_three_ways(sweep):
    workspace, *_ = sweep
    off, on = csv.DictReader(
        io.StringIO(workspace.kvscope("report", "out", "--format", "csv").stdout)
    )
    assert int(on["graph_engine_bytes"]) == pytest.approx(server.GRAPHS, abs=0.0051 * server.GIB)
    assert int(on["graph_sampled_bytes"]) == server.GRAPHS
    assert int(on["graph_difference_bytes"]) == server.GRAPHS
    assert off["graph_difference_bytes"] == ""


def test_the_graphs_off_baseline_of_an_older_release_holds_torchs_cache(sweep):
    _, _, off, on = sweep
    extra_when_off = sum(
        sign * (each["observed"]["device_peak_bytes"] - each["observed"]["kv_cache_bytes"])
        for sign, each in ((1, off), (-1, on))
    )
    cached = server.CACHED if off["engine_version"] == "0.19.0" else 0
    assert off["ranks"][0]["torch_cache_bytes"] == cached
    assert extra_when_off == cached - server.GRAPHS


def test_the_record_is_rebuilt_from_the_evidence_alone(sweep):
    workspace, _, _, record = sweep
    assert interpret(RunFolder(workspace.out / record["id"])).model_dump(mode="json") == record


def test_a_second_run_starts_nothing(sweep):
    workspace, _, off, on = sweep
    assert workspace.run("--gpus", "1") == [off, on]


def test_the_results_calibrate_the_model(sweep):
    workspace, _, _, record = sweep
    workspace.kvscope("calibrate", "out", "--out", "mine.json")
    shutil.copytree(workspace.out, workspace.path / "copy")
    again = ("run", "scenario.yaml", "--out", "copy", "--json", "--calibration", "mine.json")
    resumed = json_lines(workspace.kvscope(*again))[-1]
    predicted = resumed["predicted"]
    assert resumed["started_at"] == record["started_at"]
    assert record["predicted"]["non_torch_bytes"] != pytest.approx(server.NON_TORCH, rel=0.001)
    assert predicted["non_torch_bytes"] == pytest.approx(server.NON_TORCH, rel=0.001)
    assert predicted["cuda_graph_bytes"] == pytest.approx(server.GRAPHS, rel=0.02)
