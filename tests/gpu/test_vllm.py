"""Real vLLM on a real card. It must be at hand, as it is after any `kvscope run` there."""

import pytest

from profiler.capture.devices import find_machine, nvml_problem
from profiler.capture.install import choose_engine
from profiler.core.record import Record
from profiler.core.spec import EngineSpec
from profiler.reporting.graph_overhead import graph_overheads
from tests.support.cli import Workspace
from tests.support.models import QWEN3

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MIB = 2**20


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    if nvml_problem() or not (devices := find_machine().devices):
        pytest.skip("there is no NVIDIA GPU")
    if not choose_engine(EngineSpec(), "cuda").ready:
        pytest.skip("vLLM is not installed; `kvscope run` on a scenario installs it")
    workspace = Workspace(
        tmp_path_factory.mktemp("gpu"), {"CUDA_VISIBLE_DEVICES": devices[0].visible_as}
    )
    workspace.scenario(
        QWEN3 | {"num_hidden_layers": 24},
        engine="vllm",
        settings={"load_format": "dummy", "max_model_len": 4096, "gpu_memory_utilization": 0.6},
        sweep={"cudagraph_mode": ["NONE", "FULL_AND_PIECEWISE"]},
        workload={"concurrency": 4, "prompt_tokens": 100, "output_tokens": 512},
        compile_cache="cold",
    )
    return workspace.run()


def test_the_witnesses_agree(sweep):
    for record in sweep:
        warnings = [each for each in record["warnings"] if "without FlashInfer" not in each]
        assert (record["outcome"], warnings) == ("ok", [])
        assert record["sources"]["activation_bytes"] == "probe"
        pool = record["observed"]["kv_cache_bytes"]
        assert record["witnesses"]["nvml"]["kv_cache_bytes"] == pytest.approx(pool, rel=0.05)


def test_the_prediction_holds(sweep):
    for record in sweep:
        observed, predicted = record["observed"], record["predicted"]
        assert observed["kv_bytes_per_token"] == predicted["kv_bytes_per_token"]
        # A request that runs ahead ends before the others have taken their last block.
        used, in_step = (each["kv_cache_used_peak_bytes"] for each in (observed, predicted))
        assert 0.95 * in_step <= used <= in_step
        low, high = record["prediction"]["interval"]["kv_cache_tokens"]
        assert low <= observed["kv_cache_tokens"] <= high


def test_nvml_sees_the_graphs_that_the_engine_reports(sweep):
    _, graphs = graph_overheads([Record.model_validate(record) for record in sweep])
    assert graphs.sampled_bytes == pytest.approx(graphs.engine_bytes, rel=0.25, abs=64 * MIB)
    assert graphs.difference_bytes > 0
