"""Transformers on a GPU, end to end: the real command, with a stand-in child and GPUs."""

import csv
import io
import sys

import pytest

from tests.support import transformers_stand_in as child

ENGINE = {"name": "transformers", "command": [sys.executable, "-S", child.__file__]}


@pytest.mark.slow
def test_the_graphs_cost_is_the_same_by_all_three_methods(gpu_workspace):
    gpu_workspace.scenario(
        engine=ENGINE,
        settings={"load_format": "dummy", "max_num_seqs": 8, "cudagraph_capture_sizes": [1, 8]},
        sweep={"cudagraph_mode": ["NONE", "FULL_DECODE_ONLY"]},
    )
    off, on = gpu_workspace.run()
    assert (off["warnings"], on["warnings"]) == ([], [])
    assert on["observed"]["device_peak_bytes"] == child.WEIGHTS + child.CACHE + child.GRAPHS
    report = gpu_workspace.kvscope("report", "out", "--format", "csv").stdout
    _, row = csv.DictReader(io.StringIO(report))
    methods = ("engine", "sampled", "difference")
    assert [int(row[f"graph_{method}_bytes"]) for method in methods] == [child.GRAPHS] * 3


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"tensor_parallel_size": 2}, {"kv_cache_dtype": "fp8"}])
def test_a_setting_that_it_lacks_is_refused_by_name(gpu_workspace, setting):
    gpu_workspace.scenario(engine=ENGINE, settings=setting)
    refusal = gpu_workspace.kvscope("run", "scenario.yaml", status=2).stderr
    assert f"nothing like {next(iter(setting))}" in refusal
