import copy
import random

import pytest

from profiler.architecture import load_config, read_architecture
from profiler.core.errors import InputError, NotModelledError
from profiler.engines.vllm.weights import Loading, layout_problem, stage_weights
from tests.support import families


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", None),
        ("hidden_size", "256"),
        ("hidden_size", 0),
        ("hidden_size", True),
        ("hidden_size", 2.5),
        ("hidden_size", float("nan")),
        ("vocab_size", -1),
        ("vocab_size", 10**400),
        ("num_hidden_layers", 10**9),
        ("num_key_value_heads", 3),
        ("num_attention_heads", 512),
        ("intermediate_size", [768]),
        ("max_position_embeddings", 0),
        ("tie_word_embeddings", "no"),
        ("layer_types", ["full_attention"]),
        ("layer_types", ["mamba"] * 4),
        ("rope_scaling", "yarn"),
        ("rope_scaling", {"type": "linear", "factor": float("inf")}),
        ("architectures", "LlamaForCausalLM"),
        ("torch_dtype", "int3"),
        ("quantization_config", "awq"),
        ("quantization_config", {"quant_method": "aqlm"}),
        ("quantization_config", {"quant_method": "fp8", "weight_block_size": [0, 128]}),
        ("quantization_config", {"quant_method": "fp8", "ignore": ["re:("]}),
        ("quantization_config", {"quant_method": "fp8", "ignore": ["re:(.*)*x"]}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_value_gives_an_error_that_names_its_key(llama, key, value):
    with pytest.raises(InputError, match=key):
        read_architecture(llama | {key: value})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["BertForMaskedLM"], "model_type": "bert"}, "not a decoder"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a decoder"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "novel", "mamba_d_state": 16}, "mamba_d_state"),
        ({"architectures": None, "model_type": None}, "neither"),
    ],
)
def test_a_model_that_is_not_a_plain_decoder_is_refused(llama, change, reason):
    with pytest.raises(InputError, match=reason):
        read_architecture(llama | change)


@pytest.mark.parametrize(
    "change",
    [
        {"num_attention_heads": [4, 4, 8, 8]},
        {"hidden_size": None},
        {"compress_ratios": [0, 4, 128, 4]},
        {"sparse_attention_config": {"sparse_block_size": 128}},
        {"layer_types": ["indexed_attention"] * 4},
        {"architectures": ["Novel_VL_V2"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_unknown_architecture_is_called_unsupported_and_not_faulty(llama, change):
    novel = llama | {"architectures": ["NovelForCausalLM"], "model_type": "novel"}
    with pytest.raises(NotModelledError, match=r"architecture Novel\w+ is not supported") as raised:
        read_architecture(novel | change)
    assert "Correct" not in str(raised.value)


def test_an_error_in_a_sub_config_names_its_path():
    config = load_config("google/gemma-3-4b-it")
    with pytest.raises(InputError, match=r"'vision_config\.patch_size'"):
        read_architecture(config, {"vision_config": {"patch_size": 0}})


def places(mapping):
    for key, value in mapping.items():
        yield mapping, key
        if isinstance(value, dict):
            yield from places(value)


@pytest.mark.parametrize(
    "model",
    [
        "google/gemma-4-26B-A4B",
        "meta-llama/Llama-4-Scout-17B-16E-Instruct",
        "deepseek-ai/DeepSeek-V3",
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "Qwen/Qwen3.5-35B-A3B",
        "openai/gpt-oss-20b",
        "zai-org/GLM-5.2-FP8",
        "XiaomiMiMo/MiMo-V2-Flash",
        *(name for name in vars(families) if name.isupper()),
    ],
)
def test_a_damaged_config_gives_a_figure_or_a_message(model):
    rng, original, refused = (
        random.Random(model),
        getattr(families, model, None) or load_config(model),
        0,
    )
    loading = Loading("0.19.0", "bfloat16", 2, 1, 1024, None, 9.0, on_cpu=False)
    for _ in range(30):
        config = copy.deepcopy(original)
        mapping, key = rng.choice(list(places(config)))
        mapping[key] = rng.choice([None, 0, 1, -1, 3, 0.5, 2**24, "", "x", [], [1], {}, True])
        try:
            architecture = read_architecture(config)
        except InputError:
            refused += 1
            continue
        if layout_problem(architecture, loading) is None:
            assert stage_weights(architecture, loading)[0].parameter_bytes > 0
    assert refused
