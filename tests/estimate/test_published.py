"""The shipped constants, and the accuracy that the manual states, against results/published."""

import json
import subprocess
from statistics import mean, median

import pytest

from profiler.estimate import predict, read_request
from profiler.estimate.calibration_file import SHIPPED_PATH
from tests.support.cli import KVSCOPE, ROOT

PUBLISHED = ROOT / "results" / "published" / "vllm.jsonl"


@pytest.fixture(scope="module")
def answered():
    rows = map(json.loads, PUBLISHED.read_text().splitlines())
    return [(row, predict(read_request(row["request"]))) for row in rows]


@pytest.fixture(scope="module")
def with_tokens(answered):
    return [pair for pair in answered if pair[0]["observed"].get("kv_cache_tokens")]


def test_kv_tokens_meet_the_target(with_tokens):
    errors = sorted(
        abs(answer.predicted.kv_cache_tokens / row["observed"]["kv_cache_tokens"] - 1)
        for row, answer in with_tokens
    )
    assert median(errors) < 0.0025
    assert errors[int(0.9 * len(errors))] < 0.01


def test_full_length_requests_are_right_for_hybrids_too(with_tokens):
    for row, answer in with_tokens:
        observed, predicted = row["observed"], answer.predicted
        if logged := observed.get("max_concurrency"):
            error = predicted.kv_cache_tokens / observed["kv_cache_tokens"]
            expected = pytest.approx(logged, rel=0.005, abs=0.01)
            assert predicted.max_concurrency / error == expected, row["id"]


def test_the_intervals_hold(with_tokens):
    inside = [
        low <= row["observed"]["kv_cache_tokens"] <= high
        for row, answer in with_tokens
        for low, high in [answer.interval["kv_cache_tokens"]]
    ]
    assert mean(inside) > 0.9


def test_every_failure_is_foreseen_or_warned_of_and_no_start_is_condemned(answered):
    for row, answer in answered:
        if answer.outcome != row["outcome"]:
            assert row["outcome"] == "oom_warmup", row["id"]
            assert "can then fail the warm-up" in " ".join(answer.warnings)


@pytest.mark.slow
def test_the_shipped_constants_are_what_calibrate_gives(tmp_path):
    out = tmp_path / "calibration.json"
    subprocess.run([*KVSCOPE, "calibrate", PUBLISHED, "--from-scratch", "--out", out], check=True)
    fresh, shipped = (json.loads(path.read_text())["constants"] for path in (out, SHIPPED_PATH))
    assert fresh == [each | {"value": pytest.approx(each["value"], rel=1e-3)} for each in shipped]
