import json

import pytest

from profiler.core.errors import InputError
from profiler.core.machine import Device, Machine
from profiler.runner.plan import Shard, plan_sweep
from profiler.scenario import scenario_from_dict
from tests.support.cli import STAND_IN_COMMAND
from tests.support.models import LLAMA

CPU = Machine()


def gpu(name="NVIDIA L4", uuid="GPU-1"):
    return Machine(devices=(Device(uuid=uuid, name=name, visible_as="0"),))


@pytest.fixture
def plan(tmp_path):
    def make(machine=CPU, folder="here", config=LLAMA, **keys):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "tiny.json").write_text(json.dumps(config))
        content = {"model": "tiny.json", "engine": {"command": STAND_IN_COMMAND}} | keys
        return plan_sweep(scenario_from_dict(content, tmp_path / folder), machine)

    return make


def test_the_graph_axis_is_swept_on_a_gpu_and_collapsed_on_a_cpu(plan):
    sweep = {"max_num_seqs": [1, 2], "cudagraph_mode": ["FULL", "PIECEWISE", "NONE"]}
    assert len(plan(gpu(), sweep=sweep).runs) == 6
    collapsed = plan(sweep=sweep)
    assert [run.spec.settings.cudagraph_mode for run in collapsed.runs] == ["NONE", "NONE"]
    assert any("no CUDA graphs" in note for note in collapsed.notes)


def test_an_id_does_not_depend_on_spelling_place_timeouts_or_secrets(plan):
    first = plan(gpu(), settings={"max_num_seqs": 1024, "dtype": "half"}, env={"HF_TOKEN": "old"})
    second = plan(
        gpu(uuid="GPU-2"),
        folder="elsewhere",
        settings={"dtype": "FLOAT16", "batch-size": "1K"},
        env={"HF_TOKEN": "new"},
        timeouts={"startup": 5},
    )
    assert first.runs[0].id == second.runs[0].id


def test_an_id_changes_with_all_that_defines_the_run(plan):
    variants = [
        {},
        {"machine": gpu()},
        {"machine": gpu("NVIDIA A10G")},
        {"config": LLAMA | {"num_hidden_layers": 9}},
        {"settings": {"enable_prefix_caching": False}},
        {"engine": {"command": STAND_IN_COMMAND, "version": "0.34.0"}},
        {"env": {"VLLM_X": "1"}},
        {"extra_args": ["--seed", "1"]},
        {"extra_args": ["--long-prefill-token-threshold", "512"]},
        {"extra_args": ["--long-prefill-token-threshold", "4096"]},
        {"workload": {"concurrency": 2}},
        {"compile_cache": "cold"},
    ]
    ids = [plan(**variant).runs[0].id for variant in variants] + [plan(repeats=2).runs[1].id]
    assert len(set(ids)) == len(ids)


def test_shards_cover_a_sweep_once(plan):
    whole = plan(sweep={"max_num_seqs": [1, 2, 3, 4, 5]})
    parts = [run.id for index in range(3) for run in whole.only(Shard(index, 3)).runs]
    assert sorted(parts) == sorted(run.id for run in whole.runs)


@pytest.mark.parametrize("text", ["3/3", "-1/2", "1", "a/b", "0/0"])
def test_a_wrong_shard_is_explained(text):
    with pytest.raises(InputError, match="from 0 to N-1"):
        Shard.parse(text)


def test_a_model_that_we_cannot_predict_is_still_run(plan):
    (run,) = plan(config={"model_type": "something_new"}).runs
    prediction, reason = run.predict()
    assert (prediction, reason.startswith("No prediction")) == (None, True)


def test_points_that_differ_only_in_a_secret_are_one_run_with_a_note(plan):
    planned = plan(sweep={"env.ROUTING_KEY": ["first", "second"]})
    assert len(planned.runs) == 1
    assert any("only in a secret" in note for note in planned.notes)
    assert not any("secret" in note for note in plan(sweep={"env.ROUTE": ["a", "b"]}).notes)
