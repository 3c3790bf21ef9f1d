"""Real logs, against the figures that were published with them."""

import json

import pytest

from profiler import api
from tests.support.cli import ROOT
from tests.support.shared import SHARED, needs_shared, published_rows

pytestmark = [needs_shared, pytest.mark.slow]


def figures_of(record):
    known = record.observed.known()
    sizes = {n.replace("_bytes", "_gib"): v / 2**30 for n, v in known.items() if "_bytes" in n}
    return known | sizes | record.settings


def test_every_measured_log_gives_its_rows_figures():
    rows = [row for row in published_rows() if row.get("log")]
    assert rows
    for row in rows:
        (record,) = api.import_logs(SHARED / "measurements" / row["log"])
        found = {name: figures_of(record).get(name) for name in row["observed"]}
        assert found == pytest.approx(row["observed"], abs=0.011), row["id"]
        assert (record.outcome, record.warnings) == (row["outcome"], ()), row["id"]
        assert record.compile_cache == row["request"].get("compile_cache"), row["id"]


def test_logs_from_the_wild_give_their_outcomes_and_every_failure_a_diagnosis():
    for row in map(json.loads, (SHARED / "logs" / "expected.jsonl").read_text().splitlines()):
        for record in api.import_logs(SHARED / "logs" / row["log"]):
            assert record.engine == row["engine"], row["log"]
            assert record.outcome == "ok" or record.diagnosis, row["log"]
        assert record.outcome in row["outcome"], row["log"]


def test_the_manual_states_the_error_on_the_one_real_tgi_pool():
    """The interval was widened to hold this start, so holding it shows no accuracy."""
    (record,) = api.import_logs(SHARED / "logs" / "tgi220-llama31-8b-a10g.log", gpu="a10g")
    low, high = record.prediction.interval["kv_cache_tokens"]
    assert low < record.observed.kv_cache_tokens == 19_056 < high
    predicted = record.predicted.kv_cache_tokens
    stated = f"{predicted:,} ({predicted / 19_056 - 1:+.0%})"
    assert stated in (ROOT / "docs" / "tgi.md").read_text()
