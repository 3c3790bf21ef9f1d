"""The weights that depend on the kernels and backends which vLLM picks, and on the batch."""

import pytest

from profiler.architecture import load_config, read_architecture
from profiler.core.units import MIB
from profiler.engines.vllm.features import Features
from profiler.engines.vllm.weights import (
    AttentionOptions,
    BatchTokens,
    Loading,
    layout_problem,
    stage_weights,
    with_batch_buffers,
)
from tests.support import families

AMPERE, HOPPER, BLACKWELL, RTX_PRO = 8.0, 9.0, 10.0, 12.0
GLM, V32, MINIMAX = "zai-org/GLM-5.2-FP8", "deepseek-ai/DeepSeek-V3.2", "MiniMaxAI/MiniMax-M2.5"
MIMO, NANO = "XiaomiMiMo/MiMo-V2-Flash", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
QWEN, NEXT = "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-Next-80B-A3B-Instruct"
GEMMA = "google/gemma-4-26B-A4B-it"


def cut(name, layers, modelopt=None):
    """The model with fewer layers, and at most two in its tower."""
    config = load_config(name)
    config.get("text_config", config)["num_hidden_layers"] = layers
    if tower := config.get("vision_config"):
        tower["depth" if "qwen" in config["model_type"] else "num_hidden_layers"] = 2
    if modelopt:
        config["quantization_config"] = {"quant_algo": modelopt, "ignore": ["lm_head"]}
    return config


def loading(gpu, tp=1, flag=None, version="0.35.0", length=32768):
    return Loading(version, "bfloat16", tp, 1, length, flag, gpu, on_cpu=False)


def loaded(config, how, kv="auto", **arguments):
    model, features = read_architecture(config), Features(**arguments)
    assert layout_problem(model, how, features) is None
    batch = BatchTokens(16384 if how.capability == BLACKWELL else 8192, 1024)
    attention = AttentionOptions(kv, features.attention_backend)
    return with_batch_buffers(stage_weights(model, how, features)[0], model, how, batch, attention)


def bytes_of(stage, label):
    return sum(term.bytes for term in stage.terms if term.label == label)


@pytest.mark.parametrize(
    ("model", "how", "arguments", "simulated"),
    [  # "Model loading took" in simulated starts of vLLM 0.35
        ((GLM, 7), loading(HOPPER, 8), {"kv": "fp8"}, 6_056_567_808),
        ((GLM, 7), loading(BLACKWELL, 8), {"kv": "fp8"}, 6_598_460_928),
        ((MIMO, 6), loading(HOPPER, 4), {}, 8_959_094_784),
        ((MIMO, 6), loading(HOPPER, 8), {}, 4_529_427_456),
        ((MINIMAX, 2), loading(HOPPER, 8), {}, 1_259_751_424),
        ((MINIMAX, 2), loading(AMPERE, 4), {}, 2_510_685_184),
        ((NEXT, 4), loading(BLACKWELL, 8), {}, 3_459_567_104),
        ((NANO, 7), loading(BLACKWELL, 2), {}, 5_143_390_208),
        ((NANO, 7, "FP8"), loading(HOPPER), {}, 5_582_877_696),
        ((NANO, 7, "NVFP4"), loading(RTX_PRO), {}, 3_768_571_904),
        ((NANO, 7, "NVFP4"), loading(AMPERE, 2), {}, 1_885_175_296),
        ((QWEN, 2), loading(BLACKWELL), {"data_parallel_size": 4}, 2_140_170_240),
        ((QWEN, 2), loading(BLACKWELL, 4, "mxfp8"), {}, 751_642_624),
        ((QWEN, 2), loading(HOPPER, 4, "fp8_per_block"), {}, 738_326_528),
        ((GEMMA, 6), loading(BLACKWELL, 2), {}, 6_219_469_824),
        ((GEMMA, 6), loading(HOPPER, 1, "int8_per_channel_weight_only"), {}, 7_309_366_272),
        (("Qwen/Qwen2.5-VL-7B-Instruct", 2), loading(HOPPER, 1, "fp8"), {}, 2_872_802_816),
        (("openai/gpt-oss-20b", 2), loading(HOPPER), {}, 3_323_555_840),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_weights_are_those_of_a_simulated_start(model, how, arguments, simulated):
    assert loaded(cut(*model), how, **arguments).total_bytes == pytest.approx(simulated, rel=0.0015)


@pytest.mark.parametrize(
    ("config", "tp", "simulated"),
    [
        (families.STEP, 4, 5_606_647_808),
        (families.ERNIE_MOE, 2, 2_008_328_192),
        (families.GLM_VISION, 2, 2_175_049_216),
        (families.KIMI_VISION, 8, 4_029_945_344),
        (families.MINIMAX_M3, 8, 4_806_144_512),
        (families.GEMMA_AUDIO, 1, 6_436_180_480),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_families_weigh_what_they_do_in_a_simulated_start(config, tp, simulated):
    assert loaded(config, loading(HOPPER, tp)).total_bytes == pytest.approx(simulated, rel=0.001)


@pytest.mark.parametrize(
    ("how", "arguments", "mib"),
    [
        (loading(HOPPER, 8), {}, 0),
        (loading(HOPPER, 8), {"kv": "fp8"}, 144),
        (loading(HOPPER, 8), {"attention_backend": "FLASHMLA_SPARSE"}, 576),
        (loading(HOPPER), {"kv": "fp8"}, 2 * 1152 + 2 * 1024 + 180),
        (loading(HOPPER, length=2**20), {"kv": "fp8"}, 2 * 1152 + 2 * 1024 + 2304),
        (loading(HOPPER, 8, version="0.22.1"), {"kv": "fp8"}, 144 + 180),
        (loading(BLACKWELL, 8), {}, 0),
        (loading(BLACKWELL, 2), {}, 1152),
        (loading(BLACKWELL, 2), {"kv": "fp8"}, 0),
    ],
)
def test_the_workspace_of_sparse_attention_follows_its_backend(how, arguments, mib):
    assert bytes_of(loaded(cut(V32, 3), how, **arguments), "attention workspace") == mib * MIB


def test_dense_mlps_are_whole_where_the_ranks_divide_the_tokens():
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True}
    v3, v32 = (
        bytes_of(loaded(cut(name, 4), loading(HOPPER, 4), **layout), "MLP")
        for name in ("deepseek-ai/DeepSeek-V3", V32)
    )
    assert v32 - v3 == pytest.approx(3 * 3 * 7168 * 18432 * 3 / 4, rel=0.001)


@pytest.mark.parametrize(
    ("arguments", "width"),
    [({}, 128), ({"moe_backend": "triton"}, 64), ({"enable_lora": True}, 64)],
)
def test_only_trtllms_kernel_pads_unquantized_experts(arguments, width):
    stage = loaded(cut(NEXT, 1), loading(BLACKWELL, 8), **arguments)
    assert bytes_of(stage, "experts") == 512 * 3 * 2048 * width * 2


def test_fp8_blocks_that_a_rank_would_cut_need_a_later_release():
    problem = layout_problem(read_architecture(cut(MINIMAX, 2)), loading(HOPPER, 8, None, "0.25.1"))
    assert "192 inputs" in problem


@pytest.mark.parametrize(("text_only", "mib"), [(False, 3 * 32), (True, 0)])
def test_deepstack_buffers_come_with_the_tower(text_only, mib):
    config = cut("Qwen/Qwen3.5-35B-A3B", 1)
    config["vision_config"]["deepstack_visual_indexes"] = [8, 16, 24]
    stage = loaded(config, loading(HOPPER), language_model_only=text_only)
    assert bytes_of(stage, "deepstack buffers") == mib * MIB


def test_gemma4_keeps_the_per_layer_embeddings_of_a_batch():
    config = cut(GEMMA, 6)
    config["text_config"]["hidden_size_per_layer_input"] = 256
    assert bytes_of(loaded(config, loading(HOPPER)), "per-layer embedding buffer") == 24 * MIB
