"""NVML and graph capture on a real card. It downloads nothing, and needs no vLLM."""

import subprocess

import pytest

from profiler.core.record import Record
from profiler.reporting.graph_overhead import graph_overheads
from tests.support.cli import Workspace
from tests.support.models import LLAMA
from tests.support.torch import PYTHON

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MIB = 2**20
# Large enough for the weights and the cache to stand out in what NVML reads.
MODEL = LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 32_000,
}


@pytest.fixture(scope="module")
def sweep(devices, tmp_path_factory):
    if subprocess.run([PYTHON, "-c", "import transformers"], capture_output=True).returncode:
        pytest.skip(f"{PYTHON} has no transformers; set KVSCOPE_TEST_TORCH_PYTHON")
    env = {"CUDA_VISIBLE_DEVICES": devices[0].visible_as, "HF_HUB_OFFLINE": "1"}
    workspace = Workspace(tmp_path_factory.mktemp("gpu"), env)
    workspace.scenario(
        MODEL,
        engine={"name": "transformers", "command": [PYTHON]},
        settings={
            "load_format": "dummy",
            "dtype": "float16",
            "max_num_seqs": 8,
            "max_model_len": 1024,
            "cudagraph_capture_sizes": [1, 2, 4, 8],
        },
        sweep={"cudagraph_mode": ["NONE", "FULL_DECODE_ONLY"]},
    )
    return workspace.run()


def test_the_tensors_are_as_predicted(sweep):
    for record in sweep:
        assert (record["outcome"], record["warnings"]) == ("ok", [])
        assert record["observed"]["kv_cache_bytes"] == record["predicted"]["kv_cache_bytes"]
        for name in ("weights_bytes", "activation_bytes"):
            low, high = record["prediction"]["interval"][name]
            assert low <= record["observed"][name] <= high


def test_nvml_sees_what_torch_holds(sweep):
    for record in sweep:
        observed = record["observed"]
        assert record["sources"]["device_peak_bytes"] == "nvml"
        held = observed["weights_bytes"] + observed["kv_cache_bytes"]
        assert held < observed["device_peak_bytes"] < 2 * held + 1024 * MIB


def test_nvml_sees_the_graphs_that_the_engine_reports(sweep):
    _, graphs = graph_overheads([Record.model_validate(record) for record in sweep])
    assert graphs.engine_bytes > 0
    assert graphs.sampled_bytes == pytest.approx(graphs.engine_bytes, rel=0.25, abs=32 * MIB)
    assert graphs.difference_bytes > 0
