"""Reports on runs that have several workloads, and on runs that differ in more than a setting."""

import io
import re

import pandas as pd
import pytest

from profiler.core.workload import CommandWorkload
from profiler.reporting.export import Format, render, render_sets
from profiler.reporting.frame import run_frame, workload_frame
from profiler.reporting.html.parts import number_runs
from profiler.reporting.html.sweeps import swept_axes
from profiler.reporting.labels import workload_labels
from profiler.store import Found
from tests.support.records import loaded, make_record, ramp, served, sized

GIB = 2**30
BATCH_OF_64 = {"outcome": "ok", "predicted": {}, "settings": {"max_num_seqs": 64}}


def text(*records):
    return render(records, Format.TABLE).decode()


def opening(*records):
    return " ".join(text(*records).partition("\n\n")[0].split()).removeprefix("Preemption ")


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        (
            ramp(64, 8, 32),
            "Preemption begins at 32×(256+16), where the pool is predicted to be full.",
        ),
        (
            [*ramp(8, preemptions=1), *ramp(32)],
            "Preemption begins at 8×(256+16), although that is predicted to fit.",
        ),
        (
            [*ramp(32, preemptions=0), *ramp(64)],
            "Preemption begins at 64×(256+16). The pool is predicted to be full from 32×(256+16).",
        ),
        (
            ramp(8, 32, preemptions=0, peak_waiting=9),
            "No request was preempted. At most 100.0% of the pool was in use, under 32×(256+16), "
            "with up to 9 waiting. The pool is predicted to be full from 32×(256+16).",
        ),
        (
            ramp(2, 4, predicted_kv_cache_needed_bytes=1),
            "hold about 22 requests like those of 4×(256+16).",
        ),
        (ramp(2, 4), "The pool is predicted to hold about 22 requests like those of 4×(256+16)."),
        (
            ramp(2, 4, gib_per_request=0.1),
            "hold a full batch (64) of requests like those of 4×(256+16).",
        ),
        (
            [served({"shared_prefix_tokens": 128})],
            "in use, under 4×(256+16, 128 shared).",
        ),
        ([*ramp(2), served({"command": ["bench"]}, 30)], "Preemption begins at bench."),
        (
            [served({"command": ["bench"]}, preemptions=None, peak_kv_usage=None)],
            "Whether requests were preempted is unknown.",
        ),
        ([*ramp(2), *ramp(4, outcome="oom_serving")], "Workload 4×(256+16) ended as oom_serving."),
    ],
)
def test_the_report_opens_with_where_preemption_begins(results, sentence):
    assert opening(loaded(*results, prediction=BATCH_OF_64)).endswith(sentence)


def test_a_failed_workload_is_no_ground_for_a_capacity_or_an_error():
    record = loaded(*ramp(2), *ramp(4, outcome="oom_serving"), prediction=BATCH_OF_64)
    assert "predicted to hold" not in opening(record)
    assert "shows what was seen until then" in text(record)
    errors = workload_frame([record])["error_kv_cache_used_peak_bytes"]
    assert errors.isna().tolist() == [False, True]


def test_each_workload_has_its_figures_within_80_columns():
    burst = {"concurrency": 512, "prompt_tokens": "2K", "output_tokens": [64, 512]}
    figures = {"peak_running": 200, "peak_waiting": 312, "prefix_hit_rate": 0.498}
    speed = {"median_latency_s": 123.456, "output_tokens_per_s": 12345.67}
    long = served(burst | {"shared_prefix_tokens": "1K"}, 40, **figures, **speed)
    report = text(loaded(*ramp(2), long, served({"command": ["guidellm", "benchmark", "{url}"]})))
    assert max(map(len, report.splitlines())) <= 80
    rows = [re.split(" {2,}", line)[2:] for line in report.splitlines() if "1  512×" in line]
    assert rows == [
        ["22.75 GiB", "22.75 GiB", "100.0%", "3"],
        ["200", "312", "49.8%", "123.46 s", "12,345.7"],
    ]


def test_one_plain_burst_keeps_its_single_table():
    report = text(loaded(*ramp(2)))
    assert (report.startswith("Runs"), "Under the workload" in report) == (True, True)


def test_commands_are_named_by_what_differs():
    lines = [f"/bin/vllm bench serve --base-url {{url}} --request-rate {n}" for n in (4, "8 --x")]
    commands = [CommandWorkload(command=line) for line in (*lines, "guidellm benchmark --rate 4")]
    assert list(workload_labels(commands).values()) == [
        "vllm bench serve --request-rate 4",
        "vllm bench serve --request-rate 8 --x",
        "guidellm benchmark",
    ]


def test_the_workload_frame_has_a_row_per_workload_and_the_run_frame_one_per_run():
    mixed = served({"output_tokens": [8, 64]}, 30)
    records = [
        loaded(mixed, served({"command": ["bench", "a b"]}, 2, outcome="error")),
        make_record(outcome="oom_load", workloads=[{"concurrency": 2}]),
        sized(),
    ]
    exported = render_sets([Found(each, "") for each in records], Format.PARQUET, by_workload=True)
    frame = pd.read_parquet(io.BytesIO(exported))
    assert frame["outcome"].tolist() == ["ok", "error", "skipped"]
    assert frame["run_outcome"].tolist() == ["error", "error", "oom_load"]
    assert frame["command"].tolist() == [pd.NA, "bench 'a b'", pd.NA]
    assert frame["observed_kv_cache_used_peak_bytes"].tolist() == [22.75 * GIB, 2 * GIB, pd.NA]
    assert frame["error_kv_cache_used_peak_bytes"].tolist() == [0, pd.NA, pd.NA]
    runs = run_frame(records)
    assert (len(runs), runs["output_tokens"][0], runs["output_lengths"][0]) == (3, 64, "8,64")
    assert workload_frame([sized()]).empty


def test_a_nested_setting_is_named_by_the_fields_that_differ():
    drafters = ({"method": "ngram", "num_speculative_tokens": n} for n in (3, 5))
    runs = [sized(settings={"speculative_config": each}) for each in drafters]
    assert "#  speculative_config.num_speculative_tokens  outcome" in text(*runs)
    assert "speculative_config.method=ngram" in text(*runs)
    assert "1  speculative_config=default" in text(sized(), *runs)


def test_an_argument_of_several_types_is_exported():
    records = [sized(settings={"some_tokens": each}) for each in (1, "auto")]
    frame = pd.read_parquet(io.BytesIO(render(records, Format.PARQUET)))
    assert frame["some_tokens"].tolist() == ["1", "auto"]


def test_builds_of_one_version_are_told_apart():
    images = ("a/vllm:nightly", "b/vllm:nightly")
    runs = [sized(weights=n, engine_build={"source": each}) for n, each in enumerate(images, 1)]
    assert "2  b/vllm:nightly  ok" in text(*runs)
    (line,) = swept_axes(number_runs([Found(each, "") for each in runs])[0])["engine_version"]
    assert list(line.tokens) == [f"0.19.0 from {each}" for each in images]
