import json

import pytest

from profiler.engines.vllm.http import read_cache_config, read_load
from profiler.engines.vllm.readings import read_probe
from profiler.engines.vllm.releases import traits_of


def probe(*workers, version="0.35.0"):
    results = [{"rank": rank, "device": "cuda"} | each for rank, each in enumerate(workers)]
    return read_probe(json.dumps({"results": results}), traits_of(version))


@pytest.mark.parametrize(
    ("version", "applied", "activation"),
    [("0.18.0", True, 700), ("0.18.0", False, 1000), ("0.21.0", True, 1000), ("0.27.1", True, 700)],
)
def test_activation_never_holds_the_graph_estimate(version, applied, activation):
    worker = {
        "peak_activation_memory": 1000,
        "cudagraph_memory_estimate": 300,
        "graph_estimate_applied": applied,
    }
    assert probe(worker, version=version).ranks[0].activation_bytes == activation


def test_the_limiting_stage_has_room_for_the_fewest_blocks_not_the_fewest_bytes():
    roomy = {"available_kv_cache_memory": 900, "kv_storage_bytes": 800, "kv_blocks": 10}
    tight = {"available_kv_cache_memory": 1000, "kv_storage_bytes": 1000, "kv_blocks": 10}
    assert probe(roomy, tight).limiting_rank == 1


def test_a_fixed_pool_has_no_budget():
    assert probe({"requested_memory": 5, "kv_storage_bytes": 1}).ranks[0].budget_bytes is None


@pytest.mark.parametrize("text", ["", "[]", '{"results": []}', '{"results": ["None"]}'])
def test_a_strange_answer_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"."):
        read_probe(text, traits_of(None))


def test_load_is_read_under_the_old_name_too():
    reading = read_load(
        'vllm:gpu_cache_usage_perc{model_name="a"} 0.25\n'
        "vllm:num_requests_running 3.0\n"
        "vllm:num_requests_running_by_reason 9.0\n"
        "vllm:num_preemptions_total 2.0\n"
        "vllm:num_preemptions_created 1.7e9\n"
    )
    assert (reading.kv_usage, reading.running, reading.preemptions) == (0.25, 3, 2)


def test_a_label_of_none_is_unknown():
    heard = read_cache_config('vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1\n')
    assert (heard.shared, heard.settings) == ({}, {"block_size": 16})
