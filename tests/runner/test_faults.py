"""Servers and machines that misbehave, through the real command."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.support import vllm_stand_in as server
from tests.support.cli import json_lines
from tests.support.nvml import Error
from tests.support.nvml.waiting import is_running, wait_until

pytestmark = pytest.mark.slow

WORKLOAD = {"concurrency": 2, "prompt_tokens": 20, "output_tokens": 8}


def pids_in(path):
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


@pytest.mark.parametrize("stage", ["load", "profile", "graph_capture", "warmup", "serving"])
def test_running_out_of_memory_is_a_result_named_for_its_stage(gpu_workspace, stage):
    gpu_workspace.scenario(env={"STAND_IN_FAULT": f"oom_{stage}"}, workload=WORKLOAD)
    (record,) = gpu_workspace.run()
    assert record["outcome"] == f"oom_{stage}"
    assert "Tried to allocate" in record["reason"]


def test_the_sweep_goes_on_after_a_failed_start(gpu_workspace):
    gpu_workspace.scenario(sweep={"max_model_len": [131072, 1024]})
    failed, started = gpu_workspace.run()
    assert (failed["outcome"], started["outcome"]) == ("kv_cache_too_small", "ok")
    assert failed["observed"]["weights_bytes"] == 2 * server.GIB
    assert "kv_cache_too_small" in failed["unknown"]["kv_cache_tokens"]


def test_a_broken_engine_exits_3_with_its_cause_and_is_tried_again(gpu_workspace):
    gpu_workspace.scenario()
    gpu_workspace.env["STAND_IN_FAULT"] = "crash"
    (broken,) = gpu_workspace.run(status=3)
    assert (broken["outcome"], broken["reason"]) == (
        "error",
        "ImportError: No module named 'flash_attn'",
    )
    del gpu_workspace.env["STAND_IN_FAULT"]
    (record,) = gpu_workspace.run()
    assert (record["id"], record["outcome"]) == (broken["id"], "ok")


@pytest.mark.parametrize(("fault", "key"), [("hang", "startup"), ("hang_serving", "workload")])
def test_a_server_that_hangs_and_ignores_sigterm_times_out(gpu_workspace, fault, key):
    pids = gpu_workspace.path / "pids"
    gpu_workspace.scenario(
        env={"STAND_IN_FAULT": f"{fault},ignore_term", "STAND_IN_PIDS": str(pids)},
        timeouts={key: 1, "shutdown": 0.2},
        workload=WORKLOAD,
    )
    (record,) = gpu_workspace.run()
    assert record["outcome"] == "timeout"
    assert f"timeouts.{key}" in record["reason"]
    assert [is_running(pid) for pid in pids_in(pids)] == [False, False]


def test_a_port_that_is_taken_costs_only_another_try(gpu_workspace):
    pids = gpu_workspace.path / "pids"
    gpu_workspace.scenario(env={"STAND_IN_FAULT": "port_taken_once", "STAND_IN_PIDS": str(pids)})
    assert gpu_workspace.run()[0]["outcome"] == "ok"
    assert len(pids_in(pids)) == 4


def test_the_log_alone_gives_a_record_when_the_other_witnesses_fail(gpu_workspace, nvml):
    nvml.devices[0].set_error(Error.NOT_SUPPORTED)
    gpu_workspace.scenario(
        env={"STAND_IN_FAULT": "probe,metrics", "STAND_IN_VERSION": "0.19.0"}, workload=WORKLOAD
    )
    (record,) = gpu_workspace.run()
    assert record["outcome"] == "ok"
    assert set(record["sources"].values()) == {"log"}
    assert record["observed"]["activation_bytes"] == server.ACTIVATION
    assert record["observed"]["device_peak_bytes"] is None
    warnings = " ".join(record["warnings"])
    assert all(word in warnings for word in ("probe", "metrics", "Sampling"))


def test_nvml_failing_mid_run_keeps_the_earlier_samples(gpu_workspace, nvml):
    gpu_workspace.scenario(env={"STAND_IN_START_S": "3"})
    child = gpu_workspace.start("run", "scenario.yaml", "--json")
    assert wait_until(lambda: nvml.devices[0].used_bytes > server.WEIGHTS + server.GIB)
    nvml.devices[0].set_error(Error.GPU_IS_LOST)
    (record,) = json_lines(subprocess.CompletedProcess([], 0, child.communicate()[0]))
    phases = {phase["phase"]: phase for phase in record["phases"]}
    assert phases["load"]["end_bytes"] == server.CONTEXT + server.WEIGHTS
    assert phases["idle"]["end_bytes"] is None
    assert record["observed"]["device_peak_bytes"] is None
    assert record["outcome"] == "ok"
    assert "has gaps" in " ".join(record["warnings"])


def test_a_gpu_that_someone_else_uses_is_flagged(gpu_workspace, nvml):
    nvml.devices[0].allocate(3 * server.GIB)
    gpu_workspace.scenario()
    (record,) = gpu_workspace.run("--gpus", "0")
    assert "Another process" in record["warnings"][0]
    assert record["sampling"]["devices"][0]["baseline_bytes"] == 3 * server.GIB


def test_each_rank_has_its_device_and_a_run_that_needs_more_is_skipped(gpu_workspace, nvml):
    gpu_workspace.scenario(sweep={"tensor_parallel_size": [2, 4]})
    two, four = gpu_workspace.run()
    assert [device["id"] for device in two["sampling"]["devices"]] == [d.uuid for d in nvml.devices]
    assert [rank["weights_bytes"] for rank in two["ranks"]] == [server.WEIGHTS] * 2
    assert all(rank["device_peak_bytes"] > server.WEIGHTS for rank in two["ranks"])
    assert (four["outcome"], "needs 4 GPUs" in four["reason"]) == ("skipped", True)


def test_a_workload_that_the_server_refuses_is_invalid(gpu_workspace):
    gpu_workspace.scenario(workload={"prompt_tokens": 5000})
    (record,) = gpu_workspace.run()
    assert record["outcome"] == "invalid_settings"
    assert "maximum context length" in record["reason"]


def test_the_scenario_chooses_the_compile_cache_state(gpu_workspace):
    gpu_workspace.env["VLLM_CACHE_ROOT"] = str(gpu_workspace.path / "cache")
    gpu_workspace.scenario(sweep={"compile_cache": ["warm", "cold", "shared"]})
    records = gpu_workspace.run("--jobs", "1")
    assert [record["compile_cache"] for record in records] == ["warm", "cold", "warm"]


def test_no_secret_is_stored_or_shown(gpu_workspace):
    secrets = ["an-inherited-secret", "k3y", "a-scenario-secret"]
    gpu_workspace.env["HF_TOKEN"] = secrets[0]
    gpu_workspace.scenario(
        extra_args=["--api-key", secrets[1]], env={"VLLM_API_KEY": secrets[2]}, workload=WORKLOAD
    )
    preview = gpu_workspace.kvscope("run", "scenario.yaml", "--dry-run")
    done = gpu_workspace.kvscope("run", "scenario.yaml", "--out", "out", "--json")
    assert json_lines(done)[0]["workload_result"]["completed"] == 2
    stored = "".join(path.read_text() for path in gpu_workspace.out.rglob("*") if path.is_file())
    everything = stored + preview.stdout + preview.stderr + done.stdout + done.stderr
    assert "<redacted>" in stored
    assert [secret for secret in secrets if secret in everything] == []


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_and_loses_no_finished_run(gpu_workspace, number, status):
    pids = gpu_workspace.path / "pids"
    gpu_workspace.scenario(
        sweep={"max_model_len": [512, 1024]},
        env={"STAND_IN_FAULT": "hang_second", "STAND_IN_PIDS": str(pids)},
    )
    child = gpu_workspace.start("run", "scenario.yaml", "--out", "out", "--jobs", "1")
    assert wait_until(lambda: len(pids_in(pids)) == 4)
    child.send_signal(number)
    _, stderr = child.communicate()
    assert (child.returncode, "Traceback" in stderr) == (status, False)
    assert wait_until(lambda: not any(map(is_running, pids_in(pids))))
    (kept,) = json_lines(gpu_workspace.kvscope("report", "out", "--json"))

    first, second = gpu_workspace.run()
    assert (first, second["outcome"]) == (kept, "ok")
    assert len(pids_in(pids)) == 2 * 4  # one start checks the build


def test_two_sweeps_on_one_folder_measure_each_run_once(workspace):
    pids = workspace.path / "pids"
    workspace.scenario(sweep={"max_num_seqs": [1, 2, 3, 4]}, env={"STAND_IN_PIDS": str(pids)})
    children = [workspace.start("run", "scenario.yaml", "--out", "out") for _ in range(2)]
    assert [(child.communicate(), child.returncode)[1] for child in children] == [0, 0]
    assert len(pids_in(pids)) == 2 * 4
    assert len(json_lines(workspace.kvscope("report", "out", "--json"))) == 4


def test_force_replaces_a_finished_run(workspace):
    workspace.scenario()
    (first,) = workspace.run()
    (second,) = workspace.run("--force")
    assert second["id"] == first["id"]
    assert second["started_at"] > first["started_at"]
    assert json_lines(workspace.kvscope("report", "out", "--json")) == [second]


def test_a_forced_try_that_breaks_leaves_the_result_alone(workspace):
    workspace.scenario()
    (good,) = workspace.run()
    workspace.env["STAND_IN_FAULT"] = "crash"
    assert workspace.run("--force", status=3)[0]["outcome"] == "error"
    del workspace.env["STAND_IN_FAULT"]
    assert workspace.run() == [good]


def test_a_failure_beside_a_neighbour_is_tried_again(gpu_workspace, nvml):
    gpu_workspace.scenario()
    for device in nvml.devices:  # an idle one would be taken
        device.set_used(70 * server.GIB)
    gpu_workspace.env["STAND_IN_FAULT"] = "oom_load"
    assert gpu_workspace.run()[0]["outcome"] == "oom_load"
    nvml.devices[0].set_used(0)
    del gpu_workspace.env["STAND_IN_FAULT"]
    assert gpu_workspace.run()[0]["outcome"] == "ok"


@pytest.mark.parametrize("closed", ["stderr", "stdout"])
def test_a_closed_pipe_does_not_stop_a_sweep(workspace, closed):
    workspace.scenario(repeats=2)
    with workspace.start("run", "scenario.yaml", "--out", "out", "--json") as child:
        getattr(child, closed).close()
        (child.stderr if closed == "stdout" else child.stdout).read()
    assert child.returncode == 0
    assert len(list(workspace.out.glob("*/record.json"))) == 2


def test_a_terminal_gets_live_progress_and_whole_json_lines(workspace):
    workspace.scenario()
    workspace.env["TERM"] = "xterm"
    ours, theirs = os.openpty()
    child = workspace.start("run", "scenario.yaml", "--json", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at its end
        while chunk := terminal.read(65536):
            screen += chunk
    assert child.wait() == 0
    assert b"runs left" in screen
    assert (
        json.loads(screen[screen.index(b'{"schema_version"') :].splitlines()[0])["outcome"] == "ok"
    )
