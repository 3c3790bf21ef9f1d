"""Data parallelism and LoRA on real vLLM on the CPU, and the probe's reading of a drafter."""

import ipaddress
import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.spec import EngineSpec
from profiler.engines.vllm.launch import PROBE_FOLDER
from tests.support.cli import Workspace, json_lines
from tests.support.models import LLAMA

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SLOTS, RANK, BYTES_PER_VALUE = 2, 8, 2
BLOCK_BYTES, BLOCKS = 128 * 1536, 106


def listening_addresses(root):
    addresses = set()
    with suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            with suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                addresses |= {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    return addresses


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("engines"))
    workspace.scenario(
        engine="vllm",
        settings={
            "load_format": "dummy",
            "max_model_len": 1000,
            "kv_cache_memory_bytes": BLOCKS * BLOCK_BYTES,
            "data_parallel_size": 2,
        },
        extra_args=f"--enable-lora --max-loras {SLOTS} --max-lora-rank {RANK}",
        workload={"concurrency": 8, "prompt_tokens": 129, "output_tokens": 120},
    )
    addresses = set()
    with (workspace.path / "output").open("w") as output:
        child = workspace.start(
            "run", "scenario.yaml", "--out", "out", stdout=output, stderr=output
        )
        try:
            while child.poll() is None:
                addresses |= listening_addresses(child.pid)
                time.sleep(0.5)
        finally:
            child.kill()
    (path,) = workspace.out.glob("*/record.json")
    return workspace, json.loads(path.read_text()), addresses


def test_each_engine_has_its_pool_and_the_server_their_sum(start):
    _, record, _ = start
    predicted = record["predicted"]
    assert (record["outcome"], predicted["kv_cache_tokens"]) == ("ok", 13_250)
    assert predicted["kv_cache_used_peak_bytes"] is None
    assert not [each for each in record["warnings"] if "running together" not in each]
    assert [rank["kv_cache_bytes"] for rank in record["ranks"]] == [BLOCKS * BLOCK_BYTES] * 2
    assert [pool["kv_cache_blocks"] for pool in record["engine_pools"]] == [BLOCKS] * 2
    server, observed = record["server_pool"], record["observed"]
    assert (server["kv_cache_blocks"], server["kv_cache_tokens"]) == (2 * BLOCKS, 26_500)
    assert (observed["kv_cache_blocks"], observed["kv_cache_tokens"]) == (BLOCKS, 13_250)


def test_kv_in_use_is_added_up_over_the_engines(start):
    _, record, _ = start
    assert record["server_pool"]["kv_cache_used_peak_bytes"] == 8 * 2 * BLOCK_BYTES
    used = [pool["kv_cache_used_peak_bytes"] for pool in record["engine_pools"]]
    assert record["observed"]["kv_cache_used_peak_bytes"] == max(used)


def test_lora_slots_equal_their_arithmetic(start):
    _, record, _ = start
    hidden, inner = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    kv = hidden // LLAMA["num_attention_heads"] * LLAMA["num_key_value_heads"]
    # An adapter of an n × m matrix has rank × (n + m) values. By default embeddings get none.
    layer = 2 * (hidden + hidden) + 2 * (hidden + kv) + 3 * (hidden + inner)
    sides = LLAMA["num_hidden_layers"] * layer
    for rank in record["ranks"]:
        assert rank["lora_bytes"] == SLOTS * RANK * sides * BYTES_PER_VALUE
        rest = rank["weights_bytes"] - rank["lora_bytes"]
        assert rest == pytest.approx(rank["parameter_bytes"], rel=0.001)
        assert rank["drafter_weights_bytes"] == 0


def test_every_port_is_on_loopback(start):
    *_, addresses = start
    assert len(addresses) > 1
    assert [each for each in addresses if not ipaddress.ip_address(each.ip).is_loopback] == []


def test_its_log_imports_as_one_server(start):
    workspace, record, _ = start
    done = workspace.kvscope("import", workspace.out / record["id"] / "engine.log", "--json")
    (imported,) = json_lines(done)
    assert (imported["outcome"], imported["warnings"]) == ("ok", [])
    assert imported["server_pool"]["kv_cache_tokens"] == 26_500


@pytest.fixture(scope="module")
def answers():
    engine = choose_engine(EngineSpec(name="vllm"), "cpu")
    ensure_installed(engine, lambda _: None)
    command = [engine.bin_dir / "python", Path(__file__).with_name("probe_on_modules.py")]
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(PROBE_FOLDER)})
    )


@pytest.mark.parametrize(
    ("case", "values", "share"),
    [
        ("first runner", 2 * 800 + 64, 0.25),
        ("second runner", 2 * 800 + 64, 0.25),
        ("shared", 64, 0.25),
        ("no cache", 2 * 800 + 64, 0),
        ("ngram", 0, 0),
        ("first stage", 0, 0),
    ],
)
def test_the_probe_counts_what_only_the_drafter_holds(answers, case, values, share):
    answer = answers[case]
    assert (answer["drafter_weights_bytes"], answer["drafter_kv_share"]) == (4 * values, share)


def test_a_drafter_that_is_not_found_is_unknown(answers):
    assert "drafter_weights_bytes" not in answers["renamed"]
    assert "AttributeError" in answers["renamed"]["missing"]["drafter_weights_bytes"]


def test_the_cache_leaves_out_graph_pools_and_other_devices(answers):
    assert answers["cached"] == 70 + 7
