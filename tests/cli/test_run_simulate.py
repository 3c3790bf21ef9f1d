"""What `run --simulate` and `bisect --simulate` do before they need vLLM."""

import pytest

import profiler
from profiler.api.sweeps import plan_runs
from profiler.core.errors import InputError

SCENARIO = {"model": "Qwen/Qwen3-8B", "sweep": {"max_num_seqs": [8, 64]}}


def planned(simulate=True, gpu="h100", **keys):
    return plan_runs(SCENARIO | keys, None, gpu=gpu, simulate=simulate).plan


def ids(plan):
    return {run.id for run in plan.runs}


def test_a_simulation_never_has_the_id_of_a_measurement():
    assert len(ids(planned()) | ids(planned(simulate=False)) | ids(planned(gpu="l40s"))) == 6


def test_repeats_and_workloads_make_no_further_runs():
    plan = planned(repeats=3, workloads=[{"concurrency": 2}, {"concurrency": 4}])
    assert ids(plan) == ids(planned())
    assert len([note for note in plan.notes if note.startswith("A simulation")]) == 2


def test_an_image_is_simulated_as_its_release():
    plan = planned(engine={"image": "vllm/vllm-openai:v0.34.0"})
    assert ids(plan) == ids(planned(engine={"version": "0.34.0"}))
    assert any("official vLLM 0.34.0, and not engine.image" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpu": None}, "needs the GPU to simulate"),
        ({"gpu": "24GiB"}, "needs to know the GPU's generation"),
        ({"engine": "tgi"}, "Only vLLM can be simulated"),
        ({"engine": {"command": ["my-vllm"]}}, "engine.command does not name a release"),
    ],
)
def test_what_cannot_be_simulated_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        planned(**keys)


def test_a_gpus_name_alone_starts_nothing(tmp_path):
    with pytest.raises(InputError, match="needs simulate=True"):
        profiler.run(SCENARIO, tmp_path, gpu="h100")
    with pytest.raises(InputError, match="needs --simulate"):
        profiler.bisect(SCENARIO, "0.33.0", "0.35.0", builds=["0.34.0"], gpu="h100")
