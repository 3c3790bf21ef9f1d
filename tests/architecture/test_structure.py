import json
from dataclasses import replace

import pytest

from profiler.architecture import load_config, read_architecture
from profiler.architecture.config import shipped_models
from profiler.architecture.model import Attention, DenseMlp, LatentAttention, Moe, StateSpace
from profiler.core.errors import NotModelledError
from tests.support import families
from tests.support.shared import SHARED, needs_shared


def shipped(model):
    return read_architecture(load_config(model))


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248),
        ("meta-llama/Llama-3.3-70B-Instruct", 70_553_706_496),
        ("meta-llama/Llama-3.1-405B", 405_853_388_800),
        ("meta-llama/Llama-3.2-1B", 1_235_814_400),
        ("meta-llama/Llama-2-70b-hf", 68_976_648_192),
        ("meta-llama/Meta-Llama-3-8B", 8_030_261_248),
        ("meta-llama/Meta-Llama-3-70B", 70_553_706_496),
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", 108_641_793_536),
        ("TinyLlama/TinyLlama-1.1B-Chat-v1.0", 1_100_048_384),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", 361_821_120),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1_711_376_384),
        ("Qwen/Qwen2.5-1.5B-Instruct", 1_543_714_304),
        ("Qwen/Qwen2.5-3B-Instruct", 3_085_938_688),
        ("Qwen/Qwen2.5-32B-Instruct", 32_763_876_352),
        ("Qwen/Qwen2.5-72B-Instruct", 72_706_203_648),
        ("Qwen/Qwen2.5-VL-7B-Instruct", 8_292_166_656),
        ("Qwen/Qwen3-1.7B", 1_720_574_976),
        ("Qwen/Qwen3-4B", 4_022_468_096),
        ("Qwen/Qwen3-235B-A22B", 235_093_634_560),
        ("mistralai/Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("mistralai/Mixtral-8x7B-v0.1", 46_702_792_704),
        ("mistralai/Mistral-Small-3.1-24B-Instruct-2503", 24_011_361_280),
        ("google/gemma-3-4b-it", 4_300_079_472),
        ("google/gemma-3-27b-it", 27_432_406_640),
        ("deepseek-ai/DeepSeek-V2-Lite", 15_706_484_224),
        ("openai/gpt-oss-20b", 20_914_757_184),
        ("microsoft/Phi-3-mini-4k-instruct", 3_821_079_552),
        ("microsoft/Phi-3.5-mini-instruct", 3_821_079_552),
        ("microsoft/Phi-4-mini-instruct", 3_836_021_760),
        ("ibm-granite/granite-4.0-h-tiny", 6_939_037_248),
        ("tiiuae/falcon-7b", 6_921_720_704),
        ("facebook/opt-125m", 125_239_296),
        ("gpt2", 124_439_808),
    ],
)
def test_parameter_counts_are_the_published_ones(model, parameters):
    assert shipped(model).parameter_count == parameters


def test_every_shipped_model_is_a_known_family():
    models = shipped_models()
    assert len(models) > 100
    assert [model for model in models if not shipped(model).is_exact] == []


@pytest.mark.parametrize("base", ["google/gemma-2-2b", "google/gemma-2-9b"])
def test_gemma2_is_float32_only_before_tuning(base):
    assert (shipped(base).dtype, shipped(f"{base}-it").dtype) == ("float32", "bfloat16")


def test_gemma3_takes_its_missing_keys_from_the_class_defaults():
    gemma = shipped("google/gemma-3-27b-it")
    assert (gemma.vocab_size, gemma.max_model_len, gemma.tied_embeddings) == (262208, 131072, True)
    assert [layer.mixer.window for layer in gemma.layers[:7]] == [*[1024] * 5, None, 1024]
    assert (gemma.vision.patches_per_item, gemma.vision.tokens_per_item) == (4096, 256)


def test_gemma4_has_wider_and_fewer_heads_in_its_global_layers():
    layers = shipped("google/gemma-4-26B-A4B").layers
    assert layers[0].mixer == Attention(16, 8, 256, 256, window=1024)
    assert layers[5].mixer == Attention(16, 2, 512, 512)
    assert layers[0].mlp == Moe(128, 8, 704, shared_width=2112)


def test_layers_that_share_a_cache_are_the_last_ones(llama):
    gemma = read_architecture(llama | {"model_type": "gemma4_text", "num_kv_shared_layers": 1})
    assert [layer.mixer.shares_kv for layer in gemma.layers] == [False, False, False, True]


def test_llama4_has_chunks_in_three_layers_of_four():
    layers = shipped("meta-llama/Llama-4-Scout-17B-16E-Instruct").layers
    assert [layer.mixer.chunk for layer in layers[:5]] == [8192, 8192, 8192, None, 8192]


def test_deepseek_has_latent_attention_and_starts_dense():
    layers = shipped("deepseek-ai/DeepSeek-R1").layers
    assert layers[0].mixer == LatentAttention(128, 512, 64, 128, 128)
    assert (layers[2].mlp, layers[3].mlp) == (DenseMlp(18432, True), Moe(256, 8, 2048, 2048))


def test_sparse_attention_has_an_indexer():
    config = load_config("deepseek-ai/DeepSeek-V3") | {"model_type": "deepseek_v32"}
    assert read_architecture(config).layers[0].mixer.indexer_head_size == 128


@pytest.mark.parametrize(
    ("stated", "indexers"),
    [
        ({"index_topk_freq": 1}, "111111"),
        ({}, "111000"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": 1}, "101010"),
        ({"index_topk_pattern": "FSSF"}, "100111"),
        ({"indexer_types": ["full", "shared", "shared"] * 2}, "100100"),
    ],
)
def test_layers_that_share_an_indexer_have_none(stated, indexers):
    glm = read_architecture(load_config("zai-org/GLM-5.2-FP8"), {"num_hidden_layers": 6} | stated)
    assert "".join("01"[bool(each.mixer.indexer_head_size)] for each in glm.layers) == indexers
    assert {layer.mixer.selected_tokens for layer in glm.layers} == {2048}


def test_mimo_has_more_kv_heads_in_its_windows():
    layers = shipped("XiaomiMiMo/MiMo-V2-Flash").layers
    assert (layers[0].mixer, layers[0].mlp) == (Attention(64, 4, 192, 128), DenseMlp(16384, True))
    assert layers[1].mixer == Attention(64, 8, 192, 128, window=128)
    assert layers[1].mlp == Moe(256, 8, 2048, 0)


@pytest.mark.parametrize(
    "change", [{}, {"layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 2}]
)
def test_minimax_m3_has_an_indexer_in_its_sparse_layers(change):
    overrides = {"text_config": change | ({"sparse_attention_config": None} if change else {})}
    layers = read_architecture(families.MINIMAX_M3, overrides).layers
    assert [layer.mixer.indexer_head_size for layer in layers] == [None] * 3 + [128] * 2
    assert (layers[0].mlp, layers[3].mlp) == (DenseMlp(12288, True), Moe(128, 4, 3072, 3072))


@pytest.mark.parametrize(
    ("model", "kind", "conv_shape", "state_shape", "dtype"),
    [  # vLLM 0.35's shapes at TP=2
        ("Qwen/Qwen3.5-27B", "gated_delta", 3 * 5120, 24 * 128 * 128, "float32"),
        ("ibm-granite/granite-4.0-h-tiny", "mamba2", 3 * 1792, 24 * 64 * 128, None),
        ("nvidia/Nemotron-H-56B-Base-8K", "mamba2", 3 * 10240, 128 * 64 * 256, "float32"),
    ],
)
def test_states_are_shaped_as_in_vllm(model, kind, conv_shape, state_shape, dtype):
    mixer = shipped(model).layers[0].mixer
    assert (mixer.kind, mixer.state_dtype) == (kind, dtype)
    assert (mixer.conv_elements(2), mixer.state_elements(2)) == (conv_shape, state_shape)


def test_a_nemotron_layer_is_a_mixer_or_an_mlp():
    layers = shipped("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16").layers
    assert (type(layers[0].mixer), layers[0].mlp) == (StateSpace, None)
    assert (layers[1].mixer, layers[1].mlp) == (None, Moe(128, 6, 1856, 3712, gated=False))


def test_mamba1_has_its_published_size():
    config = {"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "state_size": 16}
    mamba = read_architecture(config | {"vocab_size": 50280})
    assert mamba.parameter_count == 129_135_360
    assert mamba.layers[0].mixer.state_elements(1) == 1536 * 16


def test_jamba_has_its_published_size(llama):
    jamba = llama | {"model_type": "jamba", "vocab_size": 65536, "hidden_size": 4096}
    jamba |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    jamba |= {"num_key_value_heads": 8, "mamba_d_state": 16, "mamba_dt_rank": 256}
    jamba |= {"attn_layer_offset": 4, "attn_layer_period": 8}
    jamba |= {"expert_layer_offset": 1, "expert_layer_period": 2}
    assert read_architecture(jamba).parameter_count == 51_570_323_328


def test_mpt_has_its_published_size():
    mpt = {"model_type": "mpt", "d_model": 4096, "n_layers": 32, "n_heads": 32, "vocab_size": 50432}
    assert read_architecture(mpt).parameter_count == 6_649_286_656


def test_qwen_slides_only_when_asked_and_only_in_deep_layers(llama):
    qwen = llama | {"model_type": "qwen2", "sliding_window": 512, "max_window_layers": 3}
    windows = [
        [layer.mixer.window for layer in read_architecture(qwen, change).layers]
        for change in ({}, {"use_sliding_window": True})
    ]
    assert windows == [[None] * 4, [None, None, None, 512]]


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        (None, 4096),
        ({"type": "linear", "factor": 4.0}, 16384),
        ({"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 1024}, 8192),
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_scaling_stretches_the_context(llama, key, scaling, length):
    assert read_architecture(llama, {key: scaling}).max_model_len == length


def test_an_override_updates_a_sub_config_and_leaves_the_original_alone():
    config = load_config("google/gemma-3-4b-it")
    short = read_architecture(config, {"text_config": {"num_hidden_layers": 2}})
    assert (len(short.layers), short.hidden_size) == (2, 2560)
    assert len(read_architecture(config).layers) == 34


@pytest.mark.parametrize(
    ("outer", "inner", "is_tied"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_a_head_is_tied_only_if_both_levels_of_the_config_say_so(outer, inner, is_tied):
    overrides = {"tie_word_embeddings": outer, "text_config": {"tie_word_embeddings": inner}}
    assert read_architecture(load_config("Qwen/Qwen3.5-27B"), overrides).tied_embeddings == is_tied


def test_an_unknown_decoder_is_read_generically_and_named(llama):
    novel = read_architecture(llama | {"architectures": ["NovelForCausalLM"], "model_type": "x"})
    assert novel.parameter_count == read_architecture(llama).parameter_count
    assert not novel.is_exact
    assert "NovelForCausalLM" in novel.warnings[0]


@pytest.mark.parametrize(
    ("towers", "warning"),
    [
        ({}, "Only the language model"),
        ({"vision_config": {"width": 5}}, "it is not counted"),
        ({"audio_config": {"width": 5}}, "audio tower"),
    ],
)
def test_what_is_not_counted_of_a_multimodal_model_is_named(llama, towers, warning):
    config = {"architectures": ["NovelForConditionalGeneration"], "model_type": "novel"}
    novel = read_architecture(config | {"text_config": llama} | towers)
    assert not novel.is_exact
    assert any(warning in text for text in novel.warnings)


def test_equal_configs_give_one_cache_key(llama):
    first, same = read_architecture(llama), read_architecture(dict(llama))
    other = read_architecture(llama | {"sliding_window": 64})
    assert len({first, same, other}) == 2


@needs_shared
def test_every_published_config_is_known_and_agrees_with_the_shipped_figures():
    files = sorted((SHARED / "configs").glob("*.json"))
    read = {f.stem.replace("--", "/"): read_architecture(json.loads(f.read_text())) for f in files}
    assert [model for model, found in read.items() if not found.is_exact] == []
    both = set(read) & set(shipped_models())
    assert len(both) >= 40
    # Some copies lack Llama 3.1's rope scaling, which changes neither the length nor the table.
    found = {model: replace(read[model], context=shipped(model).context) for model in both}
    assert [model for model in both if found[model] != shipped(model)] == []


@needs_shared
def test_recent_configs_are_known_and_agree_with_the_shipped_figures():
    unsupported = []
    for file in sorted((SHARED / "field" / "configs").glob("*.json")):
        model = file.stem.replace("--", "/")
        try:
            found = read_architecture(json.loads(file.read_text()))
        except NotModelledError:
            unsupported.append(model)
            continue
        assert found.is_exact, model
        assert model not in shipped_models() or found == shipped(model), model
    assert unsupported == ["deepseek-ai/DeepSeek-V4-Flash-0731"]
