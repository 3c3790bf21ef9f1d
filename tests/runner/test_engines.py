"""Data-parallel engines, a drafter and LoRA on the GPU path, with stand-in cards and server."""

import csv
import io

import pytest

from tests.support import vllm_stand_in as server
from tests.support.cli import Workspace, json_lines
from tests.support.nvml import StandInNvml

pytestmark = pytest.mark.slow

SHARDS, BLOCKS_OF_A_REQUEST = 2, 40


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    nvml = StandInNvml.create(folder, count=4)
    workspace = Workspace(folder, nvml.env | {"KVSCOPE_CACHE_DIR": str(folder / "own-cache")})
    keys = {
        "settings": {"tensor_parallel_size": SHARDS, "max_model_len": 1024},
        "workload": {"concurrency": 3, "prompt_tokens": 625, "output_tokens": 12},
    }
    workspace.scenario(**keys, extra_args="--data-parallel-size 2")
    (several,) = workspace.run()
    workspace.scenario(**keys, extra_args="""--enable-lora --speculative-config '{"a": 1}'""")
    (drafted,) = json_lines(workspace.kvscope("run", "scenario.yaml", "--out", "one", "--json"))
    return workspace, nvml, several, drafted


def test_each_rank_has_its_engines_pool_and_its_own_cards_samples(sweep):
    _, nvml, record, _ = sweep
    assert (record["outcome"], record["warnings"]) == ("ok", [])
    assert [each["id"] for each in record["sampling"]["devices"]] == [d.uuid for d in nvml.devices]
    first, second = (pool["kv_cache_blocks"] for pool in record["engine_pools"])
    assert first - second == server.FEWER_BLOCKS
    assert [rank["kv_cache_blocks"] for rank in record["ranks"]] == [first] * 2 + [second] * 2
    outside_the_pool = server.CONTEXT + server.WEIGHTS + server.NON_TORCH + server.GRAPHS
    for rank in record["ranks"]:
        assert rank["kv_cache_bytes"] == rank["kv_cache_blocks"] * server.BLOCK_BYTES
        assert rank["device_peak_bytes"] == outside_the_pool + rank["kv_cache_bytes"]
    assert (record["limiting_rank"], record["observed"]["kv_cache_blocks"]) == (2, second)
    assert record["server_pool"]["kv_cache_tokens"] == (first + second) * server.BLOCK_SIZE
    assert record["server_pool"]["kv_cache_bytes"] == (first + second) * SHARDS * server.BLOCK_BYTES


def test_kv_in_use_is_counted_in_each_engines_own_blocks(sweep):
    *_, record, _ = sweep
    request = BLOCKS_OF_A_REQUEST * server.BLOCK_BYTES
    used = [pool["kv_cache_used_peak_bytes"] for pool in record["engine_pools"]]
    assert sorted(used) == [SHARDS * request, 2 * SHARDS * request]
    result = record["workload_result"]
    assert record["observed"]["kv_cache_used_peak_bytes"] == 2 * request
    assert result["kv_cache_used_peak_bytes"] == 2 * request
    assert record["server_pool"]["kv_cache_used_peak_bytes"] == 3 * SHARDS * request
    assert result["server_kv_cache_used_peak_bytes"] == 3 * SHARDS * request


def test_the_drafter_and_lora_are_parts_of_the_weights_and_the_pool(sweep):
    *_, record = sweep
    for rank in record["ranks"]:
        assert (rank["drafter_weights_bytes"], rank["lora_bytes"]) == (server.DRAFTER, server.LORA)
        assert rank["weights_bytes"] == server.WEIGHTS + server.DRAFTER + server.LORA
        assert rank["drafter_kv_cache_bytes"] == rank["kv_cache_bytes"] * server.DRAFTER_KV_SHARE
    assert record["unexplained_bytes"] == pytest.approx(server.CONTEXT, abs=0.0051 * server.GIB)


def test_the_reports_show_the_whole_server_and_the_parts(sweep):
    workspace, _, several, drafted = sweep
    tokens = [several["server_pool"]["kv_cache_tokens"], drafted["observed"]["kv_cache_tokens"]]
    table = workspace.kvscope("report", "out", "one", "--format", "csv").stdout
    rows = sorted(csv.DictReader(io.StringIO(table)), key=lambda row: -int(row["engine_count"]))
    assert [int(row["server_kv_cache_tokens"]) for row in rows] == tokens
    assert [int(row["observed_lora_bytes"]) for row in rows] == [0, server.LORA]
    for form in ("markdown", "html"):
        text = workspace.kvscope("report", "out", "one", "--format", form).stdout
        assert all(each in text for each in (f"{tokens[0]:,}", "drafter KV", "LoRA buffers"))


def test_the_gate_fails_on_the_lost_engine_and_names_every_cause(sweep):
    workspace, _, several, drafted = sweep
    (comparison,) = json_lines(workspace.kvscope("compare", "out", "one", "--json", status=1))
    lost = several["server_pool"]["kv_cache_tokens"] - drafted["observed"]["kv_cache_tokens"]
    causes = comparison["causes"]
    assert comparison["kv_cache_tokens_change"] == sum(causes.values()) == -lost
    assert causes["engines"] == -several["server_pool"]["kv_cache_tokens"] // 2
    per_token = server.BLOCK_BYTES // server.BLOCK_SIZE
    assert causes["lora"] == pytest.approx(-server.LORA / per_token, abs=1)
    assert causes["drafter_weights"] == pytest.approx(-server.DRAFTER / per_token, abs=1)
    assert causes["weights"] == 0
