import csv
import io
import json
from dataclasses import replace

import pandas as pd
import pytest

from profiler.reporting.export import Format, render
from profiler.reporting.frame import run_frame
from profiler.reporting.graph_overhead import graph_overheads
from tests.support.records import make_record

GIB = 2**30
BEYOND_FLOAT32 = 80 * GIB + 1


def measured(number=0, **fields):
    return make_record(
        **{
            "id": f"{number:012x}",
            "settings": {"max_model_len": 1024 * (number + 1)},
            "observed": {"weights_bytes": BEYOND_FLOAT32, "kv_cache_tokens": 1000},
            "predicted": {"weights_bytes": BEYOND_FLOAT32, "kv_cache_tokens": 1020},
            "sources": {"weights_bytes": "probe", "kv_cache_tokens": "log"},
        }
        | fields
    )


FAILED = measured(1, outcome="oom_load", reason="no room", observed={}, predicted=None, sources={})


def text(records, form=Format.TABLE):
    return render(records, form).decode()


def test_the_frame_has_observed_predicted_and_error_and_unknown_is_not_zero():
    frame = run_frame([measured(), FAILED])
    assert frame["observed_weights_bytes"].tolist() == [BEYOND_FLOAT32, pd.NA]
    assert frame["error_kv_cache_tokens"].tolist() == [pytest.approx(0.02), pd.NA]
    assert frame["error_weights_bytes"][0] == 0


def test_every_export_holds_the_same_exact_bytes():
    records = [measured(), FAILED]
    parquet = pd.read_parquet(io.BytesIO(render(records, Format.PARQUET)))
    column = "observed_weights_bytes"
    assert parquet[column].tolist() == [BEYOND_FLOAT32, pd.NA]
    assert [row[column] for row in json.loads(text(records, Format.JSON))] == [BEYOND_FLOAT32, None]
    rows = csv.DictReader(io.StringIO(text(records, Format.CSV)))
    assert [row[column] for row in rows] == [str(BEYOND_FLOAT32), ""]


def test_the_table_shows_errors_and_failures():
    lines = [" ".join(line.split()) for line in text([measured(), FAILED]).splitlines()]
    assert "weights 1 80.00 GiB 80.00 GiB exact probe" in lines
    assert "KV tokens 1 1,000 1,020 +2.00% log" in lines
    assert lines[lines.index("Run 2: oom_load") + 1] == "Reason: no room"


def test_the_table_fits_80_columns_however_many_axes_there_are():
    records = [
        measured(
            number,
            model=f"an-organisation/a-model-with-a-very-long-name-{number}-instruct-quantized.w4a16",
            settings={
                "max_num_batched_tokens": number + 1,
                "gpu_memory_utilization": number / 10,
                "cudagraph_capture_sizes": list(range(1, 60 + number)),
            },
            outcome="insufficient_free_memory",
            reason="x" * 300,
        )
        for number in range(12)
    ]
    table = text(records)
    assert max(map(len, table.splitlines())) <= 80
    assert "max_num_batched_tokens=12" in table


def test_text_from_a_log_stays_text():
    record = measured(model="=cmd()", outcome="error", reason="\x1b[2J <b>|x")
    assert "\x1b" not in text([record])
    assert r"\<b\>\|x" in text([record], Format.MARKDOWN)
    assert next(csv.DictReader(io.StringIO(text([record], Format.CSV))))["model"] == "'=cmd()"


def idle(total_gib, pool_gib, compile_cache="warm", cached=0, version="0.19.0", **settings):
    phase = dict.fromkeys(("start_bytes", "end_bytes", "peak_bytes"), total_gib * GIB)
    return make_record(
        settings=settings,
        compile_cache=compile_cache,
        engine_version=version,
        observed={"kv_cache_bytes": pool_gib * GIB},
        limiting_rank=0,
        ranks=[{"rank": 0, "torch_cache_bytes": cached and cached * GIB}],
        phases=[phase | {"phase": "idle", "start_s": 0, "end_s": 1}],
    )


@pytest.mark.parametrize(
    "with_graphs", [idle(22, 10), idle(20, 8)], ids=["on top", "from the pool"]
)
def test_graphs_cost_the_same_whether_or_not_they_are_budgeted(with_graphs):
    overhead, _ = graph_overheads([with_graphs, idle(20, 10, cudagraph_mode="NONE")])
    assert overhead.difference_bytes == 2 * GIB


def test_torchs_cache_is_no_part_of_the_graphs_off_baseline():
    overhead, _ = graph_overheads([idle(22, 10), idle(23, 10, cached=3, cudagraph_mode="NONE")])
    assert overhead.difference_bytes == 2 * GIB


@pytest.mark.parametrize(
    ("version", "settings", "is_withheld"),
    [
        ("0.11.0", {}, False),
        ("0.19.0", {}, True),
        ("0.35.0", {}, False),
        ("0.35.0", {"kv_cache_memory_bytes": 10 * GIB}, True),
        ("0.35.0", {"enable_extensible_kv_cache": False}, True),
    ],
)
def test_a_baseline_that_may_hold_an_unknown_cache_is_withheld(version, settings, is_withheld):
    shared = {"cached": None, "version": version} | settings
    overhead, _ = graph_overheads(
        [idle(22, 10, **shared), idle(20, 10, cudagraph_mode="NONE", **shared)]
    )
    assert overhead.difference_bytes == (None if is_withheld else 2 * GIB)
    assert ("torch's cache" in (overhead.why_no_difference or "")) is is_withheld


@pytest.mark.parametrize(
    "other",
    [
        idle(20, 10, enforce_eager=True),
        idle(20, 10, cudagraph_mode="NONE", max_num_seqs=4),
        idle(20, 10, "cold", cudagraph_mode="NONE"),
    ],
)
def test_only_a_like_run_is_the_graphs_off_match(other):
    assert graph_overheads([idle(22, 10), other])[0].difference_bytes is None


def test_a_run_that_captured_graphs_all_the_same_is_no_graphs_off_match():
    off = idle(21, 10, cudagraph_mode="NONE")
    captured = off.model_copy(update={"observed": replace(off.observed, cuda_graph_bytes=GIB)})
    assert graph_overheads([idle(22, 10), captured])[0].difference_bytes is None


def test_runs_that_differ_only_in_their_workload_are_told_apart():
    records = [
        make_record(workload={"concurrency": count, "prompt_tokens": 20}) for count in (2, 8)
    ]
    assert "8×(20+16)" in text(records)
    assert run_frame(records)["concurrency"].tolist() == [2, 8]


def test_one_ranks_figures_stand_for_its_stage_and_never_for_the_whole_model():
    rank = {"rank": 0, "weights_bytes": 10, "activation_bytes": 1, "kv_cache_bytes": 8}
    records = [
        make_record(settings={name: 2}, ranks=[rank | {"max_concurrency": 2}])
        for name in ("tensor_parallel_size", "pipeline_parallel_size")
    ]
    assert run_frame(records)["observed_need_bytes"].tolist() == [30, pd.NA]


def test_a_log_that_names_no_gpu_still_has_its_graphs():
    record = make_record(gpu=None, made_by="import", observed={"cuda_graph_bytes": GIB})
    assert graph_overheads([record])[0].engine_bytes == GIB
