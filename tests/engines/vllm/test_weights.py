import json
from pathlib import Path

import pytest

from profiler.architecture import load_config, read_architecture
from profiler.core.units import GIB, MIB
from profiler.engines.vllm.weights import Loading, context_limits, layout_problem, stage_weights
from profiler.engines.vllm.weights.allocator import Allocator
from tests.support.models import LLAMA
from tests.support.shared import SHARED, needs_shared, published_rows

COUNTS = Path(__file__).parents[2] / "architecture" / "vllm_counts.jsonl"
CASES = [json.loads(line) for line in COUNTS.read_text().splitlines()]
CAPABILITIES = {"H100": 9.0, "A100": 8.0, "L40S": 8.9, "T4": 7.5, "RTX 4": 8.9, "RTX 5": 12.0}

LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
QWEN_7B = "Qwen/Qwen2.5-7B-Instruct"
MISTRAL_SMALL = "mistralai/Mistral-Small-3.1-24B-Instruct-2503"
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}


def loading(version="0.19.0", dtype="bfloat16", tp=1, pp=1, flag=None, gpu=9.0):
    return Loading(version, dtype, tp, pp, 1024, flag, gpu, on_cpu=False)


def read(model, overrides=None):
    return read_architecture(load_config(model) if isinstance(model, str) else model, overrides)


def first_stage(model, overrides=None, **how):
    return stage_weights(read(model, overrides), loading(**how))[0]


def term(stage, label):
    return next((term for term in stage.terms if term.label == label), None)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_bytes_and_length_equal_those_of_vllms_own_modules(case):
    architecture = read(case.get("config") or case["model"], {"quantization_config": None})
    assert case["counts"]
    for version, tp, pp, index, *counted in case["counts"]:
        on_cpu = Loading(version, "bfloat16", tp, pp, 1024, None, None, on_cpu=True)
        stage = stage_weights(architecture, on_cpu)[index]
        length = context_limits(architecture, version).default
        assert [stage.parameter_bytes, stage.buffer_bytes, length] == counted, (version, tp, pp)
        assert stage.uncertainty == 0


def test_llama_70b_on_four_ranks():
    stage = first_stage("meta-llama/Llama-3.1-70B-Instruct", tp=4)
    assert stage.parameter_bytes == 35_278_831_616
    assert sum(term.bytes for term in stage.terms) == stage.total_bytes
    assert term(stage, "attention").formula == "80 × (2,560×8,192 + 8,192×2,048) × 2 B"


@pytest.mark.parametrize(
    ("model", "overrides", "how", "logged_gib"),
    [  # "Model loading took", from llm-d-planner, Huzifa1/vllm-profiling and other public logs
        (LLAMA_8B, None, {}, 14.99),
        (LLAMA_8B, None, {"dtype": "float32"}, 29.98),
        (LLAMA_8B, None, {"flag": "fp8"}, 8.49),
        (LLAMA_8B, GPTQ, {"flag": "gptq_marlin"}, 5.38),
        (QWEN_7B, AWQ, {"version": "0.29.0", "dtype": "float16", "gpu": 7.5}, 5.29),
        ("meta-llama/Llama-2-7b-hf", None, {"version": "0.10.1.1", "flag": "bitsandbytes"}, 3.93),
        ("Qwen/Qwen3-8B", None, {"pp": 3}, 5.48),
        ("google/gemma-3-4b-it", None, {}, 8.58),
        ("deepseek-ai/DeepSeek-V2-Lite", None, {"version": "0.10.1.1"}, 29.30),
        ("deepseek-ai/DeepSeek-V2-Lite", None, {}, 29.43),
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", None, {"tp": 4}, 53.12),
        (MISTRAL_SMALL, None, {"tp": 4}, 11.86),
        ("openai/gpt-oss-20b", None, {"version": "0.12.0", "gpu": 12.0}, 13.72),
        ("openai/gpt-oss-20b", None, {"tp": 4}, 3.63),
    ],
)
def test_totals_round_to_what_real_gpus_logged(model, overrides, how, logged_gib):
    assert round(first_stage(model, overrides, **how).total_bytes / GIB, 2) == logged_gib


@needs_shared
def test_every_published_start_is_within_a_fifth_of_a_percent():
    errors, refused = {}, []
    architectures = {}
    for row in published_rows():
        request, logged = row["request"], row["observed"].get("weights_gib")
        settings, model = request.get("settings", {}), request["model"]
        if model not in architectures:
            architectures[model] = read(str(SHARED / "configs" / model))
        how = loading(
            request["engine_version"],
            settings.get("dtype", "bfloat16"),
            settings.get("tensor_parallel_size", 1),
            settings.get("pipeline_parallel_size", 1),
            settings.get("quantization"),
            next(value for name, value in CAPABILITIES.items() if name in request["gpu"]),
        )
        if layout_problem(architectures[model], how):
            refused.append(row["outcome"])
        elif logged:
            ours = stage_weights(architectures[model], how)[0].total_bytes / GIB
            errors[row["id"]] = (abs(ours - logged) - 0.005) / logged  # less the log's rounding
    assert len(errors) > 300
    assert set(refused) == {"invalid_settings"}
    assert {row: error for row, error in errors.items() if error > 0.002} == {}


def test_kv_heads_are_copied_once_each_rank_has_one():
    at_2, at_4 = (term(first_stage(LLAMA, tp=tp), "attention").bytes for tp in (2, 4))
    per_head = 3 * 256 * 64 * 2  # in three layers
    assert (at_2, at_4) == ((2 + 2 + 2) * per_head, (1 + 1 + 2) * per_head)


@pytest.mark.parametrize(("version", "sizes"), [("0.7.3", [10, 10, 12]), ("0.8.0", [11, 11, 10])])
def test_leftover_layers_go_where_the_release_puts_them(version, sizes):
    stages = stage_weights(read(LLAMA_8B), loading(version, pp=3))
    assert [len(stage.layers) for stage in stages] == sizes
    assert [i for stage in stages for i in stage.layers] == list(range(32))


def test_a_tied_embedding_is_on_the_first_and_the_last_stage():
    stages = stage_weights(read(LLAMA, {"tie_word_embeddings": True}), loading(pp=3))
    assert [bool(term(stage, "embedding")) for stage in stages] == [True, False, True]


def test_the_transformers_backend_has_no_rope_table():
    assert term(first_stage(LLAMA, version="0.34.0"), "RoPE table").bytes == 131072 * 64 * 2
    assert term(first_stage(LLAMA, version="0.35.0"), "RoPE table") is None


def test_marlin_widens_fp8_block_scales_on_a_gpu_without_fp8():
    ada, ampere = (term(first_stage("Qwen/Qwen3-8B-FP8", gpu=gpu), "MLP") for gpu in (8.9, 8.6))
    weights = 36 * 3 * 4096 * 12288
    assert ada.bytes == weights + weights // (128 * 128) * 4
    assert ampere.bytes == weights + weights // 128 * 2


def test_nvfp4_takes_four_and_a_half_bits():
    nvfp4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    assert term(first_stage(LLAMA_8B, nvfp4), "MLP").bytes == 32 * 3 * 4096 * 14336 * 4.5 / 8


def test_quantized_latent_attention_keeps_a_dequantized_copy():
    stage = first_stage("deepseek-ai/DeepSeek-V3", tp=8)
    assert term(stage, "dequantized MLA projections").bytes == 61 * 16 * 256 * 512 * 2


@pytest.mark.parametrize(
    ("model", "how", "warning"),
    [
        (LLAMA, {"flag": "torchao"}, "torchao is not modelled"),
        (LLAMA, {"flag": "bitsandbytes", "version": "0.35.0"}, "no bitsandbytes"),
        ("openai/gpt-oss-20b", {"gpu": None}, "Name the GPU"),
        (MISTRAL_SMALL, {"tp": 2}, "params.json"),
    ],
)
def test_an_assumption_is_named_and_adds_uncertainty(model, how, warning):
    stage = first_stage(model, **how)
    assert warning in stage.warnings[0]
    assert stage.uncertainty > 0


def test_an_unknown_architecture_is_uncertain():
    assert first_stage(LLAMA, {"model_type": "novel"}).uncertainty >= 0.1


@pytest.mark.parametrize(
    ("model", "overrides", "how", "problem"),
    [
        (LLAMA_8B, None, {"tp": 3}, "32 attention heads. Choose from 1, 2, 4, 8, 16,"),
        ("Qwen/Qwen3-14B", None, {"tp": 5}, "8 KV heads"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", None, {"tp": 5}, "vocabulary of 49,152"),
        (LLAMA, {"intermediate_size": 641}, {"tp": 2}, "MLP width"),
        ("nvidia/Nemotron-H-56B-Base-8K", None, {"tp": 16}, "8 groups"),
        (QWEN_7B, {"intermediate_size": 18816} | AWQ, {"tp": 2}, "groups of 128"),
        ("Qwen/Qwen3-30B-A3B", None, {"tp": 4, "flag": "fp8_per_block"}, "192 inputs"),
        (LLAMA, {"quantization_config": {"quant_method": "bitsandbytes"}}, {"tp": 2}, "already"),
        (LLAMA, None, {"pp": 4}, "3 layers"),
        (LLAMA, None, {"gpu": 7.5}, "Use float16"),
        ("google/gemma-2-9b", None, {"dtype": "float16"}, "refuses float16"),
        (LLAMA, AWQ, {"flag": "gptq"}, "quantized with awq"),
        (LLAMA, None, {"flag": "awq"}, "needs a checkpoint"),
        (LLAMA, AWQ, {"dtype": "float16", "gpu": 7.0}, "capability 7.5"),
        (LLAMA, {"model_type": "mpt"}, {"version": "0.35.0"}, "older release"),
    ],
)
def test_what_vllm_refuses_is_explained(model, overrides, how, problem):
    assert problem in layout_problem(read(model, overrides), loading(**how))


@pytest.mark.parametrize(
    ("model", "overrides", "how"),
    [
        (LLAMA_8B, None, {"tp": 16, "pp": 5}),
        (QWEN_7B, AWQ, {"tp": 4, "flag": "awq_marlin"}),
        (LLAMA, {"quantization_config": {"quant_algo": "NVFP4"}}, {"flag": "fp4"}),
        ("ibm-granite/granite-4.0-h-tiny", None, {"tp": 4}),
        ("openai/gpt-oss-120b", None, {"tp": 8}),
    ],
)
def test_what_vllm_accepts_has_no_problem(model, overrides, how):
    assert layout_problem(read(model, overrides), loading(**how)) is None


def test_context_limits_follow_the_release():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    qwen = read("Qwen/Qwen3-8B", {"rope_scaling": yarn})
    phi = read("microsoft/Phi-3.5-mini-instruct")
    assert context_limits(qwen, "0.29.0") == (131072, 131072)
    assert context_limits(qwen, "0.32.0") == (40960, 40960)
    assert context_limits(phi, "0.11.0") == (131072, 131072)
    assert context_limits(phi, "0.11.1") == (4096, 131072)


@pytest.mark.parametrize(
    ("sizes_mib", "splits", "rounding_mib"),
    [
        ([11], True, 1),  # a remainder of 1 MiB stays with its block
        ([10.5], True, 0),  # a larger one is split off
        ([6, 6, 7.5], True, 0.5),  # these share a segment of 20 MiB
        ([20.5], False, 1.5),
    ],
)
def test_the_allocator_rounds_as_pytorchs_does(sizes_mib, splits, rounding_mib):
    allocator = Allocator(splits_large_blocks=splits)
    for size in sizes_mib:
        allocator.allocate(int(size * MIB))
    assert allocator.rounding == rounding_mib * MIB


def test_freed_neighbours_merge():
    allocator = Allocator(splits_large_blocks=True)
    for block in [allocator.allocate(size * MIB) for size in (6, 6, 8)]:
        allocator.free(block)
    assert allocator.allocate(19 * MIB) == (20 * MIB, 0, MIB)
