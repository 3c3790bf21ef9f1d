"""What vLLM chooses by itself on a GPU, and what its log says of that."""

import pytest

from profiler import api
from profiler.engines.vllm.log import VllmLogParser

MODEL = "Qwen/Qwen3-4B"
KERNELS_OFF = "FlashInfer kernels are disabled: flashinfer-cubin is not installed and nvcc"
FALLBACK = (
    "FlashInfer top-p/top-k sampling unavailable: FlashInfer kernels are disabled; falling back."
)
SWITCHED_OFF = "FlashInfer top-p/top-k sampling disabled via VLLM_USE_FLASHINFER_SAMPLER=0."


@pytest.mark.parametrize(
    ("version", "settings", "sizes"),
    [
        ("0.29.0", {"max_num_seqs": 10}, [1, 2, 4, 8, 16]),
        ("0.31.0", {"max_num_seqs": 10}, [1, 2, 4, 8, 10, 16]),
        ("0.35.0", {"max_num_seqs": 10, "max_cudagraph_capture_size": 16}, [1, 2, 4, 8, 16]),
        ("0.20.0", {"max_num_seqs": 16, "max_num_batched_tokens": 20}, [1, 2, 4, 8, 16]),
        ("0.21.0", {"max_num_seqs": 16, "max_num_batched_tokens": 20}, [1, 2, 4, 8, 16, 20]),
    ],
)
def test_a_batch_limit_off_the_grid_is_captured_by_later_releases(version, settings, sizes):
    prediction = api.predict(MODEL, "h100", engine_version=version, **settings)
    assert list(prediction.settings["cudagraph_capture_sizes"]) == sizes


@pytest.mark.parametrize(
    ("gpu", "settings", "warns"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", {"max_num_seqs": 64}, True),
        (
            "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
            {"max_num_seqs": 64, "max_num_batched_tokens": 2048},
            False,
        ),
        ("a100-40gb", {}, False),
    ],
)
def test_the_default_batch_limits_of_a_mig_instance_are_uncertain(gpu, settings, warns):
    prediction = api.predict(MODEL, gpu, gpu_total_bytes=39 * 2**30, **settings)
    assert any("whole card's memory" in each for each in prediction.warnings) == warns


def read(*messages):
    parser = VllmLogParser()
    for message in messages:
        parser.feed(f"(EngineCore pid=7) WARNING 01-01 00:00:00 [flashinfer.py:1] {message}")
    return parser.readings()


def test_a_start_without_flashinfer_says_so_once():
    readings = read(KERNELS_OFF, KERNELS_OFF, FALLBACK)
    assert readings.env == {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    (warning,) = readings.warnings
    assert "without FlashInfer" in warning


def test_a_sampler_that_was_switched_off_is_noted_without_a_warning():
    readings = read(SWITCHED_OFF)
    assert (readings.env, readings.warnings) == ({"VLLM_USE_FLASHINFER_SAMPLER": "0"}, [])
