"""The gate on runs that have a list of workloads."""

import json

import pytest

from profiler.core.errors import InputError
from profiler.reporting.comparison import headline, remarks_on
from profiler.reporting.export import GateFormat
from profiler.reporting.gate import render_gate
from tests.analysis.test_compare import gate, only
from tests.support.records import loaded, make_record, ramp, served, sized

KILLED = {"outcome": "oom_serving", "reason": "CUDA out of memory"}
GATED = {"kv_cache_used_peak": "1%"}


def statuses(comparison):
    return [each.status for each in comparison.workloads]


def sweep(*results, **fields):
    """Two configurations, since a single one is paired whatever differs."""
    return [loaded(*results, settings={"max_num_seqs": n}, **fields) for n in (64, 128)]


@pytest.mark.parametrize("before", [ramp(2), ramp(2, 4)])
def test_adding_a_workload_unpairs_nothing_even_if_it_kills_the_server(before):
    result = gate(sweep(*before), sweep(*ramp(2, 4), *ramp(99, **KILLED)), **GATED)
    assert [each.status for each in result.comparisons] == ["unchanged"] * 2
    assert "99×(256+16): not in the base, and ends as oom_serving" in headline(
        result.comparisons[0]
    )


def test_runs_of_one_workload_each_meet_the_run_that_lists_them():
    base = [run for each in ramp(2, 4) for run in sweep(each)]
    result = gate(base, sweep(*ramp(2), *ramp(4, gib_per_request=2)), **GATED)
    assert list(map(statuses, result.comparisons)) == [["unchanged", "regressed"]] * 2


def test_kv_used_is_gated_for_each_workload_and_only_under_a_threshold():
    base, new = loaded(*ramp(2, 16)), loaded(*ramp(2, gib_per_request=1.5), *ramp(16))
    assert gate(base, new).passes
    comparison = only(base, new, **GATED)
    assert (comparison.status, statuses(comparison)) == ("regressed", ["regressed", "unchanged"])
    assert "2×(256+16): KV used +1.00 GiB against a threshold of 1%" in headline(comparison)
    assert only(new, base, **GATED).status == "improved"


def test_the_peak_of_an_added_workload_is_no_regression():
    base = loaded(*ramp(2, 4), observed={"kv_cache_used_peak_bytes": 4 * 2**30})
    new = loaded(*ramp(2, 4, 8), observed={"kv_cache_used_peak_bytes": 8 * 2**30})
    assert gate(base, new, **GATED).passes


def test_the_repeats_of_a_workload_give_its_noise():
    def repeats(*sizes):
        return [loaded(*ramp(1), served({"command": ["bench"]}, size)) for size in sizes]

    assert gate(repeats(4, 5, 6), repeats(6.5), **GATED).passes
    assert not gate(repeats(4, 5, 6), repeats(7.5), **GATED).passes


@pytest.mark.parametrize("outcome", ["oom_serving", "error", "timeout"])
def test_a_workload_that_worked_and_now_fails_is_a_regression(outcome):
    new = loaded(*ramp(2), *ramp(4, outcome=outcome, reason="why"))
    comparison = only(loaded(*ramp(2, 4)), new)
    assert comparison.status == "regressed"
    assert headline(comparison) == f"same KV capacity; workload 4×(256+16): ok → {outcome}"
    assert list(remarks_on(comparison)) == ["Reason: why"]


def test_a_command_that_exits_well_but_no_longer_gets_a_request_served_is_a_regression():
    busy = loaded(served({"command": ["bench"]}, peak_running=8))
    idle = loaded(served({"command": ["bench"]}, kv_cache_used_peak_bytes=None, peak_running=0))
    assert "bench: the server no longer runs any of its requests" in headline(only(busy, idle))
    assert [gate(base, idle).passes for base in (busy, idle)] == [False, True]


def test_a_workload_that_fails_on_both_sides_hides_nothing_else():
    top = ramp(99, **KILLED)
    base = loaded(*ramp(2, 4), *top)
    assert only(base, base).status == "unchanged"
    assert only(base, loaded(*ramp(2, 4), *top, weights=16)).status == "regressed"
    assert only(base, loaded(*ramp(2), *ramp(4, **KILLED), *top)).status == "regressed"
    assert only(base, loaded(*ramp(2, 4, 99))).status == "improved"


def test_a_start_that_now_fails_is_a_regression():
    new = make_record(outcome="oom_load", workloads=[{"concurrency": 2}, {"concurrency": 4}])
    assert headline(only(loaded(*ramp(2, 4)), new)) == "ok → oom_load"


def test_new_preemptions_are_reported_and_fail_only_under_the_threshold():
    base, new = loaded(*ramp(2, 22)), loaded(*ramp(2), *ramp(22, preemptions=5))
    assert "22×(256+16): requests are now preempted" in headline(only(base, new))
    assert (gate(base, new).passes, gate(base, new, **GATED).passes) == (True, False)
    assert gate(new, new, **GATED).passes


@pytest.mark.parametrize("rest", [[], ramp(8, outcome="skipped")])
def test_a_missing_workload_fails_like_a_missing_run(rest):
    base, new = loaded(*ramp(2, 4, 8)), loaded(*ramp(2, 4), *rest, outcome="ok")
    assert (only(base, new).status, gate(base, new, allows_missing=True).passes) == (
        "removed",
        True,
    )


def test_a_log_is_not_missing_the_workloads():
    assert gate(loaded(*ramp(2, 4)), sized(made_by="import")).passes


def test_a_threshold_that_no_workload_can_meet_is_refused():
    blind = loaded(*ramp(2, 4, kv_cache_used_peak_bytes=None))
    with pytest.raises(InputError, match="threshold for kv_cache_used_peak_bytes"):
        gate(blind, blind, **GATED)
    assert not gate(loaded(*ramp(2, 4)), blind, **GATED).passes


def test_each_format_shows_the_workloads():
    result = gate(loaded(*ramp(2, 4)), loaded(*ramp(2), *ramp(4, **KILLED)))
    table = render_gate(result, GateFormat.TABLE).decode()
    assert "1 4×(256+16) 4.00 GiB oom_serving 0 → - regressed" in " ".join(table.split())
    first, second = json.loads(render_gate(result, GateFormat.JSON))["workloads"]
    assert (first["new"]["kv_cache_used_peak_bytes"], second["status"]) == (2 * 2**30, "regressed")
    assert b"oom_serving" in render_gate(result, GateFormat.JUNIT)
    tracked = json.loads(render_gate(result, GateFormat.BENCHER))
    assert [name.partition(" workload=")[2] for name in tracked] == ["", "2×(256+16)"]
