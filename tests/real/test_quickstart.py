"""The README's path for someone with no checkout: a wheel, `init`, `run` and `report`.

With --all, pip installs the wheel's dependencies and all four points run. Without it, the wheel
uses the dependencies of this environment, and the first point runs.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from uv import find_uv_bin

from tests.support.cli import ROOT, json_lines

pytestmark = pytest.mark.slow


def call(*command, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "80"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def is_whole(pytestconfig):
    return pytestconfig.getoption("--all")


@pytest.fixture(scope="module")
def kvscope(tmp_path_factory, is_whole):
    folder = tmp_path_factory.mktemp("installed")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
    (wheel,) = folder.glob("*.whl")
    call(find_uv_bin(), "venv", "--python", sys.executable, "venv", folder=folder)
    install = (sys.executable, "-m", "pip", "--python", "venv", "install", "--no-compile", wheel)
    call(*install, *([] if is_whole else ["--no-deps"]), folder=folder)
    if not is_whole:
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return lambda *args: call(folder / "venv" / "bin" / "kvscope", *args, folder=folder)


@pytest.fixture(scope="module")
def records(kvscope, is_whole):
    kvscope("init")
    shard = "0/1" if is_whole else "0/4"
    return json_lines(kvscope("run", "quickstart.yaml", "--shard", shard, "--json"))


def test_it_takes_one_start_for_each_point_and_all_are_clean(records, is_whole):
    expected = [("ok", [])] * (4 if is_whole else 1)
    assert [(record["outcome"], record["warnings"]) for record in records] == expected


def test_the_kv_cache_is_predicted_exactly(records):
    for record in records:
        for name in (
            "kv_cache_bytes",
            "kv_cache_blocks",
            "kv_cache_tokens",
            "kv_cache_used_peak_bytes",
        ):
            assert record["observed"][name] == record["predicted"][name] > 0


def test_host_sampling_sees_the_pool(records):
    for record in records:
        pool = record["observed"]["kv_cache_bytes"]
        assert record["witnesses"]["host"]["kv_cache_bytes"] == pytest.approx(pool, rel=0.05)


def test_graphs_are_not_applicable_rather_than_free(records):
    assert records[0]["observed"]["cuda_graph_bytes"] is None
    assert "CPU" in records[0]["unknown"]["cuda_graph_bytes"]


def test_the_report_reads_at_80_columns(kvscope, records):
    short, whole = (kvscope("report", "kvscope-results", *x).stdout for x in ([], ["--details"]))
    assert all(record["id"] in whole for record in records)
    assert max(map(len, (short + whole).splitlines())) <= 80


def test_the_wheel_holds_the_data_for_an_estimate(kvscope):
    (answer,) = json_lines(kvscope("estimate", "Qwen/Qwen3-8B", "--gpu", "h100", "--json"))
    assert answer["outcome"] == "ok"


def test_the_same_scenario_run_twice_passes_the_gate(kvscope, records, tmp_path):
    earlier = tmp_path / "earlier"
    for record in records:
        shutil.copytree(ROOT / "results" / "quickstart" / record["id"], earlier / record["id"])
    done = kvscope("compare", earlier, "kvscope-results", "--max-loss", "0", "--json")
    assert [each["status"] for each in json_lines(done)] == ["unchanged"] * len(records)


def test_the_wheel_holds_what_the_html_report_needs(kvscope, records, is_whole):
    summary = "All 4 runs started." if is_whole else "The engine started."
    assert summary in kvscope("report", "kvscope-results", "--format", "html").stdout
