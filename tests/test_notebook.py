"""`plan`, `compare`, `calibrate` and `report` in Python, and what a notebook shows of results."""

import profiler
from tests.support.logs import text_of, vllm_log

MODEL = "Qwen/Qwen3-8B"


def write_log(folder, tokens):
    (path := folder / f"{tokens}.log").write_text(text_of(vllm_log(tokens)))
    return path


def test_a_plan_has_options_and_a_deployment():
    plan = profiler.plan(MODEL, context="8K", gpu="l40s", kv_cache_dtype="fp8")
    assert (
        list(plan.frame["gpu_count"])
        == [each["gpu_count"] for each in plan.options]
        == [1, 2, 4, 8]
    )
    assert "--kv-cache-dtype fp8" in plan.emit("vllm")
    assert repr(plan).startswith("The smallest that fits is 1 × L40S")
    assert "<td>1 × L40S</td>" in plan._repr_html_()


def test_a_comparison_says_whether_it_passes(tmp_path):
    base, new = (write_log(tmp_path, tokens) for tokens in (24_576, 16_384))
    found = profiler.compare(base, new)
    assert (found.passes, list(found.frame["kv_cache_tokens_change"])) == (False, [-8192])
    assert profiler.compare(base, new, max_loss="50%").passes


def test_a_calibration_can_be_used_at_once(tmp_path):
    out = tmp_path / "calibration.json"
    assert (
        profiler.calibrate(write_log(tmp_path, 168_960), out=out, gpu="l40s").rows[0]["runs"] == 1
    )
    asked = {"engine_version": "0.12.0", "max_model_len": 8192, "compile_cache": "warm"}
    tokens = profiler.predict(MODEL, "l40s", calibration=out, **asked).predicted.kv_cache_tokens
    assert abs(tokens - 168_960) < 500


def test_results_show_themselves_as_tables(tmp_path):
    log = write_log(tmp_path, 24_576)
    records = profiler.import_logs(log)
    for result in (profiler.report(log, out=tmp_path / "report.md"), records, records[0]):
        assert "<td>24,576</td>" in result._repr_html_()
    assert "24,576" in (tmp_path / "report.md").read_text()
    assert "<td>weights</td><td>15.27 GiB</td>" in profiler.predict(MODEL, "h100")._repr_html_()
