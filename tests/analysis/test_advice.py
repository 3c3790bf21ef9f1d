"""Advice must be able to work, by every figure in the evidence and by the model."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from profiler import api
from profiler.analysis.diagnose import diagnose
from profiler.architecture import load_config
from profiler.estimate import predict, read_request
from profiler.reporting.export import Format, render
from tests.support.logs import OUT_OF_MEMORY, READY, text_of, vllm_line, vllm_opening
from tests.support.records import make_record

GIB = 2**30
NO_POOL = "ValueError: No available memory for the cache blocks."
MTP = {"method": "mtp", "num_speculative_tokens": 1}


@pytest.fixture
def imported(tmp_path):
    def call(version, lines, model="private/model", gpu=None, **arguments):
        opening = [each.replace("0.12.0", version) for each in vllm_opening(model, **arguments)]
        (tmp_path / "log").write_text(text_of([*opening, *map(vllm_line_or_error, lines)]))
        (record,) = api.import_logs(tmp_path / "log", gpu=gpu)
        return record

    return call


def vllm_line_or_error(text):
    return text if "Error" in text or "File" in text or text == READY else vllm_line(text)


def values(record, setting):
    remedies = record.diagnosis.remedies
    return [each.settings[setting] for each in remedies if setting in each.settings]


def too_small(needed, pool):
    return (
        f"ValueError: To serve at least one request with the model's max seq len (65536), ({needed}"
        f" GiB KV cache is needed, which is larger than the available KV cache memory ({pool} GiB)."
    )


@pytest.mark.parametrize(("needed", "sizes"), [(70.79, []), (52.2, [53 * GIB])])
def test_a_larger_pool_must_fit_beside_the_weights(imported, needed, sizes):
    lines = [
        "Model loading took 30.61 GiB memory and 20.0 seconds",
        "Initial free memory 93.88 GiB, reserved 49.0 GiB memory for KV Cache as specified",
        too_small(needed, 49.0),
    ]
    record = imported("0.26.0", lines, kv_cache_memory_bytes=49 * GIB)
    assert values(record, "kv_cache_memory_bytes") == sizes


@pytest.mark.parametrize(("free", "shares"), [(79, [0.53]), (41, [])])
def test_a_higher_utilization_must_be_free(imported, free, shares):
    lines = [f"Free memory on device ({free}/80 GiB) on startup. Desired", too_small(10, 8)]
    record = imported("0.19.0", lines, gpu_memory_utilization=0.5)
    assert values(record, "gpu_memory_utilization") == shares


def test_a_smaller_pool_comes_with_a_context_that_it_still_holds(imported):
    lines = ["Available KV cache memory: 5 GiB", "GPU KV cache size: 105,000 tokens", READY]
    asked = {"max_model_len": 100_000, "gpu_memory_utilization": 0.9}
    record = imported("0.24.0", [*lines, OUT_OF_MEMORY], **asked)
    (share,), (length,) = (values(record, name) for name in reversed(asked))
    assert length < 105_000 * (1 - (0.9 - share) * 21.98 / 5)


def test_a_drafter_that_did_not_fit_is_the_first_to_go(imported):
    record = imported("0.27.1", ["Loading drafter model...", OUT_OF_MEMORY], speculative_config=MTP)
    assert record.diagnosis.remedies[0].settings == {"speculative_config": None}
    assert "in the drafter" in record.diagnosis.summary


@pytest.mark.parametrize(
    ("version", "change"),
    [
        ("0.17.1", {"language_model_only": True}),
        ("0.11.0", {"limit_mm_per_prompt": {"image": 0, "video": 0}}),
    ],
)
def test_an_encoder_that_ran_out_calls_for_limits_on_images(imported, version, change):
    frames = [f'  File "/vllm/a.py", line 1, in {n}' for n in ("profile_run", "embed_multimodal")]
    first, second, *_ = imported(version, [*frames, OUT_OF_MEMORY]).diagnosis.remedies
    assert (first.settings, "max_pixels" in second.text) == (change, True)


@pytest.mark.parametrize(("estimate", "is_offered"), [(3, True), (0.5, False)])
def test_the_graph_estimate_is_offered_where_it_takes_the_pool(imported, estimate, is_offered):
    lines = [f"Estimated CUDA graph memory: {estimate} GiB total", too_small(10, 8)]
    variables = [each.env for each in imported("0.24.0", lines).diagnosis.remedies]
    assert ({"VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": "0"} in variables) == is_offered


def test_a_pool_far_below_the_prediction_points_to_a_second_server(imported):
    lines = ["Model loading took 1.12 GiB memory", "Available KV cache memory: -3.2 GiB", NO_POOL]
    asked = {"gpu_memory_utilization": 0.2, "max_model_len": 8192}
    record = imported("0.28.0", lines, "Qwen/Qwen3-0.6B", "5090", **asked)
    assert "one after another" in record.diagnosis.remedies[0].text


@pytest.mark.parametrize("model", ["private/model", "Qwen/Qwen3-8B"])
@pytest.mark.parametrize(("version", "has_pool"), [("0.33.0", True), ("0.34.0", False)])
def test_from_0_34_capture_has_no_pool_to_shrink(imported, model, version, has_pool):
    lines = ["Available KV cache memory: 52.6 GiB", "Capturing CUDA graphs", OUT_OF_MEMORY]
    lines[-1] = lines[-1].replace("21.98", "79.19")
    record = imported(version, lines, model, max_model_len=8192, gpu_memory_utilization=0.9)
    advice = " ".join(each.text for each in record.diagnosis.remedies)
    assert ("gpu_memory_utilization" in advice) == has_pool
    assert ("with the pool in place" in record.diagnosis.summary) == has_pool
    assert (record.observed.kv_cache_bytes is not None) == has_pool


def test_at_most_three_remedies_are_printed(imported):
    record = imported("0.24.0", [too_small(10, 8)], gpu="a10g", gpu_memory_utilization=0.8)
    text = render([record], Format.TABLE, 200).decode()
    assert (len(record.diagnosis.remedies) > 3, text.count("Try: "), text.count("Or: ")) == (
        True,
        1,
        2,
    )


MODELS = {
    "Qwen/Qwen3-8B": [
        {},
        {"speculative_config": MTP | {"method": "draft_model", "model": "Qwen/Qwen3-0.6B"}},
    ],
    "Qwen/Qwen3-32B": [{}],
    "Qwen/Qwen3-30B-A3B": [{}],
    "Qwen/Qwen3.6-27B": [{}, {"speculative_config": MTP}],
    "google/gemma-3-27b-it": [{}, {"limit_mm_per_prompt": {"image": 2}}],
}


@pytest.mark.slow
@settings(
    max_examples=40, deadline=None, derandomize=True, suppress_health_check=["filter_too_much"]
)
@given(st.data())
def test_each_remedy_starts_by_the_model(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    model = pick(*MODELS)
    asked = pick(*MODELS[model]) | {
        "max_model_len": pick(32_768, 8192),
        "gpu_memory_utilization": pick(0.7, 0.9, 0.98),
    }
    subject = {"model": model, "engine_version": pick("0.19.0", "0.29.0", "0.35.0")}
    subject["gpu"] = pick("a10g", "l40s", "h100")
    request = read_request(subject | {"settings": asked})
    outcome = predict(request).outcome
    assume(outcome not in (None, "invalid_settings"))
    outcome = pick("oom_graph_capture", "oom_serving") if outcome == "ok" else outcome
    record = make_record(**subject, settings=asked, outcome=outcome, observed={})
    remedies = diagnose(record, request, load_config(model), None).remedies
    assert remedies
    for remedy in (each for each in remedies if each.settings or each.env):
        changed = {"settings": asked | remedy.settings, "env": remedy.env}
        assert predict(read_request(subject | changed)).outcome == "ok", remedy.text


@pytest.mark.parametrize(
    ("gpu", "arguments", "useless"),
    [
        ("a10g", {}, ("max_num_seqs", "cudagraph_mode", "ESTIMATE", "quantized")),
        (None, {"gpu_memory_utilization": 0.9}, ("gpu_memory_utilization",)),
        (None, {"kv_cache_memory_bytes": 4 * GIB}, ("max_num_seqs", "cudagraph", "quantized")),
    ],
)
def test_no_direction_is_given_that_cannot_free_enough(imported, gpu, arguments, useless):
    lines = ["Model loading took 15 GiB memory", too_small(40, 4)]
    remedies = imported("0.21.0", lines, gpu=gpu, **arguments).diagnosis.remedies
    texts = " ".join(each.text for each in remedies)
    assert ("tensor_parallel_size" in texts, [n for n in useless if n in texts]) == (True, [])


def test_a_higher_utilization_must_leave_a_pool(imported):
    lines = ["Available KV cache memory: -4 GiB", NO_POOL]
    record = imported("0.21.0", lines, gpu="a10g", gpu_memory_utilization=0.9)
    assert not any("utilization" in each.text for each in record.diagnosis.remedies)
