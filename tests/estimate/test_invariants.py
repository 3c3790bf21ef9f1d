"""What must hold for any request. The examples are derived from each test, and so never vary."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from profiler.engines.vllm.sizing.budget import evaluate
from profiler.estimate import load_calibration, predict, read_request
from tests.support.vllm_model import start_of

pytestmark = pytest.mark.slow

GIB = 2**30
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

requests = st.fixed_dictionaries(
    {
        "model": st.sampled_from(
            [
                "Qwen/Qwen3-8B",
                "Qwen/Qwen3-30B-A3B",
                "Qwen/Qwen3-Next-80B-A3B-Instruct",
                "google/gemma-3-4b-it",
                "deepseek-ai/DeepSeek-V2-Lite",
                "openai/gpt-oss-20b",
            ]
        ),
        "gpu": st.sampled_from(["h100", "l40s", "b200"]),
        "gpu_total_bytes": st.integers(20 * GIB, 200 * GIB),
        "engine_version": st.sampled_from(
            ["0.10.2", "0.12.0", "0.19.0", "0.25.1", "0.32.0", "0.35.0"]
        ),
        "compile_cache": st.sampled_from(["cold", "warm", None]),
        "settings": st.fixed_dictionaries(
            {
                "max_model_len": st.integers(1, 32768),
                "max_num_seqs": st.integers(1, 1024),
                "max_num_batched_tokens": st.integers(1024, 16384),
                "gpu_memory_utilization": st.floats(0.5, 0.92),
                "tensor_parallel_size": st.sampled_from([1, 2, 4]),
                "pipeline_parallel_size": st.sampled_from([1, 2]),
            }
        ),
    }
)


def ask(request, **changes):
    return predict(read_request(request | {"settings": request["settings"] | changes}))


def blocks(prediction):
    return prediction.predicted.kv_cache_blocks or 0


@seeded
@given(requests)
def test_the_parts_sum_to_the_budget(request):
    prediction = ask(request)
    assume(prediction.outcome == "ok")
    figures, version = prediction.predicted, request["engine_version"]
    stage = evaluate(start_of(read_request(request)), load_calibration()).limiting_stage
    parts = figures.weights_bytes + figures.activation_bytes + figures.non_torch_bytes
    parts += figures.kv_cache_bytes
    rounding = stage.formulas.block_bytes
    if version == "0.35.0":
        parts += figures.cuda_graph_bytes + stage.charges["margin_bytes"]
        parts += stage.charges.get("warmup_bytes", 0)
        rounding += 2 * 2**20 * len(stage.formulas.weights.layers)
    elif version >= "0.20":
        parts += figures.cuda_graph_estimate_bytes or 0
    assert 0 <= figures.budget_bytes - parts < rounding


@seeded
@given(requests, st.floats(0, 0.05))
def test_a_larger_budget_never_fits_less(request, more):
    larger = ask(
        request, gpu_memory_utilization=request["settings"]["gpu_memory_utilization"] + more
    )
    assume(larger.outcome != "insufficient_free_memory")
    assert blocks(larger) >= blocks(ask(request))


@seeded
@given(requests, st.integers(GIB, 40 * GIB))
def test_a_larger_card_never_fits_less(request, more):
    smaller = ask(request)
    larger = ask(request | {"gpu_total_bytes": request["gpu_total_bytes"] + more})
    assert blocks(larger) >= blocks(smaller)
    assert larger.outcome == "ok" or smaller.outcome != "ok"


@seeded
@given(requests)
def test_a_larger_batch_never_leaves_more_room(request):
    doubled = 2 * request["settings"]["max_num_batched_tokens"]
    assert blocks(ask(request, max_num_batched_tokens=doubled)) <= blocks(ask(request))


@seeded
@given(requests)
def test_every_figure_lies_in_its_interval(request):
    prediction = ask(request)
    for name, value in prediction.predicted.known().items():
        low, high = prediction.interval[name]
        assert low <= value <= high, name
