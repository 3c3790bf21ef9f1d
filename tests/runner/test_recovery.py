"""After each fault no process is left, no record is half written, and the sweep resumes."""

import random
import shlex
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import vllm_stand_in as server
from tests.support.cli import KVSCOPE, json_lines
from tests.support.nvml import Error
from tests.support.nvml.waiting import wait_until

pytestmark = pytest.mark.slow

WORKLOAD = {"concurrency": 2, "prompt_tokens": 20, "output_tokens": 4}
RUN = ("run", "scenario.yaml", "--out", "out", "--json")


def outcomes(records):
    return [record["outcome"] for record in records]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.extended)])
def test_kvscope_is_killed_at_random_moments(gpu_workspace, kills):
    finished = {}
    for seed in range(kills):
        # A new point now and then, since a sweep that resumes begins with a check of the build.
        point = {"settings": {"max_num_seqs": 2 + seed // 3}, "workload": WORKLOAD}
        # So many runs that the kills fall in every phase, and none after the end.
        gpu_workspace.scenario(repeats=200, timeouts={"shutdown": 1}, **point)
        chance = random.Random(seed)
        with gpu_workspace.start(*RUN, stdout=subprocess.DEVNULL) as child:
            if seed % 10:  # else while it starts up
                next(line for line in child.stderr if line.startswith("["))
            time.sleep(chance.uniform(0, 1.3))
            child.kill()
        assert child.returncode == -9
        gpu_workspace.assert_left_clean()
        now = {path: path.read_text() for path in gpu_workspace.out.glob("*/record.json")}
        assert now.items() >= finished.items()
        finished = now
    gpu_workspace.scenario(repeats=4, **point)
    records = gpu_workspace.run()
    assert {(each["outcome"], *each["warnings"]) for each in records} == {("ok",)}
    assert len(records) == 4


@pytest.mark.parametrize(
    ("fault", "outcome", "status"),
    [
        ("hang", "timeout", 0),
        ("hang_serving,ignore_term", "timeout", 0),
        ("crash_serving", "error", 3),
        ("ignore_term", "ok", 0),
    ],
)
def test_a_server_misbehaves(gpu_workspace, fault, outcome, status):
    env = {"STAND_IN_PIDS": str(gpu_workspace.path / "pids")}  # so that it starts a worker
    gpu_workspace.env["STAND_IN_FAULT"] = fault
    limits = {"shutdown": 0.2} | {"hang": {"startup": 1}}.get(fault, {"workload": 2})
    gpu_workspace.scenario(repeats=2, workload=WORKLOAD, timeouts=limits, env=env)
    assert outcomes(gpu_workspace.run(status=status)) == [outcome] * 2
    gpu_workspace.assert_left_clean()
    del gpu_workspace.env["STAND_IN_FAULT"]
    gpu_workspace.scenario(repeats=2, workload=WORKLOAD, env=env)
    assert outcomes(gpu_workspace.run()) == ["ok"] * 2


@pytest.mark.extended
def test_a_server_floods_its_log(gpu_workspace):
    gpu_workspace.scenario(env={"STAND_IN_FAULT": "flood"})
    (record,) = gpu_workspace.run()
    assert (record["outcome"], record["sources"]["kv_cache_tokens"]) == ("ok", "log")
    assert "only lines about memory were kept" in record["warnings"][0]
    assert (gpu_workspace.out / record["id"] / "engine.log").stat().st_size < 65 * server.MIB
    gpu_workspace.assert_left_clean()
    assert gpu_workspace.run() == [record]


class Stranger(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'vllm:cache_config_info{block_size="16",num_gpu_blocks="7"} 1\n')

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("fault", ["", "reuse_port", "binds_late"])
def test_another_server_on_the_port_is_never_measured(gpu_workspace, fault):
    port_file = gpu_workspace.path / "port"
    gpu_workspace.scenario(env={"STAND_IN_PORT_FILE": str(port_file), "STAND_IN_FAULT": fault})
    child = gpu_workspace.start(*RUN)
    assert wait_until(lambda: port_file.exists() and port_file.read_text())
    port = port_file.read_text()
    kind = type("Rival", (ThreadingHTTPServer,), {"allow_reuse_port": True})
    with kind(("127.0.0.1", int(port)), Stranger) as stranger:
        threading.Thread(target=stranger.serve_forever, daemon=True).start()
        port_file.write_text("")
        (record,) = json_lines(subprocess.CompletedProcess([], 0, child.communicate()[0]))
        stranger.shutdown()
    assert (record["outcome"], record["warnings"]) == ("ok", [])
    assert record["witnesses"]["metrics"]["kv_cache_blocks"] > 7
    assert f'"{port}"' not in (gpu_workspace.out / record["id"] / "evidence.json").read_text()
    gpu_workspace.assert_left_clean()


def test_nvml_fails_mid_sweep(gpu_workspace, nvml):
    gpu_workspace.scenario(repeats=4, env={"STAND_IN_START_S": "1"})
    child = gpu_workspace.start(*RUN)
    assert wait_until(lambda: nvml.devices[0].used_bytes > server.WEIGHTS)
    for device in nvml.devices:
        device.set_error(Error.GPU_IS_LOST)
    records = json_lines(subprocess.CompletedProcess([], 0, child.communicate()[0]))
    assert [(r["outcome"], r["observed"]["device_peak_bytes"]) for r in records] == [
        ("ok", None)
    ] * 4
    gpu_workspace.assert_left_clean()
    for device in nvml.devices:
        device.set_error(Error.NONE)
    assert gpu_workspace.run() == records


def test_a_card_that_keeps_memory_is_left_out_from_then_on(gpu_workspace, nvml):
    gpu_workspace.scenario(timeouts={"release": 0.2})
    gpu_workspace.env["STAND_IN_FAULT"] = "leak"
    (leaky,) = gpu_workspace.run()
    assert "did not return to its baseline" in leaky["warnings"][0]
    gpu_workspace.assert_left_clean()
    del gpu_workspace.env["STAND_IN_FAULT"]
    gpu_workspace.scenario(repeats=3)
    later = gpu_workspace.run()[1:]
    assert [(r["sampling"]["devices"][0]["id"], r["warnings"]) for r in later] == [
        (nvml.devices[1].uuid, [])
    ] * 2


def test_the_disk_fills_up(workspace):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("a small file system needs user namespaces")
    workspace.scenario(repeats=2)
    run = shlex.join([*KVSCOPE, "run", "scenario.yaml", "--out", "small"])
    script = f"""
        mkdir small; mount -t tmpfs -o size=2m small small; export CUDA_VISIBLE_DEVICES=
        {run} --shard 0/2 >/dev/null
        STAND_IN_FAULT=flood {run} >/dev/null 2>errors || echo $?
        ls small | wc -l
        {run} >/dev/null; cp -r small out
    """
    command = ["unshare", "-rm", "sh", "-ec", script]
    done = subprocess.run(command, cwd=workspace.path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["3", "1"]), done.stderr
    errors = (workspace.path / "errors").read_text()
    assert ("No space left on device" in errors, "Traceback" in errors) == (True, False)
    workspace.assert_left_clean()
    assert len(list(workspace.out.glob("*/record.json"))) == 2
