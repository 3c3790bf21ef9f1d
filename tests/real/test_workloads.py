"""One start of real vLLM serves a ramp, shared prefixes, mixed answers and `vllm bench serve`."""

import json

import pytest

from tests.support.cli import Workspace
from tests.support.models import LLAMA

pytestmark = [pytest.mark.slow, pytest.mark.extended]

USABLE_BLOCKS = 32
# A block holds 128 tokens on a CPU. Each request ends late in one, so its peak lasts many steps.
RAMP = [
    {"concurrency": n, "prompt_tokens": 100, "output_tokens": 150} for n in (1, 2, 4, 8, 12, 24)
]
UNSHARED = {"concurrency": 6, "prompt_tokens": 350, "output_tokens": 155}
SHARED = UNSHARED | {"shared_prefix_tokens": 300}
MIXED = {"concurrency": 6, "prompt_tokens": 100, "output_tokens": [20, 280]}
BENCH = {
    "command": "vllm bench serve --base-url {url} --model {model} --dataset-name random "
    "--random-input-len 150 --random-output-len 60 --num-prompts 12 --request-rate 8 --ignore-eos "
    "--save-result --result-dir {output_dir} --result-filename result.json"
}


def write_tokenizer(folder):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {f"w{n}": n for n in range(LLAMA["vocab_size"])},
            "unk_token": "w0",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("workloads"))


@pytest.fixture(scope="module")
def record(workspace):
    workspace.scenario(
        engine="vllm",
        settings={
            "load_format": "dummy",
            "dtype": "float32",
            "max_model_len": 1024,
            "kv_cache_memory_bytes": (USABLE_BLOCKS + 1) * 128 * 3072,
        },
        workloads=[*RAMP, UNSHARED, SHARED, MIXED, BENCH],
    )
    write_tokenizer(workspace.path / "model")
    (record,) = workspace.run()
    return record


def blocks(record, name):
    size = record["observed"]["kv_cache_bytes"] / record["observed"]["kv_cache_blocks"]
    return [each[name] and each[name] / size for each in record["workload_results"]]


def test_one_start_serves_them_all(record):
    assert [(each["outcome"], each["start"]) for each in record["workload_results"]] == [
        ("ok", 0)
    ] * 10
    assert record["warnings"] == []


def test_kv_in_use_is_exactly_as_predicted_below_the_pool(record):
    observed = blocks(record, "kv_cache_used_peak_bytes")
    predicted = blocks(record, "predicted_kv_cache_used_peak_bytes")
    assert observed[:5] == predicted[:5] == [2, 4, 8, 16, 24]
    assert observed[6:9] == predicted[6:9] == [24, 14, 9]


def test_only_the_top_of_the_ramp_preempts_as_predicted(record):
    bursts = record["workload_results"][:9]
    is_top = [position == 5 for position in range(9)]
    assert [each["preemptions"] > 0 for each in bursts] == is_top
    assert [each["predicted_to_exceed_pool"] for each in bursts] == is_top
    assert bursts[5]["peak_waiting"] > 0
    assert blocks(record, "kv_cache_used_peak_bytes")[5] == USABLE_BLOCKS


def test_only_the_full_blocks_of_a_shared_prefix_are_hits(record):
    unshared, shared = record["workload_results"][6:8]
    assert unshared["prefix_hit_rate"] == 0
    assert shared["prefix_hit_rate"] == pytest.approx(5 * 256 / (6 * 350), abs=1e-4)


def test_the_prefix_cache_is_reset_between_workloads(workspace, record):
    log = (workspace.out / record["id"] / "engine.log").read_text()
    assert log.count("Successfully reset prefix cache") == 9


def test_the_engines_own_benchmark_runs_and_is_watched(workspace, record):
    bench = record["workload_results"][-1]
    saved = json.loads(
        (workspace.out / record["id"] / bench["output_dir"] / "result.json").read_text()
    )
    assert saved["completed"] == 12
    assert bench["peak_running"] > 0
    assert bench["kv_cache_used_peak_bytes"] > 0
