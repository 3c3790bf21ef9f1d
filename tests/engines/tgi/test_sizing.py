"""TGI's sizing rule, worked by its source's arithmetic. No figure here is a measurement."""

import pytest

from profiler import api
from profiler.core.errors import InputError

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
TOKEN_BYTES = 2 * 32 * 8 * 128 * 2
PINNED = {"max_model_len": 4096, "max_num_batched_tokens": 4095}


def predict(version="3.3.7", model=MODEL, gpu="h100", **options):
    return api.predict(model, gpu, engine="tgi", engine_version=version, **PINNED | options)


def in_use(figures):
    return figures.weights_bytes + figures.non_torch_bytes + figures.activation_bytes


@pytest.mark.parametrize(("version", "wiggle"), [("3.0.0", 0.95), ("3.2.0", 0.93), ("3.3.7", 0.9)])
def test_from_3_0_the_wiggle_room_scales_the_total(version, wiggle):
    answer = predict(version, gpu_memory_utilization=0.8)
    room = wiggle * 0.8 * answer.gpu_total_bytes - in_use(answer.predicted)
    assert answer.predicted.kv_cache_tokens == answer.predicted.kv_cache_blocks
    assert answer.predicted.kv_cache_tokens == room // TOKEN_BYTES


def test_in_2_2_it_scales_what_the_warm_up_left_free():
    answer, block = predict("2.2.0"), 16 * TOKEN_BYTES
    free = answer.gpu_total_bytes - in_use(answer.predicted) - 256 * block
    assert answer.predicted.kv_cache_tokens == 16 * (0.95 * free // block + 256)


def test_graphs_are_outside_the_budget():
    on, off = predict().predicted, predict(cudagraph_mode="NONE").predicted
    assert on.kv_cache_tokens == off.kv_cache_tokens
    assert on.cuda_graph_bytes > off.cuda_graph_bytes == 0


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"gpu": "t4", "version": "2.2.0"}, "oom_load"),
        ({"gpu": "a10g", "version": "2.2.0", "max_num_batched_tokens": 32_000}, "oom_profile"),
        ({"tensor_parallel_size": 16}, "invalid_settings"),
        ({"version": "2.2.0", "max_num_batched_tokens": 1000}, "invalid_settings"),
    ],
)
def test_failed_starts(options, outcome):
    assert predict(**options).outcome == outcome


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"version": "2.2.0", "kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"version": "1.4.0"}, "1.4.0"),
        ({"gpu": "cpu"}, "CPU"),
        ({"env": {"TGI_WIGGLE_ROOM": "1"}}, "TGI_WIGGLE_ROOM"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(options, named):
    with pytest.raises(InputError, match=named):
        predict(**options)


def test_every_prediction_says_that_it_is_uncalibrated():
    assert "uncalibrated" in predict().warnings[0]
