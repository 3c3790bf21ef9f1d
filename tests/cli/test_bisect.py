"""`kvscope bisect` on the stored runs of real vLLM, and on what it must refuse."""

import shutil

import pytest

from profiler import InputError
from profiler.api.bisection import plan_bisection
from tests.support.cli import ROOT, json_lines

SCENARIO = {"model": "a/b"}


@pytest.mark.slow
def test_it_resumes_from_the_runs_of_two_real_releases(workspace):
    shutil.copytree(ROOT / "results" / "upgrade", workspace.out)
    workspace.env["HF_HUB_OFFLINE"] = "1"
    ends = ("--good", "0.34.0", "--bad", "0.35.0", "--builds", "0.34.0")
    scenario = ROOT / "scenarios" / "upgrade.yaml"
    done = workspace.kvscope("bisect", scenario, *ends, "--out", "out", "--json", status=2)
    *trials, answer = json_lines(done)
    assert [each["verdict"] for each in trials] == ["base", "good"] * 2
    assert (answer["first_bad"], answer["starts"]) == (None, 0)


@pytest.mark.parametrize(
    ("bad", "listed", "middle"),
    [
        ("0.30", ["0.31, 0.9 0.22", "v0.21.0"], ["0.21.0", "0.22.0"]),
        ("vllm>=0.30", ["0.31,0.9"], ["0.31.0"]),
        ("0.30", ["vllm>=0.25,<0.26", "0.22", "0.30", "0.31"], ["vllm<0.26,>=0.25", "0.22.0"]),
    ],
)
def test_only_the_listed_builds_between_the_ends_are_tried(bad, listed, middle):
    plan = plan_bisection(SCENARIO, "0.20", bad, builds=listed)
    assert [build.name for build in plan.builds[1:-1]] == middle


@pytest.mark.parametrize(
    ("engine", "good", "message"),
    [
        ("vllm", "0.36.0", "must be older"),
        ("vllm", "5013de39", "--good: a commit needs its repository"),
        ("vllm", "git+https://host/vllm@5013de39", "--builds"),
        ({"command": ["sh"]}, "0.34.0", "engine.command starts one build"),
        ({"image": "vllm:latest"}, "0.34.0", "Write {version}"),
        ({"name": "tgi", "image": "tgi:{version}"}, "0.34.0", "on no package index"),
    ],
)
def test_what_cannot_be_bisected_is_refused(engine, good, message):
    with pytest.raises(InputError, match=message):
        plan_bisection(SCENARIO | {"engine": engine}, good, "0.35.0")
