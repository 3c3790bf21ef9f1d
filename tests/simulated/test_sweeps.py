"""`run --simulate` on vLLM's CUDA wheel, and the other commands on its results."""

import json
import shutil

import pytest

import profiler
from tests.support.cli import ROOT, Workspace, json_lines
from tests.support.workflows import run_steps

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SIMULATE = ("--simulate", "--gpu", "h100")
MEASURED = ROOT / "results" / "quickstart"
SETTINGS = {"max_model_len": 4096, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
SCENARIO = {"model": "Qwen/Qwen3-8B", "engine": "vllm", "workload": {"concurrency": 2}}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The weights alone are over a tenth of the GPU, so the second point has no pool."""
    workspace = Workspace(tmp_path_factory.mktemp("swept"), OFFLINE)
    sweep = {"gpu_memory_utilization": [0.3, 0.1]}
    workspace.scenario(**SCENARIO, settings=SETTINGS, sweep=sweep)
    workspace.first = workspace.kvscope("run", "scenario.yaml", "--out", "out", "--json", *SIMULATE)
    workspace.records = json_lines(workspace.first)
    return workspace


def test_a_sweep_imports_vllm_once_and_observes_nothing(swept):
    assert swept.first.stderr.count("Importing vLLM") == 1
    assert "the workloads are not run" in swept.first.stderr
    assert [each["outcome"] for each in swept.records] == ["ok", "no_memory_for_cache"]
    for record in swept.records:
        assert record["made_by"] == "simulation"
        assert not any([*record["observed"].values(), *record["ranks"], *record["sources"]])
        weights = record["simulated"]["weights_bytes"]
        assert weights == pytest.approx(record["predicted"]["weights_bytes"], rel=1e-3)
    assert swept.records[1]["diagnosis"]["remedies"]
    assert not swept.strays()


def test_a_second_run_reuses_the_results(swept):
    done = swept.kvscope("run", "scenario.yaml", "--out", "out", "--json", *SIMULATE)
    assert json_lines(done) == swept.records
    assert "Importing vLLM" not in done.stderr


@pytest.mark.parametrize("format_", ["table", "markdown", "html"])
def test_every_report_says_that_it_is_simulated(swept, format_):
    swept.kvscope("report", "out", "--format", format_, "--out", "report.txt")
    text = " ".join((swept.path / "report.txt").read_text().split())
    assert "These figures are simulated" in text
    assert "Observed against predicted</h2>" not in text


def test_the_frame_keeps_simulated_figures_apart(swept):
    frame = profiler.load_results(swept.out).set_index("id")
    assert frame.filter(regex="^(observed|error)_").isna().all(axis=None)
    started = swept.records[0]
    tokens = frame.loc[started["id"], "simulated_kv_cache_tokens"]
    assert tokens == started["simulated"]["kv_cache_tokens"]


def test_it_is_neither_calibrated_on_nor_compared_with_a_measurement(swept):
    refused = swept.kvscope("calibrate", "out", "--out", "calibration.json", status=2).stderr
    assert "it was simulated" in refused
    refused = swept.kvscope("compare", MEASURED, "out", status=2).stderr
    assert "compared only with a simulation" in " ".join(refused.split())


def test_its_log_and_an_excerpt_of_it_import_as_simulations(swept):
    started = swept.records[0]
    log = swept.out / started["id"] / "engine.log"
    excerpt = swept.path / "excerpt.log"
    excerpt.write_text("\n".join(x for x in log.read_text().splitlines() if "KV cache" in x))
    for path in (log, excerpt):
        [record] = profiler.import_logs(path)
        assert (record.made_by, record.observed.known()) == ("simulation", {})
        tokens = started["simulated"]["kv_cache_tokens"]
        assert record.simulated.kv_cache_tokens == tokens


def test_the_example_workflow_fails_on_a_loss(swept, tmp_path):
    memory = tmp_path / "memory"
    shutil.copytree(swept.out / swept.records[0]["id"], memory / "baseline" / "run")
    settings = SETTINGS | {"gpu_memory_utilization": 0.3, "max_num_batched_tokens": 16384}
    (memory / "scenario.yaml").write_text(json.dumps(SCENARIO | {"settings": settings}))
    statuses = run_steps("simulated-gate.yml", tmp_path, OFFLINE)
    assert statuses == {"Simulate": 0, "Compare": 1, "Report": 0}
    summary = (tmp_path / "summary.md").read_text()
    assert summary.startswith("### Failed (simulated)")
    assert "peak activation +" in summary
