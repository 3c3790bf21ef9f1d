"""The examples, the schema and the reference page agree with the loader."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from profiler.core.settings import ALIASES, GRAPH_MODES, KV_CACHE_DTYPES
from profiler.scenario import examples, scenario_schema
from profiler.scenario.cluster_options import Kubernetes, Slurm
from profiler.scenario.model import AXES, TOP_LEVEL

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "scenarios.md").read_text(encoding="utf-8")
PAGE_EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
RUN_COUNTS = {
    "bench-serve": 1,
    "gpt2-precision": 4,
    "gpu-batch": 6,
    "gpu-calibrate": 13,
    "gpu-cluster": 2,
    "gpu-context": 4,
    "gpu-drafter": 3,
    "gpu-graphs": 8,
    "gpu-moe": 3,
    "gpu-nightly": 2,
    "gpu-tgi": 4,
    "guidellm": 1,
    "load-ramp": 2,
    "quickstart": 8,
    "upgrade": 4,
}


@pytest.fixture(scope="module")
def schema_errors():
    validator = Draft7Validator(scenario_schema())
    return lambda text: [e.message for e in validator.iter_errors(YAML(typ="safe").load(text))]


def test_the_published_schema_is_current():
    """To renew the file, write `json.dumps(scenario_schema(), indent=2)` to it."""
    assert json.loads((DOCS / "scenario.schema.json").read_text()) == scenario_schema()


def test_the_schema_offers_values_for_completion():
    assert {"enum": list(GRAPH_MODES)} in scenario_schema()["definitions"]["cudagraph_mode"][
        "anyOf"
    ]


@pytest.mark.parametrize("name", examples())
def test_a_shipped_example(load, schema_errors, name):
    scenario = load(examples()[name], model=None)
    assert (len(scenario.runs), scenario.notes) == (RUN_COUNTS[name], ())
    assert schema_errors(examples()[name]) == []


def test_examples_are_found_in_a_checkout_and_in_a_wheel(tmp_path, monkeypatch):
    assert list(examples()) == list(RUN_COUNTS)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/one.yaml").write_text("model: a/b")
    monkeypatch.setattr("profiler.scenario.load.__file__", str(tmp_path / "load.py"))
    assert examples() == {"one": "model: a/b"}


@pytest.mark.parametrize("text", PAGE_EXAMPLES, ids=range(len(PAGE_EXAMPLES)))
def test_an_example_on_the_page(load, schema_errors, text):
    promised = re.search(r"# (\d+) runs", text)
    assert len(load(text, model=None).runs) == (int(promised[1]) if promised else 1)
    assert schema_errors(text) == []


def test_the_page_names_every_key_and_value():
    names = [*TOP_LEVEL, *AXES, *ALIASES, *GRAPH_MODES, *KV_CACHE_DTYPES]
    assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_errors_on_the_page_are_real(refusal):
    message = refusal("max_model_len: 4\nsweep:\n  batch_size: 1\n  max-num-seqs: 2")
    assert message.replace("s.yaml", "sweep.yaml") in PAGE


@pytest.mark.parametrize(
    "text",
    [
        "settings: {max-model-len: 32k, batch_size: 4, gpu_memory_utilization: 90%}",
        "settings: {kv_cache_memory: 1GiB, dtype: BF16, enforce_eager: Yes, revision: 123}",
        "sweep: {cudagraph-mode: [off, false, Full-And-Piecewise, null], tp: 2}",
        "sweep: {cudagraph_capture_sizes: [[1, 2], 4], engine_version: [0.20, 0.35.0]}",
        "engine: {name: vLLM, version: 0.20, command: vllm serve}\ncompile-cache: Warm",
        "engine: vllm\nextra-args: [--seed, 1]\nenv: {A: 1}\nx-anchors: [1]",
        "workload: {prompt-tokens: [1K, 8]}\ntimeouts: {startup: 10m}\ninclude: {batch-size: 2}",
        "slurm: {time: 30, account: 1234, setup: module load cuda}\nfind: batch_size",
        "kubernetes: {tolerations: {key: gpu, tolerationSeconds: 5}}\nthresholds: {kv-cache: 1%}",
    ],
)
def test_the_schema_accepts_ordinary_spellings(load, schema_errors, text):
    assert load(text).runs
    assert schema_errors(f"model: a/b\n{text}") == []


@pytest.mark.parametrize(
    "text",
    [
        "sweeps: {}",
        "settings: {max_len: 4}",
        "settings: {max-model-len: long}",
        "sweep: {dtype: [float8]}",
        "sweep: {tp: []}",
        "exclude: [{batch_size: 0}]",
        "workload: {concurrency: many}",
        "engine: sglang",
    ],
)
def test_the_schema_rejects_what_the_loader_rejects(refusal, schema_errors, text):
    assert refusal(text)
    assert schema_errors(f"model: a/b\n{text}")


def test_the_cluster_page_names_every_key():
    page = (DOCS / "cluster.md").read_text(encoding="utf-8")
    assert [
        name for name in Slurm.model_fields | Kubernetes.model_fields if f"`{name}`" not in page
    ] == []
