"""The KV cache that workloads are predicted to hold. Blocks have 16 tokens, and 100 are usable."""

import pytest

from profiler.core.errors import InputError
from profiler.estimate.prediction import predict, read_request
from tests.support.models import GEMMA3, LLAMA

BURST = {"concurrency": 4, "prompt_tokens": 100, "output_tokens": 29}  # 8 blocks each


def predicted(*workloads, config=LLAMA, engine="vllm", **settings):
    if engine == "vllm":
        settings |= {"num_gpu_blocks_override": 101, "block_size": 16, "max_model_len": 330}
    request = {"model": "m", "gpu": "h100", "engine": engine, "settings": settings}
    return predict(read_request(request | {"workloads": workloads}), config)


@pytest.mark.parametrize(
    ("changes", "settings", "blocks"),
    [
        ({}, {}, 4 * 8),
        ({"output_tokens": 30}, {}, 4 * 9),
        ({}, {"max_num_seqs": 3}, 3 * 8),
        ({"shared_prefix_tokens": 64}, {}, 4 + 4 * 4),
        ({"shared_prefix_tokens": 63}, {}, 3 + 4 * 5),
        ({"shared_prefix_tokens": 64}, {"enable_prefix_caching": False}, 4 * 8),
        ({"output_tokens": [29, 45]}, {}, 4 * 8),  # the peak is before the short answers end
        ({"output_tokens": [29, 221]}, {}, 2 * 20),
        ({"output_tokens": [29, 221], "shared_prefix_tokens": 64}, {}, 4 + 2 * 16),
    ],
)
def test_the_blocks_that_a_burst_holds(changes, settings, blocks):
    prediction = predicted(BURST | changes, **settings)
    (load,) = prediction.workloads
    assert load.kv_cache_used_peak_bytes == blocks * prediction.ranks[0].kv_block_bytes


def test_a_burst_exceeds_the_pool_from_the_first_block_too_many():
    bursts = [{"concurrency": n, "prompt_tokens": 8, "output_tokens": 8} for n in (100, 101, 3)]
    prediction = predicted(*bursts)
    size = prediction.ranks[0].kv_block_bytes
    assert [
        (each.kv_cache_used_peak_bytes / size, each.kv_cache_needed_bytes / size, each.exceeds_pool)
        for each in prediction.workloads
    ] == [(100, 100, False), (100, 101, True), (3, 3, False)]
    assert prediction.predicted.kv_cache_used_peak_bytes == 100 * size


@pytest.mark.parametrize(
    ("workload", "config"),
    [({"command": "tool {url}"}, LLAMA), (BURST | {"shared_prefix_tokens": 64}, GEMMA3)],
)
def test_a_workload_that_is_not_modelled_leaves_the_highest_use_unknown(workload, config):
    prediction = predicted(BURST, workload, config=config)
    assert [each is not None for each in prediction.workloads] == [True, False]
    assert prediction.predicted.kv_cache_used_peak_bytes is None


def test_transformers_refuses_a_list():
    with pytest.raises(InputError, match="takes one workload"):
        predicted(BURST, BURST, engine="transformers")
