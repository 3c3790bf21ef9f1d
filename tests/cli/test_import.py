import json
import subprocess

import pytest

from tests.support.logs import OUT_OF_MEMORY, text_of, tgi_log, vllm_log, vllm_opening


@pytest.fixture
def logs(workspace):
    folder = workspace.path / "logs"
    (folder / "old").mkdir(parents=True)
    (folder / "a.log").write_text(text_of(vllm_log()))
    (folder / "old" / "b.txt").write_text(text_of(tgi_log()))
    (folder / "notes.md").write_text("Nothing here.\n")
    return folder


def test_a_folder_is_imported_once_and_reports_like_a_run(kvscope, logs):
    first = kvscope("import", "logs", "--out", "logs/out")
    assert "Skipped: logs/notes.md" in first.err
    assert "Added 2 to logs/out." in first.err
    assert (
        "Added 0 to logs/out; it already had 2."
        in kvscope("import", "logs", "--out", "logs/out").err
    )
    rows = json.loads(kvscope("report", "logs/out", "--format", "json").out)
    assert sorted(row["observed_kv_cache_tokens"] for row in rows) == [20_000, 24_576]


def test_a_named_file_with_nothing_in_it_fails_and_costs_no_other(kvscope, logs):
    done = kvscope("import", "logs/notes.md", "logs/a.log", "--json", status=2)
    assert json.loads(done.out)["observed"]["kv_cache_tokens"] == 24_576
    assert "1 of 2 files gave no record" in done.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.log"], "does not exist"),
        (["logs", "--gpu", "0xh100"], "from 1 to 64 GPUs"),
        (["logs", "--set", "max_num_seqs"], "NAME=VALUE"),
        (["logs", "--set", "max_seqs=1"], "max_num_seqs"),
        (["logs", "--engine-version", "new"], "new"),
    ],
)
def test_bad_options(kvscope, logs, args, message):
    assert message in kvscope("import", *args, status=2).err


@pytest.mark.parametrize(
    ("gpu", "ending", "note"),
    [
        ("NVIDIA A30", [], "No prediction: Unknown GPU 'NVIDIA A30'"),
        ("a100", [], "No prediction: 'a100' comes in several sizes"),
        ("NVIDIA A30", [OUT_OF_MEMORY], "The catalogue has no GPU 'NVIDIA A30'"),
    ],
)
def test_an_unknown_gpu_does_not_stop_an_import(kvscope, workspace, gpu, ending, note):
    (workspace.path / "a.log").write_text(text_of([*vllm_log(), *ending]))
    record = json.loads(kvscope("import", "a.log", "--gpu", gpu, "--json").out)
    assert (record["gpu"], record["observed"]["kv_cache_tokens"]) == (gpu, 24_576)
    assert (record["predicted"] is not None) == bool(ending)
    assert note in " ".join(record["notes"])


@pytest.mark.parametrize(("count", "is_doubted"), [(2, True), (4, False), (8, False)])
def test_a_count_of_gpus_is_the_most_that_a_log_may_use(kvscope, workspace, count, is_doubted):
    lines = vllm_log(tensor_parallel_size=2, data_parallel_size=2)
    (workspace.path / "a.log").write_text(text_of(lines))
    record = json.loads(kvscope("import", "a.log", "--gpu", f"{count}xh100", "--json").out)
    assert (record["gpu"], record["prediction"]["gpu"]) == ("h100", "H100 SXM")
    assert ("used 4 GPUs, but --gpu gives" in " ".join(record["warnings"])) == is_doubted


def test_imported_logs_calibrate(kvscope, workspace):
    for seqs in (8, 16, 32):
        (workspace.path / f"{seqs}.log").write_text(text_of(vllm_log(16_384, max_num_seqs=seqs)))
    kvscope("import", "8.log", "16.log", "32.log", "--gpu", "a10g", "--out", "out")
    kvscope("calibrate", "out", "--out", "mine.json")

    def error(*args):
        record = json.loads(kvscope("import", "16.log", "--gpu", "a10g", "--json", *args).out)
        return abs(record["predicted"]["kv_cache_tokens"] / 16_384 - 1)

    assert error("--calibration", "mine.json") < error() / 2


@pytest.mark.slow
def test_a_crash_from_a_pipe_is_diagnosed(workspace):
    child = workspace.start("import", "-", stdin=subprocess.PIPE)
    stdout, _ = child.communicate(text_of([*vllm_opening("Qwen/Qwen3-32B"), OUT_OF_MEMORY]))
    assert stdout.startswith("Memory ran out while the weights were loading")
    assert "Try: Raise tensor_parallel_size to " in stdout


@pytest.mark.slow
def test_a_crash_opens_with_its_cause_and_fix_and_a_folder_gets_one_screen(kvscope, workspace):
    for n in range(40):
        lines = [*vllm_log(8192 * n + 8192), *[OUT_OF_MEMORY] * (n % 2)]
        (workspace.path / f"{n}.log").write_text(text_of(lines))
    cause, fix, *_ = kvscope("import", "1.log").out.replace("\n", " ").split("Try: ")
    assert (cause.startswith("Memory ran out under load"), "max_num_seqs" in fix) == (True, True)
    output = kvscope("import", ".").out
    assert output.startswith("All 40 runs started. Of those that started, 20 failed later")
    assert len(output.splitlines()) < 40 < len(kvscope("import", ".", "--details").out.splitlines())
