import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.core.machine import Machine
from profiler.runner.limit import search_limit
from profiler.runner.plan import plan_sweep
from profiler.scenario import scenario_from_dict
from tests.support.cli import STAND_IN_COMMAND
from tests.support.models import LLAMA
from tests.support.records import make_record

BLOCK = 128
PREDICTED = 47 * BLOCK


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Returns the values tried and the conclusion. `answer` gives a try's fields by its value."""
    folder = tmp_path_factory.mktemp("limit")
    (folder / "tiny.json").write_text(json.dumps(LLAMA))

    def run(answer, find="max_model_len"):
        content = {"model": "tiny.json", "engine": {"command": STAND_IN_COMMAND}, "find": find}
        content["settings"] = {"kv_cache_memory_bytes": "9MiB"}
        if find != "max_model_len":
            content["settings"]["max_model_len"] = 256
        plan = plan_sweep(scenario_from_dict(content, folder), Machine())
        tried = []

        def obtain(each):
            tried.append(getattr(each.spec.settings, plan.search.largest))
            return make_record(**answer(tried[-1]))

        steps = search_limit(plan.runs[0], plan.search, obtain)
        (found,) = (step for _, step in steps if step.conclusion)
        return tried, found

    return run


def pool_of(blocks):
    longest = (blocks - 1) * BLOCK
    refusal = {"outcome": "kv_cache_too_small", "failure": {"longest_request_tokens": longest}}
    return lambda length: (
        {"observed": {"kv_cache_blocks": blocks}} if length <= longest else refusal
    )


@pytest.mark.parametrize(
    ("blocks", "tries"),
    [
        (48, [PREDICTED, PREDICTED + 1]),
        (11, [PREDICTED, 1280, 1281]),
        (101, [PREDICTED, 12800, 12801]),
    ],
    ids=["as predicted", "smaller", "larger"],
)
def test_the_engines_hints_lead_to_the_exact_context(search, blocks, tries):
    tried, found = search(pool_of(blocks))
    assert (tried, found.limit, found.is_exact) == (tries, tries[-2], True)


def test_the_models_own_length_ends_the_search(search):
    tried, found = search(pool_of(10**6))
    assert (tried[-1], found.limit) == (131_072, 131_072)
    assert "the model's own limit" in found.conclusion


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 5000))
@pytest.mark.slow
def test_with_no_hint_any_limit_is_found(search, limit):
    find = {"largest": "batch_size"}
    tried, found = search(lambda n: {"outcome": "ok" if n <= limit else "oom_serving"}, find)
    assert (found.limit, found.is_exact) == (limit or None, True)
    assert len(set(tried)) == len(tried)


@pytest.mark.parametrize(
    ("outcome", "message"), [("oom_warmup", "Raise find.max_starts"), ("timeout", "broke off")]
)
def test_a_search_that_does_not_end_says_so(search, outcome, message):
    _, found = search(lambda _: {"outcome": outcome}, {"largest": "max_num_seqs", "max_starts": 2})
    assert (found.is_exact, message in found.conclusion) == (False, True)


def test_weights_that_do_not_fit_end_the_search_at_once(search):
    tried, found = search(lambda _: {"outcome": "oom_load"})
    assert (len(tried), found.limit, found.is_exact) == (1, None, True)


@pytest.mark.slow
def test_a_limit_must_survive_the_workload_and_a_second_call_starts_nothing(gpu_workspace):
    workload = {"concurrency": 1, "prompt_tokens": 9, "output_tokens": 1}
    for ceiling in (3, 8):
        find = {"largest": "max_num_seqs", "up_to": ceiling}
        gpu_workspace.scenario(find=find, workload=workload, env={"STAND_IN_MOST_SEQS": "6"})
        records = gpu_workspace.run()
    report = gpu_workspace.kvscope("report", "out").stdout
    assert "The largest max_num_seqs is 6: 7 gives oom_serving" in report
    assert report.count("The largest") == 1
    assert gpu_workspace.run() == records


@pytest.mark.slow
def test_a_search_resumes_on_records_without_the_failures_numbers(gpu_workspace):
    # The pool is far smaller than the first try needs, so only vLLM's message leads to the limit.
    find = {"largest": "max_model_len", "max_starts": 2}
    gpu_workspace.scenario(find=find, settings={"kv_cache_memory_bytes": "64MiB"})
    failed, worked = gpu_workspace.run()
    assert worked["settings"]["max_model_len"] == failed["failure"]["longest_request_tokens"]
    del failed["failure"]
    (gpu_workspace.out / failed["id"] / "record.json").write_text(json.dumps(failed))
    assert [each["id"] for each in gpu_workspace.run()] == [failed["id"], worked["id"]]
