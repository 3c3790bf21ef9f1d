"""Input as people type it, closed pipes, files that are too large, and secrets in any output."""

import io
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from profiler import api
from profiler.core.errors import InputError
from profiler.core.files import LARGEST_DOCUMENT, STDIN, write_atomically
from profiler.deployments.files import read_text
from tests.support.logs import OUT_OF_MEMORY, text_of, vllm_line, vllm_log, vllm_opening

MODEL, SECRET = "Qwen/Qwen3-8B", "zq81Lmn0pXw7"


@pytest.mark.parametrize("values", ["[16,384, 32,768]", "[16,384]", "[4,096,8,192]"])
def test_a_thousands_separator_in_a_list_is_refused(kvscope, workspace, values):
    (workspace.path / "s.yaml").write_text(f"model: {MODEL}\nsweep:\n  max_model_len: {values}\n")
    assert "looks like one number" in kvscope("run", "s.yaml", "--dry-run", status=2).err


def test_a_list_without_spaces_is_still_a_list(kvscope, workspace):
    (workspace.path / "s.yaml").write_text(f"model: {MODEL}\nsweep:\n  max_num_seqs: [64,128,256]")
    assert len(kvscope("run", "s.yaml", "--dry-run", "--json").out.splitlines()) == 3


@pytest.mark.parametrize(
    "line",
    [
        f"vllm serve --port 8000 {MODEL} --max-model-len 4096",
        f"vllm serve --max-model-len 4096 --trust-remote-code {MODEL}",
        f"vllm serve {MODEL} \N{EN DASH}max-model-len 4096",
        f"vllm serve {MODEL} \N{EM DASH}max\N{NON-BREAKING HYPHEN}model-len 4096",
    ],
)
def test_a_pasted_line_is_read_as_it_was_meant(kvscope, line):
    prediction = json.loads(kvscope("estimate", line, "--gpu", "h100", "--json").out)
    assert (prediction["model"], prediction["settings"]["max_model_len"]) == (MODEL, 4096)


@pytest.mark.parametrize(
    "command",
    [
        ("estimate", "--from", "huge"),
        ("estimate", MODEL, "--gpu", "h100", "--calibration", "huge"),
        ("calibrate", "huge.jsonl", "--out", "c.json"),
        ("estimate", MODEL, "--gpu", "h100", "--max-cudagraph-capture-size", "10000000000"),
    ],
)
def test_what_is_too_large_is_refused_with_the_limit(kvscope, workspace, command):
    for name in ("huge", "huge.jsonl"):
        with (workspace.path / name).open("wb") as file:
            file.truncate(4 * 2**30)
    assert "the limit" in kvscope(*command, status=2).err


def test_a_piped_deployment_that_is_too_large_is_refused_and_not_cut_off(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(bytes(LARGEST_DOCUMENT + 1))))
    with pytest.raises(InputError, match="the limit for such a file is 64 MiB"):
        read_text(STDIN)


@pytest.mark.slow
def test_with_nobody_reading_the_work_is_finished_and_the_exit_code_holds(workspace):
    for tokens in (8192, 16_384, 24_576):
        (workspace.path / f"{tokens}.log").write_text(text_of(vllm_log(tokens)))
    commands = {
        ("import", "8192.log", "16384.log", "24576.log", "--out", "out", "--json"): 0,
        ("compare", "8192.log", "8192.log"): 0,
        ("compare", "16384.log", "8192.log"): 1,
    }
    reader, writer = os.pipe()
    os.close(reader)
    for command, code in commands.items():
        for closed in ({"stdout": writer}, {"preexec_fn": lambda: os.close(1)}):
            child = workspace.start(*command, **{"stdout": subprocess.DEVNULL} | closed)
            assert ("Traceback" in child.communicate()[1], child.returncode) == (False, code)
    os.close(writer)
    assert len(api.load_records(workspace.out)) == 3


def test_imports_at_once_keep_the_copy_that_shows_most(tmp_path):
    logs = []
    for percent in (90, 10, 20, 30):
        logs.append(tmp_path / f"{percent}.log")
        logs[-1].write_text(text_of([*vllm_log(), vllm_line(f"GPU KV cache usage: {percent}.0%")]))
    with ThreadPoolExecutor(len(logs)) as pool:
        list(pool.map(lambda log: api.import_logs(log, out=tmp_path / "out"), logs))
    assert [each.peak_kv_usage for each in api.load_records(tmp_path / "out")] == [0.9]


def test_a_write_removes_what_a_killed_write_left(tmp_path):
    (tmp_path / ".report.html.0123abcd.tmp").write_text("half")
    write_atomically(tmp_path / "report.html", "whole")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_a_key_in_a_traceback_reaches_no_file_or_report(kvscope, workspace):
    error = f"subprocess.CalledProcessError: Command '['vllm', '--api-key', '{SECRET}']' failed"
    (workspace.path / "a.log").write_text(text_of([*vllm_opening(), error, OUT_OF_MEMORY]))
    shown = [*kvscope("import", "a.log", "--out", "out"), *kvscope("report", "out", "--json")]
    shown += [path.read_text() for path in workspace.out.rglob("*") if path.is_file()]
    assert "--api-key" in "".join(shown)
    assert SECRET not in "".join(shown)


@pytest.mark.parametrize(
    "command",
    [
        ("estimate", f"podman -e ANYTHING={SECRET} --api-key {SECRET}", "--gpu", "h100"),
        ("estimate", MODEL, "--gpu", "h100", "--max-model-len", f"https://me:{SECRET}@host"),
        ("plan", MODEL, "--context", "8k", "--env", f"ANYTHING={SECRET}", "--emit", "vllm"),
    ],
)
def test_an_error_does_not_echo_a_secret(kvscope, command):
    assert SECRET not in "".join(kvscope(*command, status=2))


def test_an_emitted_line_refuses_a_bad_variable_name(kvscope):
    command = ("plan", MODEL, "--context", "8k", "--env", "A;B=1", "--emit", "vllm")
    assert "name" in kvscope(*command, status=2).err
