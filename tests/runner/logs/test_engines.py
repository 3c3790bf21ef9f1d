"""Logs of servers with several data-parallel engines."""

import pytest

from tests.support.logs import OUT_OF_MEMORY, READY, vllm_line, vllm_log, vllm_opening

GIB = 2**30


def capacity(engine, tokens):
    process = f"EngineCore_DP{engine} pid=1{engine}"
    return [
        vllm_line(f"GPU KV cache size: {tokens:,} tokens", process=process),
        vllm_line(
            f"Maximum concurrency for 1,000 tokens per request: {tokens / 1000:.2f}x",
            process=process,
        ),
    ]


def pool(process, gib):
    return vllm_line(f"Available KV cache memory: {gib} GiB", process=process)


def opening(**arguments):
    return vllm_opening(**arguments)[:2]


def test_each_engine_keeps_its_own_pool_and_the_server_has_their_sum(read):
    workers = [
        pool(f"Worker_DP{engine}_TP{shard}_EP{2 * engine + shard} pid=2{engine}{shard}", gib)
        for engine, gib in enumerate((4, 3))
        for shard in range(2)
    ]
    start = opening(data_parallel_size=2, tensor_parallel_size=2)
    (record,) = read([*start, *workers, *capacity(0, 40_000), *capacity(1, 30_000), READY])
    assert [rank.kv_cache_bytes / GIB for rank in record.ranks] == [4, 4, 3, 3]
    assert (record.limiting_rank, record.observed.kv_cache_tokens) == (2, 30_000)
    assert [each.kv_cache_bytes / GIB for each in record.engine_pools] == [8, 6]
    server = record.server_pool
    assert (server.kv_cache_tokens, server.max_concurrency) == (70_000, 70)
    assert (server.kv_cache_bytes, record.warnings) == (14 * GIB, ())


def test_an_engine_with_no_room_is_the_one_that_is_observed(read):
    pools = [pool("EngineCore_DP0 pid=10", 4), pool("EngineCore_DP1 pid=11", -1)]
    (record,) = read([*opening(data_parallel_size=2), *pools, *capacity(0, 40_000)])
    assert (record.limiting_rank, record.observed.kv_cache_bytes) == (1, -GIB)


def test_engines_that_the_log_leaves_out_are_counted_with_a_warning(read):
    (record,) = read([*opening(data_parallel_size=4), *capacity(0, 40_000), READY])
    assert [each.kv_cache_tokens for each in record.engine_pools] == [40_000, None, None, None]
    assert record.server_pool.kv_cache_tokens == 160_000
    assert "only 1 of the 4" in record.warnings[0]


def test_a_dense_models_engines_are_one_start_though_their_workers_share_names(read):
    config = "Initializing a V1 LLM engine (v0.19.0) with config: data_parallel_size=1, seed=0"
    lines = [
        *opening(data_parallel_size=2, tensor_parallel_size=2),
        vllm_line(config, process="EngineCore_DP0 pid=10"),
    ]
    for engine in range(2):
        worker = f"Worker_TP0 pid=2{engine}"
        weights = vllm_line("Model loading took 8 GiB memory and 3.0 seconds", process=worker)
        lines += [weights, pool(worker, 4), *capacity(engine, 40_000)]
    (record,) = read([*lines, READY])
    assert (record.setting("data_parallel_size"), record.engine_count) == (2, 2)
    assert (record.server_pool.kv_cache_bytes, record.pool.kv_cache_tokens) == (16 * GIB, 80_000)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_server_behind_the_users_balancer_has_only_its_own_engine(read, rank):
    start = opening(data_parallel_size=4, data_parallel_rank=rank)
    (record,) = read([*start, *capacity(rank, 40_000), READY])
    assert (record.server_pool, record.pool.kv_cache_tokens) == (None, 40_000)


def test_prefill_context_groups_are_ranks_of_their_own(read):
    start = opening(prefill_context_parallel_size=2, tensor_parallel_size=2)
    (record,) = read([*start, pool("Worker_PCP0_TP0 pid=2", 4), pool("Worker_PCP1_TP0 pid=3", 3)])
    assert (record.limiting_rank, record.observed.kv_cache_bytes) == (2, 3 * GIB)


def test_the_config_that_a_dying_engine_prints_begins_no_second_start(read):
    dump = "Dumping input data for V1 LLM engine (v0.12.0) with config: model='Qwen/Qwen3-8B', "
    (record,) = read([*vllm_log(), vllm_line(dump, "ERROR"), vllm_line(OUT_OF_MEMORY, "ERROR")])
    assert (record.outcome, record.observed.kv_cache_tokens) == ("oom_serving", 24_576)
