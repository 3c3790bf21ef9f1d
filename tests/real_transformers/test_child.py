"""Real Transformers on the CPU against the arithmetic. The first test to run installs it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from profiler import api
from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.spec import EngineSpec
from profiler.engines.transformers.launch import CHILD
from profiler.engines.transformers.memory_model import CHECKED_FAMILIES
from tests.support.models import tiny_config

pytestmark = pytest.mark.slow

BATCH, PROMPT, DECODE = 4, 21, 2
QUANTIZATIONS = {"int8": "bitsandbytes-8bit", "nf4": "bitsandbytes", "fp4": "bitsandbytes-fp4"}


@pytest.fixture(scope="module")
def child():
    engine = choose_engine(EngineSpec(name="transformers"), "cpu")
    ensure_installed(engine, lambda _: None)
    command = [engine.command[0], Path(__file__).with_name("measure_many.py")]
    env = os.environ | {"PYTHONPATH": str(CHILD.parent), "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


@pytest.fixture
def measure(child, tmp_path):
    def call(family, *flags):
        (tmp_path / "config.json").write_text(json.dumps(tiny_config(family)))
        shape = f"--batch={BATCH} --prompt={PROMPT} --decode={DECODE} --device=cpu --dtype=float32"
        job = [str(tmp_path), "--dummy", *shape.split(), *flags]
        print(json.dumps(job), file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())

    return call


def assert_as_predicted(answer, folder, **settings):
    settings |= {"max_num_seqs": BATCH, "max_model_len": PROMPT + DECODE, "dtype": "float32"}
    prediction = api.predict(folder, "cpu", engine="transformers", **settings)
    assert answer.get("error") is None
    for name in ("parameter_bytes", "kv_cache_bytes"):
        assert getattr(prediction.ranks[0], name) == answer["figures"][name], name
    low, high = prediction.interval["weights_bytes"]
    assert low <= answer["figures"]["weights_bytes"] <= high


@pytest.mark.parametrize("family", sorted(CHECKED_FAMILIES))
def test_parameters_and_cache_are_exact(measure, tmp_path, family):
    assert_as_predicted(measure(family), tmp_path)


@pytest.mark.parametrize("bits", QUANTIZATIONS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "phi3"])
def test_and_so_they_are_with_bitsandbytes(measure, tmp_path, family, bits):
    answer = measure(family, f"--quantization={bits}")
    assert_as_predicted(answer, tmp_path, quantization=QUANTIZATIONS[bits])


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_a_decode_step_over_a_static_cache_does_nothing_that_a_capture_forbids(measure, family):
    answer = measure(family, "--device=cuda", "--capture", "1", "4")
    assert (answer.get("error"), answer.get("no_graphs")) == (None, None)
    assert answer["figures"]["cuda_graph_bytes"] == 2 * 1000  # the stand-in's size for each


def test_running_out_in_a_capture_is_a_failure_of_that_phase(measure):
    answer = measure("llama", "--device=cuda", "--capture", "1", "2", "3", "4")
    assert (answer["phase"], answer["is_shortage"]) == ("graph_capture", True)
