"""Real vLLM on the CPU against the model's arithmetic. The first test to run installs vLLM."""

import pytest

from tests.support import models

pytestmark = pytest.mark.slow
extended = pytest.mark.extended

EXACT_FIGURES = ("kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens", "kv_bytes_per_token")
# Neither is a multiple of any block size, so that every rounding is put to the test.
SETTINGS = {"kv_cache_memory_bytes": 123_456_789, "max_model_len": 3000}
# Each request takes its last block in its first steps, so the peak stands even if one runs ahead.
WORKLOAD = {"concurrency": 3, "prompt_tokens": [31, 159, 383], "output_tokens": 32}


@pytest.mark.parametrize(
    ("config", "settings", "workload"),
    [
        pytest.param(models.QWEN3, {"block_size": 32}, WORKLOAD, id="qwen3", marks=extended),
        pytest.param(models.QWEN3_MOE, {}, None, id="qwen3-moe", marks=extended),
        pytest.param(models.GEMMA3, {"max_num_batched_tokens": 700}, WORKLOAD, id="gemma-3"),
        pytest.param(models.DEEPSEEK_V2, {}, None, id="deepseek-v2", marks=extended),
        pytest.param(models.QWEN3_NEXT, {}, None, id="qwen3-next", marks=extended),
        pytest.param(
            models.LLAMA, {"tensor_parallel_size": 2}, None, id="llama-tp2", marks=extended
        ),
        pytest.param(
            models.LLAMA, {"pipeline_parallel_size": 2}, None, id="llama-pp2", marks=extended
        ),
    ],
)
def test_the_prediction_is_exact(workspace, config, settings, workload):
    workspace.scenario(
        config,
        engine="vllm",
        settings=SETTINGS | settings | {"load_format": "dummy"},
        workload=workload,
    )
    (record,) = workspace.run()
    assert (record["outcome"], record["warnings"]) == ("ok", [])
    compared = (*EXACT_FIGURES, "parameter_bytes", "kv_cache_used_peak_bytes")
    for observed, predicted in zip(record["ranks"], record["prediction"]["ranks"], strict=True):
        assert all(observed[name] for name in EXACT_FIGURES)
        assert {name: predicted[name] for name in compared} == {
            name: observed[name] for name in compared
        }
        assert predicted["weights_bytes"] == pytest.approx(observed["weights_bytes"], rel=0.001)
    assert (
        record["prediction"]["ranks"][record["limiting_rank"]].items()
        >= record["predicted"].items()
    )


@extended
def test_failed_starts_are_classified_and_foreseen(workspace):
    workspace.scenario(
        engine="vllm",
        settings={"load_format": "dummy", "max_model_len": 3000},
        include=[{"kv_cache_memory_bytes": "2MiB"}, {"tensor_parallel_size": 3}],
    )
    records = workspace.run()
    assert [record["outcome"] for record in records] == ["kv_cache_too_small", "invalid_settings"]
    assert [record["prediction"]["outcome"] for record in records] == [
        r["outcome"] for r in records
    ]


@extended
def test_the_exact_context_limit_is_found_in_at_most_three_starts(workspace):
    settings = {"load_format": "dummy", "kv_cache_memory_bytes": "9MiB"}
    workspace.scenario(engine="vllm", settings=settings, find="max_model_len", workload=WORKLOAD)
    records = workspace.run()
    outcomes = {record["settings"]["max_model_len"]: record["outcome"] for record in records}
    (limit,) = filter(None, (record["search"]["limit"] for record in records))
    assert (outcomes[limit], outcomes[limit + 1]) == ("ok", "kv_cache_too_small")
    assert len(records) <= 3
