"""Expected values are worked by hand from a model's dimensions and vLLM's rules."""

import json

import pytest

import profiler
from profiler import InputError
from profiler.estimate import predict, read_request
from tests.support import models
from tests.support.shared import SHARED, needs_shared

GIB = 2**30
LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
LLAMA_70B = "meta-llama/Llama-3.1-70B-Instruct"


def ask(model=LLAMA_8B, gpu="h100", version="0.19.0", **more):
    return profiler.predict(model, gpu, engine_version=version, **more)


def ask_tiny(config, version="0.35.0", gpu="h100", **settings):
    request = {"model": "tiny", "gpu": gpu, "engine_version": version, "settings": settings}
    return predict(read_request(request), config)


def width(prediction):
    low, high = prediction.interval["kv_cache_bytes"]
    return high - low


def test_llama_70b_on_four_ranks():
    prediction = ask(LLAMA_70B, tensor_parallel_size=4)
    assert [rank.parameter_bytes for rank in prediction.ranks] == [35_278_831_616] * 4
    assert prediction.predicted.kv_bytes_per_token == 327_680 // 4


@pytest.mark.parametrize(
    ("model", "settings", "size"),
    [
        (LLAMA_8B, {"kv_cache_dtype": "fp8"}, 32 * 8 * 256),
        (LLAMA_8B, {"kv_cache_dtype": "int8_per_token_head"}, 32 * 8 * (256 + 8)),
        (LLAMA_8B, {"kv_cache_dtype": "nvfp4"}, 32 * 8 * 2 * (64 + 8)),
        (LLAMA_70B, {"tensor_parallel_size": 16}, 80 * 1 * 256 * 2),
        ("deepseek-ai/DeepSeek-V2-Lite", {"tensor_parallel_size": 2}, 27 * (512 + 64) * 2),
        ("tiiuae/falcon-7b", {}, 32 * 1 * 128 * 2),
    ],
    ids=["fp8", "scales", "nvfp4", "replicated heads", "latent", "multi-query"],
)
def test_kv_bytes_per_token(model, settings, size):
    assert ask(model, version="0.35.0", **settings).predicted.kv_bytes_per_token == size


@pytest.mark.parametrize(
    ("version", "gpu", "expected"),
    [
        ("0.7.3", "h100", (4096, 256, 0.9, 16, "FULL_DECODE_ONLY")),
        ("0.10.0", "t4", (4096, 256, 0.9, 16, "FULL_DECODE_ONLY")),
        ("0.10.0", "h100", (8192, 1024, 0.9, 16, "PIECEWISE")),
        ("0.20.0", "a100-80gb", (2048, 256, 0.92, 16, "FULL_AND_PIECEWISE")),
        ("0.28.0", "b200", (16384, 1024, 0.92, 16, "FULL_AND_PIECEWISE")),
        ("0.35.0", "l4", (2048, 256, 1.0, 64, "FULL_AND_PIECEWISE")),
        ("0.35.0", "cpu", (2048, 128, 0.92, 128, "NONE")),
    ],
)
def test_each_release_has_its_own_defaults(version, gpu, expected):
    settings = ask_tiny(models.LLAMA, version, gpu, max_model_len=4096).settings
    names = "max_num_batched_tokens max_num_seqs gpu_memory_utilization block_size cudagraph_mode"
    assert tuple(settings[name] for name in names.split()) == expected


def test_the_logged_tokens_of_a_hybrid_change_in_0_21_but_its_capacity_does_not():
    fixed = {"num_gpu_blocks_override": 4000, "max_model_len": 4096, "max_num_batched_tokens": 1024}
    before, after = (ask_tiny(models.GEMMA3, v, **fixed).predicted for v in ("0.20.0", "0.21.0"))
    # 2 full layers make one group of 256 blocks, and 5 sliding ones three groups of 83 + 1.
    assert before.max_concurrency == after.max_concurrency == 4000 / (256 + 3 * 84)
    assert before.kv_cache_tokens == 4000 // 4 * 16
    assert after.kv_cache_tokens == int(4000 / 508 * 4096)


def test_a_state_layer_stretches_the_attention_block_to_hold_it():
    state = (2 * 2 * 128 + 4 * 128) * 3 * 2 + 4 * 128 * 128 * 2
    assert 16 * 512 * 16 < state <= 17 * 512 * 16
    assert ask_tiny(models.QWEN3_NEXT, "0.19.0").settings["block_size"] == 17 * 16


@pytest.mark.parametrize(
    ("version", "charged"), [("0.19.0", False), ("0.20.0", True), ("0.35.0", True)]
)
def test_graphs_come_out_of_the_pool_only_from_0_20(version, charged):
    on, off = (
        ask(version=version, cudagraph_mode=mode).predicted
        for mode in ("FULL_AND_PIECEWISE", "NONE")
    )
    assert off.cuda_graph_bytes == 0 < on.cuda_graph_bytes
    assert (on.kv_cache_bytes < off.kv_cache_bytes) is charged


@pytest.mark.parametrize(
    ("model", "gpu", "settings", "outcome"),
    [
        (LLAMA_70B, "h100", {}, "oom_load"),
        (LLAMA_8B, "l4", {"max_num_seqs": 4096, "max_num_batched_tokens": 4096}, "oom_profile"),
        (LLAMA_8B, "l4", {"gpu_memory_utilization": 0.6}, "no_memory_for_cache"),
        (LLAMA_8B, "l4", {}, "kv_cache_too_small"),
        (LLAMA_8B, "h100", {"gpu_memory_utilization": 1.0}, "insufficient_free_memory"),
        (LLAMA_8B, "h100", {"kv_cache_memory_bytes": "63GiB"}, "oom_graph_capture"),
        (LLAMA_8B, "h100", {"kv_cache_memory_bytes": "62GiB"}, "oom_warmup"),
        (LLAMA_8B, "h100", {"tensor_parallel_size": 3}, "invalid_settings"),
        (LLAMA_8B, "h100", {"max_model_len": 200_000}, "invalid_settings"),
        (LLAMA_8B, "h100", {"max_num_seqs": 64, "max_num_batched_tokens": 32}, "invalid_settings"),
        (LLAMA_8B, "t4", {"dtype": "bfloat16"}, "invalid_settings"),
    ],
)
def test_how_a_start_fails(model, gpu, settings, outcome):
    prediction = ask(model, gpu, **settings)
    assert (prediction.outcome, bool(prediction.reason)) == (outcome, True)


def test_the_longest_context_is_the_very_limit():
    longest = ask(gpu="l4").longest_context
    assert ask(gpu="l4", max_model_len=longest).outcome == "ok"
    assert ask(gpu="l4", max_model_len=longest + 1).outcome == "kv_cache_too_small"
    assert ask(gpu="l4", max_model_len="auto").settings["max_model_len"] == longest


def test_used_kv_counts_whole_blocks_of_the_requests_that_fit_a_batch():
    workload = {"concurrency": 3, "prompt_tokens": [10, 30, 100], "output_tokens": 3}
    used = ask(workload=workload, max_num_seqs=2).predicted.kv_cache_used_peak_bytes
    assert used == (2 + 7) * 16 * 131_072


@pytest.mark.parametrize("gpu", ["h100", "h200", "a100-80gb", "l40s", "b200"])
@pytest.mark.parametrize("model", [LLAMA_8B, "Qwen/Qwen3-14B"])
def test_a_default_estimate_has_one_line_of_caveat(model, gpu):
    prediction = ask(model, gpu, version=None)
    (caveat,) = prediction.warnings
    assert caveat.startswith("Not calibrated for this release")
    assert len(caveat) <= 80
    assert not prediction.is_calibrated


def test_a_calibrated_set_up_has_no_caveat():
    for prediction in (ask(), ask(gpu="h200", version="0.34.0")):
        assert (prediction.is_calibrated, prediction.warnings) == (True, ())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"gpu": "b200"}, "Not calibrated for this GPU"),
        ({"env": {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}}, "VLLM_ATTENTION_BACKEND"),
        ({"enable_dbo": True}, "--enable-dbo"),
        ({"speculative_config": {"method": "medusa", "model": "a/b"}}, "medusa"),
        ({"hf_overrides": {"model_type": "novel", "architectures": ["NovelForCausalLM"]}}, "Novel"),
    ],
)
def test_what_is_not_covered_is_named_and_widens_the_interval(change, named):
    doubtful = ask(**change)
    assert named in " ".join(doubtful.warnings)
    assert width(doubtful) > 2 * width(ask())


def test_a_newer_release_is_named_and_widens_the_interval():
    assert "newer than this kvscope" in " ".join(ask(version="0.40.0").warnings)
    assert width(ask(version="0.40.0")) > width(ask(version="0.35.0"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "0.5.5"}, "oldest"),
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"kv_cache_dtype": "turboquant_k8v4"}, "not modelled"),
    ],
)
def test_what_would_be_a_guess_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        ask(**change)


def test_an_unstated_cache_state_is_taken_as_cold_with_warm_inside_the_interval():
    cold, unstated, warm = (
        ask("Qwen/Qwen3-8B", "4090", "0.32.0", max_model_len=1024, compile_cache=state)
        for state in ("cold", None, "warm")
    )
    assert unstated.predicted == cold.predicted
    assert warm.predicted.kv_cache_bytes - cold.predicted.kv_cache_bytes > 0.9 * GIB
    assert warm.predicted.kv_cache_bytes < unstated.interval["kv_cache_bytes"][1]


def test_a_cpu_pool_is_unknown_without_its_size():
    prediction = ask(gpu="cpu", version="0.35.0")
    assert (prediction.outcome, prediction.predicted.kv_cache_bytes) == (None, None)


def test_an_edited_config_is_read_again(tmp_path):
    sizes = []
    for layers in (2, 4):
        (path := tmp_path / "config.json").write_text(
            json.dumps(models.LLAMA | {"num_hidden_layers": layers})
        )
        sizes.append(ask(tmp_path).predicted.kv_bytes_per_token)
        path.unlink()
    assert sizes == [1024, 2048]


@needs_shared
def test_every_shared_config_gets_a_prediction():
    paths = sorted((SHARED / "configs").glob("*.json"))
    assert paths
    for path in paths:
        prediction = ask(path, "2TiB", "0.35.0", max_model_len=1024)
        assert (prediction.outcome, prediction.predicted.kv_cache_tokens > 0) == ("ok", True), (
            path.name
        )


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("deepseek-ai/DeepSeek-V2-Lite", {"version": "0.6.6"}, "full heads"),
        ("deepseek-ai/DeepSeek-V2-Lite", {"env": {"VLLM_MLA_DISABLE": "1"}}, "VLLM_MLA_DISABLE"),
        (LLAMA_8B, {"env": {"VLLM_PP_LAYER_PARTITION": "4,28"}}, "VLLM_PP_LAYER_PARTITION"),
        (LLAMA_8B, {"config": "serve.yaml"}, "--config is not read"),
        (LLAMA_8B, {"gpu": "AMD Instinct MI300X", "gpu_total_bytes": "192GiB"}, "Only NVIDIA"),
        ("openai/gpt-oss-20b", {"version": "0.10.0"}, "no code for GptOss"),
    ],
)
def test_another_layout_than_ours_is_refused(model, change, message):
    with pytest.raises(InputError, match=message):
        ask(model, **change)


@pytest.mark.parametrize("settings", [{"kv_cache_memory_bytes": "1GiB"}, {"max_model_len": "auto"}])
def test_a_setting_that_came_later_is_invalid(settings):
    assert ask(version="0.9.2", **settings).outcome == "invalid_settings"


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        (["-tp", "2"], "tensor_parallel_size", 2),
        (["--gpu-memory-util", "0.5"], "gpu_memory_utilization", 0.5),
        (["--performance-mode", "throughput"], "max_num_seqs", 2048),
        (["-O0"], "cudagraph_mode", "NONE"),
    ],
)
def test_a_setting_among_the_flags_is_honoured(flags, name, value):
    prediction = predict(read_request({"model": LLAMA_8B, "gpu": "h100", "extra_args": flags}))
    assert prediction.settings[name] == value
    assert "not modelled" not in " ".join(prediction.warnings)


@pytest.mark.parametrize(
    ("version", "gpu", "settings", "name", "value"),
    [
        ("0.10.1", "l40s", {"enable_chunked_prefill": False}, "max_num_batched_tokens", 2048),
        ("0.12.0", "l40s", {"enable_chunked_prefill": False}, "max_num_batched_tokens", 4096),
        ("0.10.0", "l40s", {"kv_cache_dtype": "fp8"}, "cudagraph_mode", "FULL_DECODE_ONLY"),
        ("0.10.0", "h100", {"kv_cache_dtype": "fp8"}, "cudagraph_mode", "PIECEWISE"),
        ("0.8.5", "h100", {"dtype": "float32"}, "cudagraph_mode", "FULL_DECODE_ONLY"),
    ],
)
def test_what_a_release_overrides_or_hands_to_engine_v0(version, gpu, settings, name, value):
    assert (
        ask_tiny(models.LLAMA, version, gpu, max_model_len=4096, **settings).settings[name] == value
    )


def test_a_family_that_refuses_float16_runs_in_float32_on_an_old_gpu():
    prediction = ask("google/gemma-3-1b-it", "t4", "0.29.0")
    assert (prediction.outcome, prediction.settings["dtype"]) == ("ok", "float32")


def test_a_sampler_that_depends_on_the_installation_is_inside_the_interval():
    unstated = ask(version="0.11.0")
    flashinfer = ask(version="0.11.0", env={"VLLM_USE_FLASHINFER_SAMPLER": "1"}).predicted
    assert unstated.predicted.kv_cache_bytes + GIB < flashinfer.kv_cache_bytes
    assert flashinfer.kv_cache_bytes <= unstated.interval["kv_cache_bytes"][1]
    assert "FlashInfer" in " ".join(unstated.warnings)


def test_latent_attention_sets_the_peak_of_a_small_batch():
    small = {"max_num_seqs": 32, "max_num_batched_tokens": 2048, "compile_cache": "warm"}
    figures = ask("deepseek-ai/DeepSeek-V2-Lite", max_model_len=32768, **small).predicted
    assert figures.activation_bytes > 65536 * 16 * 256 * 2


def test_without_scheduling_ahead_a_window_holds_one_batch_less():
    fixed = {"num_gpu_blocks_override": 4000, "max_model_len": 8192, "max_num_batched_tokens": 1024}
    request = {
        "model": "m",
        "gpu": "h100",
        "settings": fixed,
        "extra_args": ["--no-async-scheduling"],
    }
    figures = predict(read_request(request), models.GEMMA3).predicted
    assert figures.max_concurrency == 4000 / (128 + 3 * (21 + 1))


def test_an_h100_s_communication_buffers_are_not_charged_to_an_a100():
    on_h100, on_a100 = (
        ask(gpu=gpu, tensor_parallel_size=2).predicted for gpu in ("h100", "a100-80gb")
    )
    assert on_a100.non_torch_bytes < GIB < on_h100.non_torch_bytes
    assert not ask(tensor_parallel_size=2, pipeline_parallel_size=2).is_calibrated
