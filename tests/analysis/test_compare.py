import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.analysis.compare import GateRules, run_gate
from profiler.analysis.compare.pairing import parse_ignored
from profiler.core.errors import InputError
from profiler.core.thresholds import parse_thresholds
from profiler.reporting.comparison import headline, remarks_on
from tests.support.records import make_record, sized

GIB = 2**30
TOKENS_PER_GIB = 8192


def gate(base, new, ignore=(), allows_missing=False, **thresholds):
    base, new = (side if isinstance(side, list) else [side] for side in (base, new))
    rules = GateRules(parse_thresholds(thresholds), parse_ignored(ignore), allows_missing)
    return run_gate(base, new, rules)


def only(*sides, **rules):
    (comparison,) = gate(*sides, **rules).comparisons
    return comparison


def causes(comparison):
    return {cause: tokens for cause, tokens in comparison.split.tokens.items() if tokens}


def at(length, **fields):
    return sized(settings={"max_model_len": length} | fields.pop("settings", {}), **fields)


def failed(outcome="oom_warmup", **fields):
    return make_record(settings={"max_model_len": 8192}, outcome=outcome, reason="why", **fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": 16}, "weights"),
        ({"activation": 3}, "activation"),
        ({"non_torch": 1.25}, "non_torch"),
        ({"budget": 39}, "budget"),
        ({"graphs": 1}, "unexplained"),
        ({"graphs": 1, "observed": {"cuda_graph_estimate_bytes": GIB}}, "cuda_graph"),
        (
            {"graphs": 1, "observed": {"cuda_graph_bytes": GIB}, "engine_version": "0.34.0"},
            "cuda_graph",
        ),
    ],
)
def test_a_lost_gib_is_put_down_to_its_cause(change, cause):
    comparison = only(sized(), sized(**change))
    assert (comparison.status, causes(comparison)) == ("regressed", {cause: -TOKENS_PER_GIB})


def test_graphs_outside_the_budget_cost_no_capacity():
    sizes = {"cuda_graph_bytes": GIB, "cuda_graph_estimate_bytes": GIB}
    assert causes(only(sized(), sized(observed=sizes))) == {}


def test_a_narrower_kv_dtype_is_bytes_per_token_beside_what_else_moved():
    comparison = only(sized(), sized(per_token=2**16, activation=3))
    assert causes(comparison) == {"activation": -TOKENS_PER_GIB, "bytes_per_token": 178_176}
    assert headline(comparison) == "+169,984 tokens (+91.2%): bytes per token 128.0 KiB → 64.0 KiB"


def test_causes_that_cancel_are_named():
    assert headline(only(sized(), sized(weights=14, activation=3))) == (
        "same KV capacity: weights −1.00 GiB, peak activation +1.00 GiB"
    )


def test_a_new_default_utilization_is_the_budget_though_no_log_states_one():
    hidden = {"observed": {"budget_bytes": None}, "gpu_total_bytes": 50 * GIB}
    comparison = only(
        sized(budget=45, **hidden), sized(budget=46, engine_version="0.20.0", **hidden)
    )
    assert causes(comparison) == {"budget": TOKENS_PER_GIB}


def test_a_figure_that_one_side_lacks_is_unexplained_and_never_zero():
    comparison = only(sized(observed={"activation_bytes": None}), sized(activation=3))
    assert causes(comparison) == {"unexplained": -TOKENS_PER_GIB}
    assert "unexplained, because one side does not report them: peak activation." in " ".join(
        remarks_on(comparison)
    )


starts = st.builds(
    sized,
    weights=st.floats(1, 20),
    activation=st.floats(0, 9),
    budget=st.floats(40, 80),
    graphs=st.floats(0, 2),
    per_token=st.integers(10**4, 10**6),
    engine_version=st.sampled_from([None, "0.8.0", "0.20.0", "0.35.0", "nightly"]),
    observed=st.dictionaries(
        st.sampled_from(["kv_cache_bytes", "budget_bytes", "weights_bytes", "max_concurrency"]),
        st.none(),
    ),
)


@settings(max_examples=60, deadline=None)
@given(starts, starts)
def test_causes_always_sum_to_the_change(base, new):
    comparison = only(base, new)
    change = new.observed.kv_cache_tokens - base.observed.kv_cache_tokens
    assert sum(comparison.split.tokens.values()) == comparison.token_change == change


def logged(version, tokens, concurrency, length=131_072, pool=20):
    figures = {"kv_cache_tokens": tokens, "max_concurrency": concurrency}
    return make_record(
        engine_version=version,
        settings={"max_model_len": length},
        observed=figures | {"kv_cache_bytes": pool * GIB},
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("0.20.0", 54_608, 2.34), ("0.21.0", 307_011, 2.34)),
        (("0.20.0", 23_296, 23.11, 1000), ("0.21.0", 23_111, 23.11, 1000)),
    ],
    ids=["a hybrid", "a length that ends within a block"],
)
def test_the_new_meaning_of_the_logged_count_is_no_change(before, after):
    for pair in ((before, after), (after, before)):
        comparison = only(*(logged(*each) for each in pair), capacity="0")
        assert (comparison.status, comparison.token_change) == ("unchanged", 0)


def test_a_hybrid_can_lose_capacity_while_its_logged_count_rises():
    comparison = only(logged("0.20.0", 54_608, 2.34), logged("0.21.0", 275_251, 2.1, pool=18))
    assert (comparison.status, comparison.token_change) == ("regressed", -31_457)
    assert comparison.split.tokens["bytes_per_token"] == 0


@pytest.mark.parametrize(
    ("thresholds", "status"),
    [
        ({}, "regressed"),
        ({"capacity": "5%"}, "unchanged"),
        ({"capacity": "8192"}, "unchanged"),
        ({"capacity": "8191"}, "regressed"),
        ({"capacity": "5%", "activation": "512MiB"}, "regressed"),
        ({"capacity": "5%", "activation": "50%"}, "unchanged"),
        ({"capacity": "5%", "kv_cache_bytes": "1%"}, "regressed"),
    ],
)
def test_thresholds(thresholds, status):
    assert only(sized(), sized(activation=3), **thresholds).status == status


def test_a_run_has_its_scenarios_thresholds_unless_a_flag_overrides_them():
    new = sized(activation=3, thresholds={"kv_cache_tokens": "5%"})
    assert gate(sized(), new).passes
    assert not gate(sized(), new, capacity="1%").passes


def test_a_gain_in_one_figure_does_not_hide_a_loss_in_another():
    assert only(sized(), sized(activation=1)).status == "improved"
    assert only(sized(), sized(activation=1, weights=15.5), weights="1%").status == "regressed"


def repeats(*activations, **fields):
    return [sized(activation=each, **fields) for each in activations]


@pytest.mark.parametrize(
    ("base", "new", "status"),
    [
        ((2, 2.5, 3), (2.5, 3, 3.5), "unchanged"),
        ((2, 2.5, 3), (4, 4, 4), "regressed"),
        ((2, 2, 2), (2, 2.6, 2.6), "regressed"),
    ],
)
def test_repeats_set_the_noise_floor(base, new, status):
    assert only(repeats(*base), repeats(*new)).status == status


def test_a_first_repeat_that_compiled_is_not_noise():
    cold = repeats(6, compile_cache="cold")
    base, new = (cold + repeats(size, size, compile_cache="warm") for size in (2, 3))
    assert causes(only(base, new)) == {"activation": -TOKENS_PER_GIB}
    assert not gate(base, new).passes


@pytest.mark.parametrize(
    ("base", "new", "status"),
    [
        (sized(), failed(), "regressed"),
        (sized(), failed("error"), "regressed"),
        (sized(), failed("timeout"), "regressed"),
        (sized(), [sized(), sized(), failed()], "regressed"),
        (sized(), failed("skipped"), "removed"),
        (sized(), make_record(settings={"max_model_len": 8192}), "regressed"),
        (failed(), failed("error"), "removed"),
        (failed(), sized(), "improved"),
        (failed(), failed(), "unchanged"),
        (sized(outcome="incomplete"), sized(activation=3, outcome="incomplete"), "regressed"),
    ],
)
def test_outcomes(base, new, status):
    assert only(base, new).status == status


def test_runs_pair_by_what_was_asked_and_not_by_version_or_defaults():
    old = {"effective_settings": {"block_size": 16}, "machine": {"driver_version": "550"}}
    now = {"effective_settings": {"block_size": 64}, "machine": {"driver_version": "580"}}
    now |= {"engine_version": "0.20.0", "gpu": "l4", "settings": {"tensor_parallel_size": 1}}
    base = [at(1024, compile_cache="cold", **old), at(2048, **old), at(512)]
    found = gate(base, [at(2048, **now), at(1024, compile_cache="warm", **now), at(4096)])
    assert [(each.subject.asked["max_model_len"], each.status) for each in found.comparisons] == [
        (2048, "unchanged"),
        (1024, "unchanged"),
        (4096, "added"),
        (512, "removed"),
    ]
    assert next(remarks_on(found.comparisons[1])) == (
        "Differs in: vllm 0.19.0 → 0.20.0; driver 550 → 580; compile cache cold → warm; "
        "default block_size 16 → 64."
    )


def test_a_missing_run_fails_unless_allowed():
    sides = [at(1024), at(2048)], [at(1024)]
    assert (gate(*sides).passes, gate(*sides, allows_missing=True).passes) == (False, True)


def test_a_folder_that_was_resumed_after_an_upgrade_has_both_versions_judged():
    found = gate(sized(), [sized(), sized(activation=3, engine_version="0.20.0")])
    assert [each.status for each in found.comparisons] == ["unchanged", "regressed"]


def test_no_pairs_is_an_error_that_names_the_key_to_ignore():
    base, new = ([at(n, gpu=gpu) for n in (1024, 2048)] for gpu in ("L4", "A10G"))
    with pytest.raises(InputError, match=r"gpu \(L4 against A10G\).*--ignore gpu"):
        gate(base, new, allows_missing=True)
    assert [each.status for each in gate(base, new, ["gpu"]).comparisons] == ["unchanged"] * 2


def test_ignoring_an_axis_does_not_turn_its_points_into_repeats():
    base, new = ([at(1024), at(2048, activation=size)] for size in (6, 7))
    statuses = [each.status for each in gate(base, new, ["max-model-len"]).comparisons]
    assert statuses == ["unchanged", "regressed"]


@pytest.mark.parametrize(
    ("base", "new", "thresholds", "message"),
    [
        (make_record(), make_record(), {}, "nothing was checked"),
        (failed("error"), sized(), {}, "nothing was checked"),
        (sized(), sized(), {"cuda_graph": "1%"}, "threshold for cuda_graph_bytes"),
    ],
)
def test_a_gate_that_could_not_fail_does_not_pass(base, new, thresholds, message):
    with pytest.raises(InputError, match=message):
        gate(base, new, **thresholds)


def imported(**fields):
    return sized(made_by="import", assumed_settings=["gpu_memory_utilization"], **fields)


def test_logs_on_other_budgets_are_not_repeats():
    base = [imported(budget=size) for size in (30, 40, 50)]
    statuses = [each.status for each in gate(base, imported(budget=30)).comparisons]
    assert statuses == ["unchanged", "removed", "removed"]


def test_ignoring_a_key_neither_hides_a_missing_run_nor_picks_a_base_by_chance():
    base = [at(1024), at(2048)]
    assert not gate(base, at(1024), ["max_model_len"]).passes
    with pytest.raises(InputError, match="either could be the base"):
        gate(base, at(4096), ["max_model_len"])


def test_a_release_that_logs_only_blocks_has_a_capacity():
    old = make_record(engine_version="0.6.0", observed={"kv_cache_blocks": 12_000})
    assert only(old, sized()).token_change == 186_368 - 12_000 * 16


def test_the_budget_of_unnamed_gpus_is_unknown():
    record = sized(gpu=None, made_by="import", observed={"budget_bytes": None})
    assert only(record, record).shifts.unknown == ("budget",)


def test_a_limit_is_gated_and_the_tries_on_the_way_are_not():
    def search(limit):
        step = {"setting": "max_num_seqs"}
        found = step | {"conclusion": "found", "limit": limit}
        beyond = failed(search=step).model_copy(update={"settings": {"max_num_seqs": limit + 1}})
        return [sized(settings={"max_num_seqs": limit}, search=found), beyond]

    assert headline(only(search(512), search(256))).endswith("limit −256 against a threshold of 1%")
