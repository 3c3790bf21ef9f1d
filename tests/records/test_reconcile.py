from profiler.core.figures import RankFigures
from profiler.core.readings import Readings
from profiler.records.reconcile import disagreements, findings_for, limiting_rank

GIB = 2**30


def says(*ranks, **shared):
    figures = [RankFigures(rank=rank, **sizes) for rank, sizes in enumerate(ranks)]
    return Readings(shared=shared, ranks=figures)


def test_rounding_is_no_disagreement_but_more_is():
    probe = says({"weights_bytes": GIB + 1000, "activation_bytes": GIB}, kv_cache_blocks=10)
    log = says({"weights_bytes": GIB, "activation_bytes": 2 * GIB}, kv_cache_blocks=11)
    findings = findings_for(0, {"probe": probe, "log": log}, 1)
    assert findings.observed["weights_bytes"] == GIB + 1000
    assert disagreements(findings) == [
        "The sources disagree on activation_bytes: probe says 1.00 GiB, and log says 2.00 GiB.",
        "The sources disagree on kv_cache_blocks: probe says 10, and log says 11.",
    ]


def test_a_sampled_step_never_stands_in_for_the_engine_s_figure():
    nvml = says({"kv_cache_bytes": 5, "device_peak_bytes": 9})
    findings = findings_for(0, {"log": says(), "nvml": nvml}, 1)
    assert findings.observed == {"device_peak_bytes": 9}
    assert findings.unexplained_bytes is None


def test_a_rank_borrows_log_lines_from_its_own_stage_only():
    log = {"log": says({"weights_bytes": 7})}
    assert findings_for(1, log, ranks_per_stage=2).observed == {"weights_bytes": 7}
    assert findings_for(1, log, ranks_per_stage=1).observed == {}


def test_without_a_probe_the_rank_with_the_least_room_limits():
    assert limiting_rank({"log": says({"kv_cache_bytes": 9}, {"kv_cache_bytes": 8})}) == 1
