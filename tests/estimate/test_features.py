"""Parallelism, drafters, LoRA, offloading, vision and state caches.

Expected values are worked by hand from a model's dimensions and vLLM's rules.
"""

import json

import pytest

import profiler
from profiler import InputError
from profiler.core.prediction import RiskKind
from profiler.estimate import predict, read_request
from tests.support.models import DEEPSEEK_V2, GEMMA3, LLAMA, QWEN3_NEXT

GIB = 2**30
DENSE, SMALL, MOE = "Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-30B-A3B"
HYBRID, VISION = "Qwen/Qwen3.6-27B", "google/gemma-3-27b-it"
EXPERT_BYTES = 48 * 128 * 3 * 2048 * 768 * 2  # layers × experts × matrices × hidden × width × B


def ask(model=DENSE, gpu="h100", **more):
    return profiler.predict(model, gpu, **{"max_model_len": 8192} | more)


def ask_tiny(config, version="0.35.0", gpu="h100", **settings):
    settings = {"max_model_len": 4096} | settings
    request = {"model": "tiny", "gpu": gpu, "engine_version": version, "settings": settings}
    return predict(read_request(request), config)


def parameters(prediction):
    return prediction.ranks[0].parameter_bytes


def blocks_per_request(prediction):
    return round(prediction.predicted.kv_cache_blocks / prediction.predicted.max_concurrency)


def drafting(method, tokens=3, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": tokens, **more}}


def test_the_engines_of_a_dense_model_are_copies():
    one, four = ask(), ask(data_parallel_size=4)
    assert four.predicted == one.predicted
    assert [rank.rank for rank in four.ranks] == [0, 1, 2, 3]


@pytest.mark.parametrize("is_expert_parallel", [False, True])
def test_the_engines_of_an_moe_model_share_its_experts(is_expert_parallel):
    two = ask(MOE, data_parallel_size=2, enable_expert_parallel=is_expert_parallel)
    assert parameters(ask(MOE)) - parameters(two) == EXPERT_BYTES // 2
    assert two.predicted.kv_bytes_per_token == 48 * 2 * 4 * 128 * 2


def test_a_parallel_size_counts_alike_as_a_setting_and_as_a_flag():
    request = {"model": MOE, "gpu": "h100", "settings": {"max_model_len": 8192}}
    as_flags = predict(read_request(request | {"extra_args": ["-dp", "4", "-ep"]}))
    as_settings = ask(MOE, data_parallel_size=4, enable_expert_parallel=True)
    assert as_flags.predicted == as_settings.predicted


def test_each_rank_has_a_workspace_for_the_tokens_of_all_engines():
    two, four = (ask(MOE, data_parallel_size=n, enable_expert_parallel=True) for n in (2, 4))
    growth = four.predicted.non_torch_bytes - two.predicted.non_torch_bytes
    assert growth == pytest.approx(2 * 8192 * 8 * (2048 + 2048) * 2, abs=0.1 * GIB)


def test_decode_context_parallelism_divides_a_request_among_ranks():
    plain, split = (
        ask_tiny(DEEPSEEK_V2, tensor_parallel_size=2, decode_context_parallel_size=n)
        for n in (1, 2)
    )
    assert (blocks_per_request(plain), blocks_per_request(split)) == (4096 // 64, 4096 // 128)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_expert_parallel": True}, "has no experts"),
        ({"decode_context_parallel_size": 2}, "must divide tensor_parallel_size"),
        ({"tp": 2, "dcp": 2}, "needs tensor_parallel_size 16"),
    ],
)
def test_a_layout_that_vllm_refuses_is_predicted_so(settings, reason):
    prediction = ask(**settings)
    assert (prediction.outcome, reason in prediction.reason) == ("invalid_settings", True)


def test_a_draft_model_adds_its_weights_and_its_cache():
    plain, small = ask(), ask("Qwen/Qwen3-0.6B")
    both = ask(**drafting("draft_model", model="Qwen/Qwen3-0.6B"))
    figures = both.predicted
    assert figures.drafter_weights_bytes == pytest.approx(small.predicted.weights_bytes, rel=0.02)
    assert figures.weights_bytes - figures.drafter_weights_bytes == plain.predicted.weights_bytes
    assert figures.kv_bytes_per_token == (36 + 28) * 2 * 8 * 128 * 2
    assert both.outcome == "ok"


def test_a_drafter_that_does_not_fit_stops_the_start():
    assert ask(gpu="l4").outcome == "ok"
    crowded = ask(gpu="l4", **drafting("draft_model", model="Qwen/Qwen3-4B"))
    assert crowded.outcome == "oom_load"


def test_the_drafter_is_on_the_last_pipeline_stage():
    both = ask(pipeline_parallel_size=2, **drafting("draft_model", model="Qwen/Qwen3-0.6B"))
    assert [rank.kv_bytes_per_token // 4096 for rank in both.ranks] == [18, 18 + 28]
    assert [bool(rank.drafter_weights_bytes) for rank in both.ranks] == [False, True]


def test_an_eagle3_head_has_one_layer_and_a_small_vocabulary(tmp_path):
    head = LLAMA | {"num_hidden_layers": 1, "draft_vocab_size": 128}
    (path := tmp_path / "head.json").write_text(json.dumps(head))
    plain, both = ask_tiny(LLAMA), ask_tiny(LLAMA, **drafting("eagle3", model=str(path)))
    layer = 512 * 512 + 256 * 256 + 3 * 256 * 640  # its attention reads two hidden states
    projection, output, norms = 3 * 256 * 256, 128 * 256, 4 * 256
    assert parameters(both) - parameters(plain) == 2 * (layer + projection + output + norms)
    assert both.predicted.kv_bytes_per_token == 4 * 2 * 2 * 64 * 2
    assert any("embedding" in warning for warning in both.warnings)


def test_mtp_adds_a_cache_layer_and_a_state_block_for_each_token():
    plain = ask(HYBRID, enable_prefix_caching=False, max_num_seqs=16)
    both = ask(HYBRID, enable_prefix_caching=False, max_num_seqs=16, **drafting("mtp"))
    assert both.predicted.kv_bytes_per_token == plain.predicted.kv_bytes_per_token * 17 // 16
    attention = -(-8192 // both.settings["block_size"])
    assert blocks_per_request(both) == attention + 3 * (1 + 3)


def test_ngram_loads_nothing_but_verifies_more_tokens():
    plain, both = ask(), ask(**drafting("ngram", 5))
    assert both.predicted.weights_bytes == plain.predicted.weights_bytes
    assert both.predicted.activation_bytes > plain.predicted.activation_bytes
    assert both.risks == ()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "mtp", "num_speculative_tokens": 1}, "has no MTP layers"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        ({"method": "eagle3", "num_speculative_tokens": 1}, "names no drafter"),
    ],
)
def test_a_faulty_speculative_config_is_explained(config, message):
    with pytest.raises(InputError, match=message):
        ask(speculative_config=config)


def test_there_is_no_verdict_while_a_drafter_is_left_out():
    prediction = ask(**drafting("medusa", model="some/heads"))
    assert prediction.outcome is None
    assert "medusa" in prediction.reason
    assert "--simulate" in prediction.reason
    assert [risk.kind for risk in prediction.risks] == [RiskKind.UNMODELLED_MEMORY]


def test_a_drafter_that_samples_keeps_the_logits_of_each_drafted_token():
    greedy, sampled = (
        ask(**drafting("draft_model", model=SMALL, draft_sample_method=method)).predicted
        for method in ("greedy", "probabilistic")
    )
    assert sampled.weights_bytes - greedy.weights_bytes == 1024 * 3 * 151_936 * 2


@pytest.mark.parametrize(("scheme", "bytes_in_16"), [("fp8", 16), ("nvfp4", 9)])
def test_a_quantized_head_is_a_copy_beside_the_model_s_own(scheme, bytes_in_16):
    shared, copied = (
        ask(HYBRID, **drafting("mtp", draft_lm_head_quantization=each)).predicted
        for each in (None, scheme)
    )
    assert copied.weights_bytes - shared.weights_bytes == 248_320 * 5120 * bytes_in_16 // 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (drafting("eagle3", subfolder="eagle3"), "subfolder"),
        (
            drafting("draft_model", model=SMALL, draft_sample_method="probabilistic")
            | {"engine_version": "0.29.0"},
            "probabilistic",
        ),
        (
            drafting("draft_model", model=SMALL, draft_decode_context_parallel_size=1)
            | {"tp": 16, "dcp": 2},
            "own decode context parallelism",
        ),
        ({"env": {"VLLM_ALL2ALL_BACKEND": "deepep_low_latency"}}, "VLLM_ALL2ALL_BACKEND"),
    ],
)
def test_there_is_no_verdict_where_an_option_takes_memory_that_is_left_out(settings, cause):
    prediction = ask(**settings)
    assert (prediction.outcome, cause in prediction.reason) == (None, True)


def pasted(*flags, version="0.35.0"):
    request = {"model": DENSE, "gpu": "h100", "engine_version": version, "extra_args": flags}
    return predict(read_request(request))


def test_only_the_keys_of_a_speculative_config_that_may_change_memory_get_a_warning():
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}
    harmless, other = (
        pasted("-sc", json.dumps(config | more))
        for more in ({"parallel_drafting": None}, {"attention_backend": "FLASHINFER"})
    )
    assert harmless.warnings == pasted().warnings
    assert other.warnings[0].startswith("speculative_config.attention_backend may change memory")


def test_a_flag_that_the_release_no_longer_takes_is_a_risk():
    (risk,) = pasted("--speculative-model", "[ngram]", "--num-speculative-tokens", "5").risks
    assert risk.kind is RiskKind.MAY_NOT_START
    assert "no longer takes --speculative-model, --num-speculative-tokens" in risk.message
    assert pasted("--mamba-cache-mode", "align", version="0.29.0").risks == ()


@pytest.mark.parametrize(("version", "tokens"), [("0.29.0", 12), ("0.35.0", 8)])
def test_suffix_decoding_drafts_as_deep_as_its_tree(version, tokens):
    by_depth, stated = (
        ask(HYBRID, engine_version=version, max_num_seqs=16, **config).predicted
        for config in (
            drafting("suffix", None, suffix_decoding_max_tree_depth=12),
            drafting("suffix", tokens),
        )
    )
    assert by_depth == stated


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (DENSE, drafting("draft_model", model="meta-llama/Llama-3.2-1B-Instruct"), "128,256"),
        (
            DENSE,
            drafting("draft_model", model=SMALL, draft_tensor_parallel_size=1)
            | {"tp": 2, "engine_version": "0.29.0"},
            "Leave out draft_tensor_parallel_size",
        ),
        (
            DENSE,
            drafting("draft_model", model=SMALL, draft_lm_head_quantization="fp8"),
            "shares the model's output head",
        ),
        (DENSE, {"enable_lora": True, "max_lora_rank": 48, "engine_version": "0.19"}, "rank of 48"),
        (MOE, {"tp": 8, "dcp": 2, "engine_version": "0.8.5"}, "has no decode_context"),
        (VISION, {"language_model_only": True, "engine_version": "0.11"}, "has no language_model"),
        (HYBRID, {"mamba_block_size": 512, "enable_prefix_caching": False}, "needs enable_prefix"),
    ],
)
def test_an_option_that_vllm_refuses_is_predicted_so(model, settings, reason):
    prediction = ask(model, **settings)
    assert (prediction.outcome, reason in prediction.reason) == ("invalid_settings", True)


def test_until_0_25_a_batch_must_hold_a_block_of_a_hybrid_that_caches_prefixes():
    small = {"enable_prefix_caching": True, "max_num_batched_tokens": 512, "max_num_seqs": 16}
    old, new = (ask(HYBRID, engine_version=each, **small) for each in ("0.25.1", "0.29.0"))
    assert (old.outcome, new.outcome) == ("invalid_settings", "ok")
    assert "from 512 to at least 784" in old.reason


def test_lora_slots_are_reserved_in_every_linear_layer():
    qkv, output = 3 * 256 + 512, 256 + 256
    gate_and_up, down = 2 * 256 + 1280, 640 + 256
    plain, both = ask_tiny(LLAMA), ask_tiny(LLAMA, enable_lora=True, max_loras=2, max_lora_rank=8)
    slots = 2 * 3 * 8 * (qkv + output + gate_and_up + down) * 2
    assert both.predicted.lora_bytes == slots
    assert both.predicted.weights_bytes == plain.predicted.weights_bytes + slots


def test_offloading_makes_room_for_a_model_that_would_not_load():
    plain, offloaded = (ask("Qwen/Qwen3-14B", "l4", cpu_offload_gb=size) for size in (0, 12))
    assert (plain.outcome, offloaded.outcome) == ("oom_load", "ok")
    moved = plain.predicted.weights_bytes - offloaded.predicted.weights_bytes
    assert 12 * GIB <= moved < 12.4 * GIB


@pytest.mark.parametrize(
    "settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_a_tower_that_gets_no_input_is_not_loaded(settings):
    saved = parameters(ask(VISION)) - parameters(ask(VISION, **settings))
    assert saved == pytest.approx(2 * 423e6, rel=0.01)


@pytest.mark.parametrize(("version", "is_loaded"), [("0.11.0", True), ("0.15.0", False)])
def test_an_old_release_loads_a_tower_that_gets_no_input(version, is_loaded):
    whole, text = (
        parameters(ask(VISION, engine_version=version, limit_mm_per_prompt={"image": count}))
        for count in (1, 0)
    )
    assert (text == whole) is is_loaded


def test_from_0_34_the_mamba_cache_mode_has_no_effect():
    def blocks(version, mode):
        settings = {"enable_prefix_caching": True, "mamba_cache_mode": mode}
        model = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
        return blocks_per_request(ask(model, engine_version=version, max_num_seqs=16, **settings))

    assert blocks("0.29.0", "all") > blocks("0.29.0", "align")
    assert blocks("0.34.0", "all") == blocks("0.34.0", "align")


def test_the_encoder_s_profile_run_follows_the_limits():
    def peak(**limits):
        small_batch = {"max_num_seqs": 8, "max_num_batched_tokens": 1024}
        return ask(HYBRID, **small_batch, **limits).predicted.activation_bytes

    small = {"video": 0, "image": {"count": 1, "width": 512, "height": 512}}
    assert peak() > 1.5 * GIB
    assert peak(limit_mm_per_prompt=small) < 0.6 * GIB
    assert peak(skip_mm_profiling=True) < 0.6 * GIB


def test_a_data_parallel_encoder_is_whole_on_every_rank():
    split, whole = (ask(HYBRID, tp=2, mm_encoder_tp_mode=mode) for mode in ("weights", "data"))
    text = ask(HYBRID, tp=2, language_model_only=True)
    tower = parameters(whole) - parameters(text)
    assert parameters(split) - parameters(text) == pytest.approx(tower / 2, rel=0.02)


@pytest.mark.parametrize(
    ("version", "settings", "blocks"),
    [
        ("0.35.0", {"enable_prefix_caching": False}, 1),
        ("0.29.0", {}, 2),
        ("0.35.0", {}, 3),
    ],
)
def test_the_state_blocks_of_a_request(version, settings, blocks):
    prediction = ask(HYBRID, engine_version=version, max_num_seqs=16, **settings)
    attention = -(-8192 // prediction.settings["block_size"])
    assert blocks_per_request(prediction) == attention + 3 * blocks


def test_a_wider_state_takes_larger_blocks():
    narrow, wide = (
        ask_tiny(QWEN3_NEXT, block_size=16, mamba_ssm_cache_dtype=dtype).settings["block_size"]
        for dtype in ("float16", "float32")
    )
    assert wide > narrow


def test_without_the_hybrid_manager_a_window_keeps_every_token():
    prediction = ask_tiny(GEMMA3, disable_hybrid_kv_cache_manager=True)
    assert blocks_per_request(prediction) == 4096 // 64
    assert prediction.ranks[0].kv_block_bytes == 7 * 64 * 2 * 2 * 64 * 2


def test_sparse_latent_attention_caches_an_index_and_packs_fp8_by_gpu():
    sparse = DEEPSEEK_V2 | {"model_type": "deepseek_v32", "q_lora_rank": 128, "index_topk": 2048}
    sizes = [
        ask_tiny(sparse, gpu=gpu, kv_cache_dtype=dtype).predicted.kv_bytes_per_token // 3
        for gpu, dtype in (("h200", "auto"), ("h200", "fp8"), ("b200", "fp8"))
    ]
    assert sizes == [576 * 2 + 132, 656 + 132, 576 + 132]


def test_a_b200_captures_long_prefills_from_0_34():
    largest = [
        max(ask(gpu="b200", engine_version=version).settings["cudagraph_capture_sizes"])
        for version in ("0.33.0", "0.34.0")
    ]
    assert largest == [1024, 8192]


def test_flashinfer_s_workspaces_come_out_of_an_extensible_pool():
    plain, other = ask(), ask(attention_backend="FLASHINFER")
    lost = plain.predicted.kv_cache_bytes - other.predicted.kv_cache_bytes
    assert lost == pytest.approx(8192 * 32 * 128 * 16 + 394 * 2**20, abs=72 * 2**20)
    assert "--attention-backend may change in memory is modelled only in part" in other.warnings[0]


def test_a_dgx_spark_has_small_batches_and_leaves_the_host_its_memory():
    prediction = ask(gpu="dgx spark")
    assert prediction.settings["max_num_batched_tokens"] == 2048
    assert prediction.predicted.kv_cache_bytes < (119.7 - 15.27 - 6) * GIB


@pytest.mark.parametrize(
    "settings",
    [{"reasoning_parser": "qwen3"}, {"disable_custom_all_reduce": True}, {"max_logprobs": 5}],
)
def test_an_argument_that_takes_no_memory_gets_no_warning(settings):
    assert ask(**settings) == ask()
