from profiler.capture.client import prompts_of
from profiler.core.workload import Workload


def test_prompts_have_exact_lengths_and_share_no_prefix():
    prompts = prompts_of(Workload(concurrency=60, prompt_tokens=[5, 1, 300]), 100, seed=0)
    assert [len(prompt) for prompt in prompts] == [5, 1, 300] * 20
    assert len({prompt[0] for prompt in prompts}) == 60
    assert max(map(max, prompts)) < 100


def test_prompts_share_the_prefix_and_not_a_token_more():
    workload = Workload(concurrency=50, prompt_tokens=[21, 40], shared_prefix_tokens=20)
    prompts = prompts_of(workload, None, seed=0)
    assert [len(prompt) for prompt in prompts] == [21, 40] * 25
    assert len({tuple(prompt[:20]) for prompt in prompts}) == 1
    assert len({prompt[20] for prompt in prompts}) == 50


def test_equal_workloads_of_one_start_share_no_block():
    workload = Workload(concurrency=1, prompt_tokens=32, shared_prefix_tokens=16)
    assert len({tuple(prompts_of(workload, None, seed)[0][:8]) for seed in range(100)}) == 100
