"""A failure carries the numbers of the engine's error message."""

import json

import pytest

from profiler.api import import_logs
from profiler.engines.transformers.readings import EventReader
from tests.support.logs import OUT_OF_MEMORY, text_of, tgi_log, vllm_opening

GIB = 2**30
PYTORCH = {
    "allocation_bytes": GIB,
    "device_total_bytes": int(21.98 * GIB),
    "device_free_bytes": GIB // 4,
}


@pytest.fixture
def failed(tmp_path):
    def call(lines):
        (tmp_path / "log").write_text(text_of(lines))
        return import_logs(tmp_path / "log")[0]

    return call


@pytest.mark.parametrize(
    ("message", "numbers"),
    [
        (OUT_OF_MEMORY, PYTORCH),
        (
            "ValueError: Free memory on device (18.5/22.0 GiB) on startup is less than desired GPU "
            "memory utilization (0.9, 19.75 GiB).",
            {
                "device_free_bytes": 18.5 * GIB,
                "device_total_bytes": 22 * GIB,
                "gpu_memory_utilization": 0.9,
                "budget_bytes": 19.75 * GIB,
            },
        ),
        (
            "ValueError: the models's max seq len (40960), (5.5 GiB KV cache is needed, which is "
            "larger than the available KV cache memory (-0.50 GiB).",
            {"max_model_len": 40960, "kv_needed_bytes": 5.5 * GIB, "kv_available_bytes": -GIB / 2},
        ),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", {"cause": "host_memory"}),
        ("AssertionError: Error in memory profiling.", {"cause": "memory_freed_during_profiling"}),
        ("RuntimeError: CUDA out of memory. Tried to allocate 1.2.3 GiB.", {}),
    ],
)
def test_vllms_messages(failed, message, numbers):
    assert failed([*vllm_opening(), message]).failure.model_dump(exclude_none=True) == numbers


def test_numbers_beyond_the_end_of_the_stored_reason_are_read(failed):
    record = failed([*vllm_opening(), OUT_OF_MEMORY.replace("Tried", "Padding. " * 80 + "Tried")])
    assert "Tried" not in record.reason
    assert record.failure.model_dump(exclude_none=True) == PYTORCH


def test_tgis_message(failed):
    error = "RuntimeError: Not enough memory to handle 4096 prefill tokens. You need to decrease "
    record = failed([*tgi_log()[:-2], error + "`--max-batch-prefill-tokens`"])
    assert record.failure.max_num_batched_tokens == 4096


def test_transformers_has_pytorchs_numbers():
    reader = EventReader()
    reader.feed("kvscope: " + json.dumps({"failure": "memory", "message": OUT_OF_MEMORY}))
    assert reader.readings.failure.details.model_dump(exclude_none=True) == PYTORCH
