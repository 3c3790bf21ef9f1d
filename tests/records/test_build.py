"""Runs, logs and measurement files go through one builder."""

import json
import shutil

import pytest

from profiler import api
from profiler.estimate import predict
from profiler.records.interpret import interpret
from profiler.records.load import load_request
from profiler.records.measured_starts import load_measured_starts
from profiler.store import RunFolder
from tests.support.cli import ROOT, json_lines
from tests.support.logs import READY, text_of, vllm_line

ESTIMATE = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
GIB = 2**30
TOKEN_BYTES = 147_456
QUICKSTART = ROOT / "results" / "quickstart"


def log_with_graph_estimate(state, pool_gib):
    tokens = pool_gib * GIB // TOKEN_BYTES // 16 * 16
    lines = (
        "vLLM API server version 0.20.2",
        "non-default args: {'model': 'Qwen/Qwen3-8B', 'max_model_len': 8192}",
        "Model loading took 15.27 GiB memory and 3.0 seconds",
        "Estimated CUDA graph memory: 2.00 GiB total",
        f"Available KV cache memory: {pool_gib:.2f} GiB",
        f"CUDA graph memory profiling is {state}.",
        f"GPU KV cache size: {tokens:,} tokens",
        f"Maximum concurrency for 8,192 tokens per request: {tokens / 8192:.2f}x",
    )
    return text_of([*map(vllm_line, lines), READY])


@pytest.fixture
def logs(tmp_path):
    for state, pool_gib in (("disabled", 22), ("enabled", 20)):
        (tmp_path / f"{state}.log").write_text(log_with_graph_estimate(state, pool_gib))
    return tmp_path / "disabled.log", tmp_path / "enabled.log"


def test_a_variable_that_the_log_reveals_is_kept_apart_from_those_asked_for(logs):
    assert [(each.env, each.detected_env) for each in api.import_logs(logs)] == [
        ({}, {ESTIMATE: "0"}),
        ({}, {ESTIMATE: "1"}),
    ]


def test_compare_blames_cuda_graphs_when_their_estimate_is_switched_on(logs, workspace):
    (comparison,) = json_lines(workspace.kvscope("compare", *logs, "--json", status=1))
    assert "CUDA graphs +2.00 GiB" in comparison["summary"]
    assert comparison["causes"]["cuda_graph"] == pytest.approx(-2 * GIB / TOKEN_BYTES, abs=1)
    assert abs(comparison["causes"]["unexplained"]) <= 16  # the pool has whole blocks


def test_a_run_detects_variables_too(tmp_path):
    folder = RunFolder(shutil.copytree(min(QUICKSTART.iterdir()), tmp_path / "run"))
    folder.log.write_text(log_with_graph_estimate("disabled", 22))
    record = interpret(folder)
    assert (record.env, record.detected_env) == ({}, {ESTIMATE: "0"})


def test_an_imported_record_gives_its_request_back(logs, tmp_path):
    (record,) = api.import_logs(logs[0], out=tmp_path / "out", gpu="l40s")
    request = load_request(RunFolder(tmp_path / "out" / record.id), record)
    assert (request.gpu, request.env) == ("l40s", {ESTIMATE: "0"})
    assert predict(request).predicted == record.predicted


def test_runs_and_measurements_give_the_requests_behind_their_predictions(tmp_path):
    request = {"model": "Qwen/Qwen3-8B", "gpu": "h100", "engine_version": "0.19.0"}
    row = {"request": request, "observed": {"weights_gib": 15}, "assumed": ["max_num_seqs"]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    *runs, measured = load_measured_starts([QUICKSTART, tmp_path / "rows.jsonl"])
    assert (len(runs), measured.figures) == (4, {"weights_bytes": 15 * GIB})
    for start in (*runs, measured):
        assert predict(start.request, start.config).predicted == start.record.predicted
