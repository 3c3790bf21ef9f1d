"""However runs are mixed, the gate must not pass a loss."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.analysis.compare import GateRules, run_gate
from profiler.core.errors import InputError
from profiler.reporting.comparison import headline
from profiler.reporting.gate import conclusion
from tests.support.records import make_record, sized

GIB = 2**30


def log(pool, name=None, shows=(), **fields):
    """A log with a pool of so many GiB. It shows its GPU and its budget only if asked to."""
    hidden = {} if "budget" in shows else {"budget_bytes": None}
    own = {"made_by": "import", "origin": name, "gpu": "L4" if "gpu" in shows else None}
    fields["observed"] = hidden | fields.get("observed", {})
    return sized(budget=17.25 + pool, **own | fields)


def exit_code(base, new, **rules):
    try:
        return int(not run_gate(base, new, GateRules(**rules)).passes)
    except InputError:
        return 2


kinds = st.fixed_dictionaries(
    {},
    optional={
        "shows": st.sets(st.sampled_from(["gpu", "budget"])),
        "gpu_total_bytes": st.sampled_from([80 * GIB, 141 * GIB]),
        "model": st.just("unknown"),
        "assumed_settings": st.just(["max_num_seqs"]),
        "compile_cache": st.sampled_from(["cold", "warm"]),
        "outcome": st.sampled_from(["incomplete", "oom_serving"]),
        "made_by": st.sampled_from(["run", "simulation"]),
    },
)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.data())
def test_a_planted_loss_never_passes(data):
    few = data.draw(st.lists(kinds, min_size=1, max_size=2))
    run = st.tuples(st.sampled_from([10, 20, 39.7, 40, 60]), st.sampled_from(few))
    runs = data.draw(st.lists(run, min_size=1, max_size=4))
    pool, kind = runs[0]
    # Runs that show all they ran with may be true repeats, whose noise excuses a few percent.
    may_repeat = kind.get("made_by") or kind.get("shows") or kind.get("gpu_total_bytes")
    kept = data.draw(st.sampled_from([0.25, 0.5, 0.9, *([] if may_repeat else [0.985])]))
    is_named, upgraded = data.draw(st.booleans()), data.draw(st.sampled_from(["0.19.0", "0.19.1"]))
    extras = [
        [],
        [log(5, outcome="oom_warmup", **{k: v for k, v in kind.items() if k != "outcome"})],
        [log(70, settings={"max_model_len": 512})],
        [log(5, engine_version="0.18.0")],
    ]

    def side(runs, **fields):
        named = enumerate(runs)
        logs = [log(p, f"{n}.log" if is_named else None, **k, **fields) for n, (p, k) in named]
        return data.draw(st.permutations(logs + data.draw(st.sampled_from(extras))))

    duplicates = runs[1:] * data.draw(st.integers(1, 2))
    base, new = side(runs), side([(pool * kept, kind), *duplicates], engine_version=upgraded)
    assert exit_code(base, new) != 0


def logs(*pools, **fields):
    return [log(pool, **fields) for pool in pools]


def named(*pools):
    return [log(pool, f"{n}.log") for n, pool in enumerate(pools)]


FAILED = log(1, outcome="oom_warmup")
COLD, WARM = ({"compile_cache": state} for state in ("cold", "warm"))
CASES = {
    "two cards, one loses": (logs(51, 18), logs(18, 30), 1),
    "two cards, no change": (logs(51, 18), logs(18, 51), 0),
    "two cards that --gpu names alike": (
        logs(51, 18, shows=["gpu"]),
        logs(18, 30, shows=["gpu"]),
        1,
    ),
    "a gain may be a swap": (logs(51, 18), logs(55, 30), 2),
    "unless the names pair them": (named(51, 18), named(55, 30), 0),
    "a swap that the names show": (named(51, 18), named(18, 51), 1),
    "a loss spread over near neighbours": (logs(50, 49.6, 49.2), logs(49.6, 49.2, 48.8), 2),
    "one more run": (logs(51, 18), logs(51, 30, 18), 2),
    "all lose": (logs(51, 50.2), logs(49.5), 1),
    "none can lose": (logs(51, 18), logs(52), 0),
    "duplicates": (logs(51, 51), logs(51, 51, 51), 0),
    "another start fails": ([log(18), FAILED], [log(51), FAILED], 2),
    "the same start fails": ([log(18), FAILED], [log(18), FAILED], 0),
    "an older log may be another card": (
        [log(51, engine_version="0.18.0"), log(18)],
        logs(30, engine_version="0.19.1"),
        2,
    ),
    "a named card's history": (
        [log(51, shows=["gpu"], engine_version="0.18.0"), log(18, shows=["gpu"])],
        logs(18, shows=["gpu"]),
        0,
    ),
    "only the cold start loses": (
        [sized(activation=3, **COLD), sized(**WARM)],
        [sized(activation=9, **COLD), sized(**WARM)],
        1,
    ),
    "one of our repeats loses": ([sized()] * 3, [sized(), sized(), sized(activation=9)], 1),
    "most of our repeats lose": ([sized()] * 3, [sized(activation=n) for n in (2, 5, 5)], 1),
    "the spread of logs that hide a setting excuses nothing": (
        *(logs(*pools, assumed_settings=["max_num_seqs"]) for pools in ((22, 18, 14), (14,))),
        2,
    ),
    "an excerpt without the tokens": (
        *([log(p, observed={"kv_cache_tokens": None, "max_concurrency": None})] for p in (51, 30)),
        1,
    ),
}


@pytest.mark.parametrize(("base", "new", "code"), CASES.values(), ids=CASES)
def test_mixed_runs(base, new, code):
    assert exit_code(base, new) == code


def test_allowing_missing_runs_does_not_hide_a_log_that_shows_less():
    other = log(9, settings={"max_model_len": 512})
    assert exit_code([log(51, shows=["gpu"]), other], [log(30), other], allows_missing=True) == 2


def test_the_conclusion_gives_the_loss_of_the_card_that_lost():
    assert conclusion(run_gate(named(50, 18), named(15, 18), GateRules())) == (
        "KV capacity fell by 286,720 tokens (70.0%) in the worst run, which is more than the 1% "
        "allowed."
    )


def test_a_start_that_an_upgrade_stops_says_what_grew():
    stopped = make_record(
        engine_version="0.21.0",
        settings={"max_model_len": 8192},
        outcome="kv_cache_too_small",
        observed={"budget_bytes": 20.75 * GIB, "cuda_graph_estimate_bytes": 3 * GIB},
        failure={"kv_available_bytes": GIB // 2, "kv_needed_bytes": GIB},
    )
    gate = run_gate([sized(budget=20.75)], [stopped], GateRules())
    assert conclusion(gate) == "1 run that started before no longer started."
    assert headline(gate.comparisons[0]) == (
        "ok → kv_cache_too_small; CUDA graphs +3.00 GiB, KV pool 3.50 GiB → 512.0 MiB"
    )


def test_logs_of_one_name_are_paired_by_their_folders():
    base = [log(40, "base/a/server.log"), log(20, "base/b/server.log")]
    assert exit_code(base, [log(20, "new/a/server.log"), log(40, "new/b/server.log")]) == 1


def test_a_log_that_stops_is_not_hidden_by_one_that_recovers():
    def failed(name):
        return log(1, name, outcome="oom_load", gpu_total_bytes=80 * GIB)

    assert exit_code([log(18, "a.log"), failed("b.log")], [failed("a.log"), log(18, "b.log")]) == 2
