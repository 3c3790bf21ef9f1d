from collections import Counter

import pytest

from profiler.architecture import load_config
from profiler.estimate import predict, read_request
from profiler.estimate.prediction import certain_failure
from profiler.records.measurement_file import read_measurements
from tests.support.cli import ROOT, STAND_IN_COMMAND


def verdict(**fields):
    request = read_request(
        {"model": "Qwen/Qwen3-8B", "gpu": "l4", "engine_version": "0.19.0"} | fields
    )
    return predict(request), certain_failure(request, load_config(request.model))


@pytest.mark.slow
def test_no_published_start_that_worked_would_be_skipped():
    skipped = Counter(
        row.outcome == "ok"
        for row in read_measurements(ROOT / "results" / "published" / "vllm.jsonl")
        if certain_failure(row.request, load_config(row.request.model))
    )
    assert (skipped[True], skipped[False] > 5) == (0, True)


def test_a_close_call_is_tried_and_a_clear_one_is_not():
    longest = verdict()[0].longest_context
    close, reason = verdict(settings={"max_model_len": longest + 32})
    assert (close.outcome, reason) == ("kv_cache_too_small", None)
    assert "oom_load" in verdict(model="Qwen/Qwen3-14B")[1]


@pytest.mark.parametrize(
    "doubt",
    [
        {"extra_args": ["--cpu-offload-gb", "20"]},
        {"engine_version": "0.99.0"},
        {"engine_version": None},
    ],
)
def test_what_the_model_does_not_know_is_tried(doubt):
    request = read_request(
        {"model": "Qwen/Qwen3-14B", "gpu": "l4", "engine_version": "0.19.0"} | doubt
    )
    assert certain_failure(request, load_config(request.model)) is None


@pytest.mark.slow
def test_a_skipped_point_has_its_reason_and_is_run_once_the_key_is_gone(workspace):
    keys = {
        "engine": {"command": STAND_IN_COMMAND, "version": "0.35.0"},
        "settings": {"kv_cache_memory_bytes": "8MiB", "load_format": "dummy"},
        "sweep": {"max_model_len": [16, 100_000]},
    }
    workspace.scenario(skip_hopeless=True, **keys)
    started, skipped = workspace.run()
    assert (started["outcome"], skipped["outcome"]) == ("ok", "skipped")
    assert skipped["reason"].startswith("Predicted kv_cache_too_small, even at best.")
    assert "The weights are random (dummy)" in " ".join(started["notes"])
    workspace.scenario(**keys)
    assert workspace.run()[1]["outcome"] == "kv_cache_too_small"
