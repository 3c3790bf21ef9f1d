import pytest

from profiler.architecture import load_config, read_architecture
from profiler.architecture.model import Quantization
from tests.support import families

FP8_KV = {"num_bits": 8, "type": "float", "dynamic": False}


def compressed(*groups, **keys):
    numbered = {f"group_{i}": group for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered} | keys


def group(bits, kind, targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"num_bits": bits, "type": kind} | weights}


def bits_by_layer(config, quantization):
    """Of the QKV, output, up and down projections."""
    layers = read_architecture(config | {"quantization_config": quantization}).layers
    return [[t.scheme.bits if t.scheme else 16 for t in x.tensors if t.modules] for x in layers]


@pytest.mark.parametrize(
    ("quantization", "summary"),
    [
        ({"quant_method": "fp8"}, Quantization("fp8", 8)),
        ({"quant_method": "mxfp8"}, Quantization("mxfp8", 8)),
        ({"quant_algo": "INT8_PB_WO"}, Quantization("modelopt_int8", 8)),
        (
            {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"},
            Quantization("modelopt_fp4", 4, "nvfp4"),
        ),
        ({"quant_method": "AWQ", "w_bit": 4}, Quantization("awq", 4)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, Quantization("gptq", 8)),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, Quantization("bitsandbytes", 8)),
        (
            compressed(group(8, "float"), kv_cache_scheme=FP8_KV),
            Quantization("compressed-tensors", 8, "fp8"),
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": FP8_KV},
            Quantization("modelopt_fp4", 4, "fp8_e4m3"),
        ),
        (
            {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}},
            Quantization("modelopt", 8),
        ),
    ],
)
def test_the_method_and_its_kv_dtype_are_read(llama, quantization, summary):
    assert read_architecture(llama | {"quantization_config": quantization}).quantization == summary


@pytest.mark.parametrize(
    ("entry", "first", "second"),
    [
        ("lm_head", [8, 8, 8, 8], [8, 8, 8, 8]),
        ("model.layers.0.mlp.down_proj", [8, 8, 8, 16], [8, 8, 8, 8]),
        ("language_model.model.layers.1.", [8, 8, 8, 8], [16, 16, 16, 16]),
        ("vision_model.model.layers.0.self_attn.q_proj", [8, 8, 8, 8], [8, 8, 8, 8]),
        ("self_attn", [16, 16, 8, 8], [16, 16, 8, 8]),
        ("gate", [8, 8, 8, 8], [8, 8, 8, 8]),
        ("model.layers.*.self_attn", [16, 16, 8, 8], [16, 16, 8, 8]),
        ("model.layers.1.mlp*", [8, 8, 8, 8], [8, 8, 16, 16]),
        ("re:.*o_proj$", [8, 16, 8, 8], [8, 16, 8, 8]),
        (r"re:model\.layers\.0\..*", [16, 16, 16, 16], [8, 8, 8, 8]),
    ],
)
def test_an_ignore_list_keeps_its_modules_unquantized(llama, entry, first, second):
    assert bits_by_layer(llama, compressed(group(8, "int"), ignore=[entry]))[:2] == [first, second]


def test_a_named_group_wins_over_the_one_for_all_linear_layers(llama):
    mixed = compressed(group(8, "float"), group(4, "float", ["re:.*mlp.*"], group_size=16))
    assert bits_by_layer(llama, mixed)[0] == [8, 8, 4, 4]


def test_modelopt_can_choose_by_layer(llama):
    layers = {"model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4"}}
    layers["model.layers.0.self_attn.o_proj"] = {"quant_algo": "FP8"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert bits_by_layer(llama, mixed)[:2] == [[16, 8, 4, 16], [16, 16, 16, 16]]


def test_gptq_skips_what_its_dynamic_rules_exclude(llama):
    gptq = {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}}
    assert bits_by_layer(llama, gptq)[0] == [16, 16, 4, 4]


def in_layer_3(algorithm, *modules):
    return {f"language_model.model.layers.3.{name}": {"quant_algo": algorithm} for name in modules}


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "weight_block_size": [128, 128], "store_dtype": "mxfp4"},
        {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": in_layer_3("MXFP8", "self_attn.q_proj", "self_attn.o_proj")
            | in_layer_3("MXFP8", "block_sparse_moe.shared_experts")
            | in_layer_3("NVFP4", "block_sparse_moe.experts.7.w3", "block_sparse_moe.experts.7.w2"),
        },
    ],
)
def test_routed_experts_may_have_fewer_bits_than_the_rest(quantization):
    assert bits_by_layer(families.MINIMAX_M3, quantization)[3] == [8, 8, 8, 8, 4, 4]


def test_gemma4s_experts_are_not_inside_its_mlp():
    quantization = {"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.0.mlp*"]}
    layers = bits_by_layer(load_config("google/gemma-4-26B-A4B"), quantization)
    assert layers[:2] == [[4, 4, 16, 16, 4, 4], [4] * 6]
