from pathlib import Path

import pytest

from profiler.core.errors import InputError
from profiler.core.machine import Device, Machine
from profiler.runner.plan import plan_sweep
from profiler.scenario import scenario_from_dict
from tests.support.cli import STAND_IN_COMMAND

CARDS = tuple(Device(uuid=f"GPU-{n}", name="NVIDIA L4", visible_as=str(n)) for n in range(8))


def planned(**keys):
    content = {"model": "Qwen/Qwen3-30B-A3B", "engine": {"command": STAND_IN_COMMAND}} | keys
    (run,) = plan_sweep(scenario_from_dict(content, Path()), Machine(devices=CARDS)).runs
    return run


@pytest.mark.parametrize(
    ("settings", "extra_args", "cards"),
    [
        ({"tp": 2, "dp": 3, "ep": True}, "", 6),
        ({"tp": 2, "dcp": 2, "pcp": 2}, "", 4),
        ({"tp": 2}, "--data-parallel-size 2 --seed 1", 4),
        ({}, "--seed 1 -dp=2 -pcp 2", 4),
        ({"dp": 2}, "--data-parallel-size-local 2 --nnodes 1", 2),
        ({"dp": 2, "nnodes": 1, "headless": False, "data_parallel_hybrid_lb": False}, "", 2),
    ],
)
def test_a_start_takes_a_card_for_each_rank(settings, extra_args, cards):
    run = planned(settings=settings, extra_args=extra_args.split())
    assert run.environment()["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, range(cards)))
    prediction, why_not = run.predict()
    if cards == 4 and "pcp" in f"{settings}{extra_args}":
        assert (prediction, "not modelled" in why_not) == (None, True)
    else:
        assert why_not is None


@pytest.mark.parametrize(
    ("settings", "extra_args"),
    [
        ({}, "--node-rank 0 --master-addr head-node --data-parallel-backend ray"),
        ({"tp": 2}, "--device-ids 0,1"),
        ({"dp": 2}, "--data-parallel-address localhost"),
    ],
)
def test_arguments_that_keep_the_ranks_in_place_are_passed_on(settings, extra_args):
    assert extra_args in " ".join(planned(settings=settings, extra_args=extra_args).launch.args)


def test_a_size_is_the_same_run_as_a_flag_and_as_a_setting():
    assert planned(extra_args="-dp 2").id == planned(settings={"data_parallel_size": 2}).id


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extra_args": "--nnodes 2"}, "nnodes 2 belongs to a deployment on several hosts"),
        ({"extra_args": "--headless"}, "headless belongs"),
        ({"extra_args": "--data-parallel-size-local=1"}, "data_parallel_size_local 1 belongs"),
        ({"extra_args": "-dpl 1"}, "data_parallel_size_local 1 belongs"),
        ({"extra_args": "--data-parallel-rank 0"}, "data_parallel_rank 0 leaves some engines"),
        ({"extra_args": "--data-parallel-external-lb"}, "data_parallel_external_lb leaves"),
        ({"extra_args": "--data-parallel-backend ray"}, "lets vLLM choose the GPUs"),
        ({"extra_args": "--device-ids 1,0"}, "device_ids 1,0 lets vLLM choose"),
        ({"extra_args": "--master-addr head-node"}, "master_addr head-node belongs"),
        ({"sweep": {"nnodes": 2}}, "nnodes 2 belongs"),
        ({"sweep": {"data_parallel_hybrid_lb": True}}, "data_parallel_hybrid_lb leaves"),
        ({"env": {"VLLM_DP_SIZE": "2"}}, "VLLM_DP_SIZE leaves"),
        ({"extra_args": "-dp 4"}, "data_parallel_size is given twice"),
        ({"extra_args": "-pcp many"}, "prefill_context_parallel_size"),
    ],
)
def test_ranks_that_cannot_be_followed_are_refused_by_name(keys, message):
    with pytest.raises(InputError, match=message):
        planned(settings={"data_parallel_size": 2}, **keys)
