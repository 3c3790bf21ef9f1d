"""The commands' own behaviour: streams, exit codes and messages."""

import json
import os
import subprocess
import sys

import pytest

import profiler
from tests.support.cli import json_lines
from tests.support.records import make_record, store


def test_a_dry_run_lists_commands_and_predictions_and_writes_nothing(kvscope, workspace):
    workspace.scenario(sweep={"max_model_len": [512, 1024]}, settings={"dtype": "float32"})
    printed = kvscope("run", "scenario.yaml", "--dry-run", "--json", "--out", "out")
    runs = [json.loads(line) for line in printed.out.splitlines()]
    assert [run["settings"]["max_model_len"] for run in runs] == [512, 1024]
    assert runs[0]["predicted"]["kv_bytes_per_token"] == 3 * 2 * 2 * 64 * 4
    assert "bounded at 1.00 GiB" in printed.err
    assert "--max-model-len 512" in kvscope("run", "scenario.yaml", "--dry-run").out
    assert not workspace.out.exists()


def test_a_typo_exits_2_with_its_line_before_anything_starts(kvscope, workspace):
    (workspace.path / "s.yaml").write_text("model: a/b\nsettings:\n  max_modle_len: 4\n")
    printed = kvscope("run", "s.yaml", status=2)
    assert (printed.out, "s.yaml:3" in printed.err) == ("", True)


def test_results_cannot_go_into_a_file(kvscope, workspace):
    workspace.scenario()
    assert (
        "another folder" in kvscope("run", "scenario.yaml", "--out", "scenario.yaml", status=2).err
    )


def test_report_takes_its_format_from_the_file_name(kvscope, workspace):
    store(workspace.out, make_record())
    kvscope("report", "out", "--out", "report.md")
    assert (workspace.path / "report.md").read_text().startswith("### Runs")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "does not exist"),
        (["out", "--out", "no/folder/r.csv"], "Cannot write"),
        (["out", "--out", f"out/{'a' * 12}/record.json"], "Cannot write"),
        (["out", "--json", "--format", "csv"], "Give one"),
    ],
)
def test_report_refuses_bad_input(kvscope, workspace, args, message):
    store(workspace.out, make_record())
    assert message in kvscope("report", *args, status=2).err


def test_init_writes_an_example_and_never_overwrites_an_edit(kvscope, workspace):
    assert "gpu-graphs" in kvscope("init", "--list").out.split()
    kvscope("init")
    path = workspace.path / "quickstart.yaml"
    assert "SmolLM2" in path.read_text()
    path.write_text("mine")
    assert "exists" in kvscope("init", status=2).err
    assert path.read_text() == "mine"
    assert "Did you mean 'gpu-batch'" in kvscope("init", "gpu-bach", status=2).err


@pytest.mark.slow
def test_doctor_names_the_gpus(gpu_workspace, nvml, tmp_path):
    gpu_workspace.env |= {"PATH": str(tmp_path)}  # or it would ask this machine's Docker
    checks = json_lines(gpu_workspace.kvscope("doctor", "--json"))
    assert any(nvml.devices[0].name in check["detail"] for check in checks)


def test_doctor_fits_a_terminal(kvscope, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert 40 < max(map(len, kvscope("doctor").out.splitlines())) <= 80


def test_help_and_version_are_plain_text(kvscope):
    assert kvscope("--version").out == f"kvscope {profiler.__version__}\n"
    assert kvscope("-h").out == kvscope("--help").out == kvscope(status=2).err
    for text in (kvscope("-h").out, kvscope("plan", "-h").out):
        assert text.isascii()
        assert "completion" not in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("estimat", "No such command"),
        ("run", "Missing argument"),
        ("run s.yaml --jobs 0", "--jobs"),
        ("submit s.yaml --to pbs", "'slurm', 'kubernetes'"),
        ("attach localhost --duration soon", "--duration"),
        ("attach localhost --interval -1", "negative"),
        ("plan a/b --min-tokens-per-second 0", "more than 0"),
    ],
)
def test_a_usage_error_exits_2_and_names_the_fault(kvscope, line, message):
    printed = kvscope(*line.split(), status=2)
    assert (printed.out, message in printed.err) == ("", True)


def test_a_choice_is_read_in_any_case(kvscope, workspace):
    store(workspace.out, make_record())
    assert kvscope("report", "out", "--format", "MarkDown").out.startswith("### Runs")


@pytest.mark.parametrize("args", [["--help"], ["schema"]])
@pytest.mark.slow
def test_a_closed_pipe_is_not_a_failure(args):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "profiler", *args]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("args", "also_unwanted"),
    [
        (["-c", "import profiler"], {"pydantic", "typer"}),
        (["-m", "profiler", "estimate", "Qwen/Qwen3-8B", "--gpu", "h100"], set()),
    ],
)
def test_a_quick_start_imports_no_slow_library(args, also_unwanted):
    command = [sys.executable, "-X", "importtime", *args]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    slow = {"httpx", "huggingface_hub", "numpy", "pandas", "psutil", "rich", "ruamel.yaml"}
    assert "profiler" in imported
    assert not imported & (slow | also_unwanted)


def test_an_h_inside_an_engine_s_flag_does_not_ask_for_help(kvscope):
    asked = "plan", "Qwen/Qwen3-8B", "--context", "4k", "--emit", "vllm"
    assert '{"cudagraph_mode":"NONE"}' in kvscope(*asked, "-cc.cudagraph_mode=NONE").out
    assert kvscope(*asked, "-h").out.startswith("Usage: kvscope plan")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan Qwen/Qwen3-8B --emit=", "--emit cannot write ''"),
        ("attach localhost:1 --engine transformers", "--engine: 'transformers' is not a valid"),
        ("report x --format md", "'--format': 'md' is not one of"),
    ],
)
def test_a_wrong_choice_names_its_option(kvscope, line, message):
    assert message in kvscope(*line.split(), status=2).err
