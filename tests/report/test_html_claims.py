"""What the HTML page says of a sweep must be true of it."""

import pytest

from profiler import api
from profiler.analysis.compare.history import histories
from profiler.reporting.frame import baseline_errors
from profiler.reporting.html.findings import findings
from profiler.reporting.html.graphs import graphs_of, graphs_panel
from profiler.reporting.html.parts import number_runs
from profiler.reporting.html.sweeps import axes_panel, swept_axes
from profiler.store import Found
from tests.support.logs import text_of, vllm_line
from tests.support.records import make_record, sized

GIB = 2**30


def runs_of(records):
    return number_runs([Found(each, "") for each in records])[0]


def headline(records):
    runs, past = runs_of(records), histories([Found(each, "") for each in records], None)
    return " ".join(findings(runs, swept_axes(runs), past, graphs_of(runs)))


def log(length, **fields):
    hidden = {"made_by": "import", "origin": "a.log", "assumed_settings": ["max_num_seqs"]}
    return sized(settings={"max_model_len": length}, **hidden | fields)


@pytest.fixture
def offline(tmp_path):
    """Imports the log of an `LLM()` that prints its config, and not its arguments."""

    def call(*lines, quantization=None, sizes=(1, 2, 4), ranks=1):
        config = (
            "Initializing a V1 LLM engine (v0.19.0) with config: model='Qwen/Qwen3-8B', "
            f"max_seq_len=8192, tensor_parallel_size={ranks}, quantization={quantization}, "
            f"compilation_config={{'cudagraph_capture_sizes': {list(sizes)}}}, a=1"
        )
        ending = ("GPU KV cache size: 300,000 tokens", "init engine (profile, create kv cache)")
        text = [vllm_line(config), *lines, *map(vllm_line, ending)]
        (tmp_path / "log").write_text(text_of(text))
        return api.import_logs(tmp_path / "log", gpu="h100")[0]

    return call


def test_no_setting_is_blamed_where_supposed_repeats_disagree():
    text = headline([log(1024), log(8192), log(8192, activation=12), log(8192, activation=14)])
    assert ("changes it most" in text, "a setting that is not logged" in text) == (False, True)
    assert "max_model_len changes it most" in headline([log(1024), log(8192, activation=12)])


def test_graphs_stand_beside_their_prediction_and_their_settings(offline):
    took = vllm_line("Graph capturing finished in 4 secs, took 0.50 GiB")
    runs = runs_of([offline(took), offline(took, sizes=range(1, 41))])
    panel = graphs_panel(runs, graphs_of(runs))
    observed, predicted = panel.charts[0].data
    assert (observed["x"], observed["y"], predicted["x"]) == ([3, 40], [512, 512], [3, 40])
    assert predicted["y"][0] < predicted["y"][1]
    assert {"mode", "capture sizes", "predicted"} <= set(panel.sections[0].header)
    assert list(swept_axes(runs)) == ["cudagraph_capture_sizes"]


def test_a_default_is_drawn_at_its_value():
    records = [sized(settings={"tensor_parallel_size": n} if n > 1 else {}) for n in (2, 4, 1)]
    assert axes_panel(swept_axes(runs_of(records))).charts[0].data[0]["x"] == [1, 2, 4]
    same = [sized(effective_settings={"dtype": "bfloat16"}), sized(settings={"dtype": "bfloat16"})]
    assert swept_axes(runs_of(same)) == {}


def test_a_worker_that_gets_its_number_late_is_one_rank(offline):
    figures = (
        "Model loading took 7.64 GiB memory",
        "torch peak memory increase: 1.9GiB; non-torch forward increase memory: 2.0GiB",
        "Available KV cache memory: 59.7 GiB",
        "Maximum concurrency for 8,192 tokens per request: 106.1x",
    )
    early = [
        vllm_line("worker requested memory: 71.27GiB", process=f"Worker pid={n}") for n in "89"
    ]
    late = [vllm_line(t, process=f"Worker_TP{n - 8} pid={n}") for t in figures for n in (8, 9)]
    record = offline(*early, *late, ranks=2)
    assert [each.rank for each in record.ranks] == [0, 1]
    assert abs(baseline_errors(record)["model_bytes"]) < 0.3


def test_what_a_log_shows_reaches_the_prediction(offline):
    plain, narrow = offline(), offline(quantization="fp8")
    assert narrow.predicted.weights_bytes < 0.6 * plain.predicted.weights_bytes
    budgeted = offline(vllm_line("requested GPU memory: 39.6 GiB"))
    assert budgeted.prediction.settings["gpu_memory_utilization"] == 0.5


def test_a_cut_off_log_and_a_later_crash_are_no_failed_starts():
    outcomes = ("ok", "oom_serving", "incomplete", "oom_load")
    assert headline([make_record(outcome=each) for each in outcomes]) == (
        "2 of 4 runs started. 1 did not: out of memory while loading (1). The outcome of 1 run is "
        "unknown, since the log is cut off. Of those that started, 1 failed later, under load."
    )


def test_the_largest_step_is_the_largest():
    records = [
        sized(
            engine_version=version,
            settings={"max_num_seqs": n},
            observed={"device_peak_bytes": size},
        )
        for n in (1, 2)
        for version, size in (("0.18.0", 10 * GIB), ("0.19.0", (10 + n) * GIB))
    ]
    assert "peak +2.00 GiB" in headline(records)
