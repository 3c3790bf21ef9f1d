"""Several workloads in one start, on the stand-in server."""

import sys

import pytest

from profiler.records.interpret import interpret
from profiler.store import RunFolder, read_record
from tests.support.cli import Workspace, json_lines
from tests.support.vllm_stand_in import BLOCK_BYTES

pytestmark = pytest.mark.slow

KEY = "a-key-of-the-server"
SMALL = {"concurrency": 2, "prompt_tokens": 17, "output_tokens": 14}
LARGE = SMALL | {"concurrency": 8}
SEND_ONE_REQUEST = """
import json, os, sys, urllib.request
body = {"prompt": list(range(64)), "max_tokens": 20}
key = {"Authorization": "Bearer " + os.environ.get("OPENAI_API_KEY", "")}
request = urllib.request.Request(sys.argv[1] + "/v1/completions", json.dumps(body).encode(), key)
urllib.request.urlopen(request).read()
print(sys.argv[2:], os.environ["DO_NOT_TRACK"], os.environ["no_proxy"])
open(sys.argv[2] + "/result.txt", "w").write(" ".join(sys.argv[3:]))
"""


def python(program, *args):
    return {"command": [sys.executable, "-S", "-c", program, *args]}


def of_each(record, name):
    return [result[name] for result in record["workload_results"]]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("mixed"))
    workspace.env["no_proxy"] = "localhost"
    command = python(
        SEND_ONE_REQUEST, "{url}", "{output_dir}", '{"a": {b}}', "--token", "s3cr3t-0f-it"
    )
    workspace.scenario(
        settings={"kv_cache_memory_bytes": 13 * BLOCK_BYTES, "max_model_len": 128},
        extra_args=["--api-key", KEY],
        workloads=[
            {"concurrency": 8, "prompt_tokens": 2, "output_tokens": 30},
            SMALL,
            SMALL | {"concurrency": 3, "prompt_tokens": 49, "shared_prefix_tokens": 40},
            command,
            command,
        ],
    )
    (workspace.record,) = workspace.run()
    return workspace


def test_each_workload_has_its_own_result_from_one_start(mixed):
    record = mixed.record
    assert of_each(record, "outcome") == ["ok"] * 5
    assert of_each(record, "start") == [0] * 5
    assert of_each(record, "workload") == record["workloads"]
    assert of_each(record, "completed") == [8, 2, 3, None, None]
    assert record["workload_result"] == record["workload_results"][0]
    used = [size / BLOCK_BYTES for size in of_each(record, "kv_cache_used_peak_bytes")]
    assert used[:3] == [12, 2 * 2, 2 + 3 * 2]
    assert record["warnings"] == []


def test_preemptions_count_towards_the_workload_that_caused_them(mixed):
    first, *later = of_each(mixed.record, "preemptions")
    assert (first > 0, later) == (True, [0] * 4)
    assert [count > 0 for count in of_each(mixed.record, "peak_waiting")] == [True] + [False] * 4


def test_only_a_shared_prefix_hits_the_cache_though_two_commands_send_one_prompt(mixed):
    assert of_each(mixed.record, "prefix_hit_rate") == [0, 0, round(2 * 32 / (3 * 49), 4), 0, 0]


def test_the_timeline_begins_with_its_workload_and_keeps_the_peak(mixed):
    for result in mixed.record["workload_results"]:
        timeline = result["timeline"]
        assert 0 <= timeline[0]["time_s"] < timeline[-1]["time_s"] <= result["duration_s"] + 0.001
        assert max(moment["kv_usage"] for moment in timeline) == result["peak_kv_usage"]


def test_with_a_command_the_highest_use_is_observed_but_not_predicted(mixed):
    assert mixed.record["observed"]["kv_cache_used_peak_bytes"] == 12 * BLOCK_BYTES
    assert mixed.record["predicted"]["kv_cache_used_peak_bytes"] is None


def test_a_commands_output_is_kept_without_secrets(mixed):
    folder = mixed.out / mixed.record["id"]
    output = folder / mixed.record["workload_results"][3]["output_dir"]
    assert (output / "result.txt").read_text() == '{"a": {b}} --token <redacted>'
    assert (
        (output / "output.log")
        .read_text()
        .endswith("'--token', '<redacted>'] 1 localhost,127.0.0.1\n")
    )
    stored = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    assert ("s3cr3t" in stored, KEY in stored) == (False, False)


def test_a_run_with_a_command_is_reused_whatever_its_port(mixed):
    assert mixed.run() == [mixed.record]


def test_the_workloads_after_one_that_kills_the_server_get_a_new_start(workspace):
    workspace.scenario(env={"STAND_IN_MOST_RUNNING": 4}, workloads=[SMALL, LARGE, LARGE, SMALL])
    (record,) = workspace.run()
    assert of_each(record, "outcome") == ["ok", "oom_serving", "oom_serving", "ok"]
    assert of_each(record, "start") == [0, 0, 1, 2]
    assert of_each(record, "completed") == [2, 0, 0, 2]
    assert of_each(record, "kv_cache_used_peak_bytes")[::3] == [4 * BLOCK_BYTES] * 2
    assert (record["outcome"], record["reason"][:11]) == ("oom_serving", "Workload 2:")

    folder = RunFolder(workspace.out / record["id"])
    assert "out of memory" in (folder.path / "restarts/1/engine.log").read_text()
    assert interpret(folder).workload_results == read_record(folder.record).workload_results
    assert len(json_lines(workspace.kvscope("report", "out", "--json"))) == 1
    workspace.assert_left_clean()


def test_a_new_start_that_fails_is_not_blamed_on_its_workload(workspace):
    env = {"STAND_IN_MOST_RUNNING": 4, "STAND_IN_FAULT": "killed_second", "STAND_IN_PIDS": "pids"}
    workspace.scenario(env=env, workloads=[LARGE, SMALL, SMALL])
    (record,) = workspace.run(status=3)
    assert of_each(record, "outcome") == ["oom_serving", "error", "skipped"]
    assert record["reason"].startswith("Workload 2: Its new start failed first: The server was")
    assert record["reason"].endswith("See restarts/1/engine.log.")


def test_a_server_that_cannot_serve_the_warm_up_is_not_started_again(workspace):
    workspace.scenario(env={"STAND_IN_FAULT": "oom_serving"}, workloads=[SMALL, SMALL, LARGE])
    (record,) = workspace.run()
    assert of_each(record, "outcome") == ["oom_serving", "skipped", "skipped"]
    assert (record["outcome"], of_each(record, "start")) == ("oom_serving", [0, None, None])


def test_a_command_that_fails_or_hangs_is_named_and_leaves_no_process(workspace):
    hang = {"command": ["sh", "-c", "setsid sleep 600 & sleep 600"]}
    workspace.scenario(
        env={"STAND_IN_FAULT": "reset"},
        timeouts={"workload": 3},
        workloads=[python("raise SystemExit('no such data set')"), python("pass"), hang, SMALL],
    )
    (record,) = workspace.run(status=3)
    assert of_each(record, "outcome") == ["error", "ok", "timeout", "ok"]
    assert of_each(record, "start") == [0, 0, 0, 1]
    failed, _, hung, _ = of_each(record, "reason")
    assert failed.endswith("exited with status 1: no such data set. See workloads/1/output.log.")
    assert hung.startswith("sh did not finish within 3 s.")
    assert record["warnings"] == [
        "Workload 2: The prefix cache was not reset, so hits may be too high: the server refused.",
        "Workload 2: No request was seen on the server. See workloads/2/output.log.",
    ]
    workspace.assert_left_clean()


def test_a_missing_program_is_found_before_any_start(workspace):
    pids = workspace.path / "pids"
    workspace.scenario(
        env={"STAND_IN_PIDS": str(pids)}, workloads=[SMALL, {"command": "no-such-tool {url}"}]
    )
    done = workspace.kvscope("run", "scenario.yaml", "--out", "out", status=2)
    assert "`no-such-tool`" in done.stderr
    assert not pids.exists()


def test_a_try_of_a_search_ends_with_its_first_failed_workload(workspace):
    workspace.scenario(
        env={"STAND_IN_MOST_RUNNING": 4},
        find={"largest": "max_num_seqs", "max_starts": 1},
        workloads=[SMALL, LARGE, SMALL],
    )
    (record,) = workspace.run()
    assert of_each(record, "outcome") == ["ok", "oom_serving", "skipped"]
