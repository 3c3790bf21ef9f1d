"""Engines in images, through the real command and stand-ins for Docker and Apptainer."""

import json
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress
from datetime import datetime

import psutil
import pytest

from profiler.capture.checks import run_checks
from tests.support import tgi_stand_in, vllm_stand_in
from tests.support.containers import DockerDaemon, install_apptainer, write_program
from tests.support.nvml.waiting import is_running, wait_until

pytestmark = pytest.mark.slow

TGI = {"name": "tgi", "image": "example.org/tgi:3.3.7"}
VLLM = {"name": "vllm", "image": "example.org/vllm:v0.35.0"}
TOKEN = "a-private-token"
STUBBORN = {"STAND_IN_FAULT": "hang,ignore_term"}


@pytest.fixture
def host(gpu_workspace):
    folder = gpu_workspace.path
    gpu_workspace.env |= {
        "PATH": str(folder / "bin"),
        "HF_HOME": str(folder / "hub, mine"),
        "HF_TOKEN": TOKEN,
        "KVSCOPE_CACHE_DIR": str(folder / "cache"),
        "NOT_FOR_THE_SERVER": "1",
    }
    return gpu_workspace


@pytest.fixture
def docker(host, nvml):
    with closing(DockerDaemon(host.path, nvml)) as daemon:
        yield daemon


def tgi_scenario(host, env=(), **keys):
    """Returns a function that gives what the launcher saw, once it has started."""
    seen = host.path / "seen"
    host.scenario(**{"engine": TGI, "env": {"STAND_IN_SEEN": str(seen), **dict(env)}} | keys)
    return lambda: seen.exists() and seen.read_text() and json.loads(seen.read_text())


def is_keeper(process):
    with suppress(psutil.NoSuchProcess):  # `docker inspect` comes and goes
        return any(word.endswith("keeper.py") for word in process.cmdline())
    return False


def test_tgi_in_docker(host, docker, nvml):
    seen = tgi_scenario(host, {"HOME": "/root"}, workload={"output_tokens": 60})
    (record,) = host.run("--gpus", "1")
    assert (record["outcome"], record["engine_version"]) == ("ok", "3.3.7")
    assert record["observed"]["kv_cache_tokens"] == tgi_stand_in.POOL_TOKENS
    assert record["observed"]["device_peak_bytes"] > tgi_stand_in.POOL
    (device,) = record["sampling"]["devices"]
    assert (device["id"], device["other_processes"]) == (nvml.devices[1].uuid, 0)
    env = seen()["env"]
    assert (env["HF_TOKEN"], env["HOME"], "NOT_FOR_THE_SERVER" in env) == (TOKEN, "/root", False)
    stored = "".join(file.read_text("latin-1") for file in host.out.glob("*/*.*"))
    assert TOKEN not in json.dumps(docker.calls) + stored
    assert docker.containers == {}


def test_vllm_in_docker_is_pulled_before_its_run_begins_and_is_probed(host, docker):
    host.scenario(engine=VLLM, settings={"tp": 2})
    (record,) = host.run("--gpus", "1,0")
    assert (record["outcome"], record["sources"]["weights_bytes"]) == ("ok", "probe")
    assert record["observed"]["weights_bytes"] == vllm_stand_in.WEIGHTS
    assert docker.pulled_at[VLLM["image"]] < datetime.fromisoformat(record["started_at"])


@pytest.mark.parametrize("has_other_pids", [False, True])
def test_host_memory_is_the_containers_or_unknown(host, docker, has_other_pids):
    docker.has_other_pids = has_other_pids
    host.env["CUDA_VISIBLE_DEVICES"] = ""
    host.scenario(engine=TGI | {"command": ["big"]}, workload={"output_tokens": 20})
    size = 100 * 2**20
    serve = f"runpy.run_path({tgi_stand_in.__file__!r}, run_name='__main__')"
    script = f"import runpy; held = b'x' * {size}; {serve}"
    write_program(host.path / "image/big", sys.executable, "-c", script, "3.3.7")
    (record,) = host.run()
    peak = record["observed"]["device_peak_bytes"]
    if has_other_pids:
        assert peak is None
        assert any("cannot be seen from here" in warning for warning in record["warnings"])
    else:
        assert peak > size


def test_a_container_that_hangs_and_ignores_sigterm_is_removed(host, docker):
    seen = tgi_scenario(host, STUBBORN, timeouts={"startup": 1, "shutdown": 0.1})
    (record,) = host.run()
    assert (record["outcome"], docker.containers) == ("timeout", {})
    assert not any(map(is_running, seen()["pids"]))


@pytest.mark.parametrize("victim", ["SIGINT", "SIGTERM", "SIGKILL", "client", "keeper"])
def test_the_container_goes_however_kvscope_ends(host, docker, victim):
    seen = tgi_scenario(host, STUBBORN, timeouts={"shutdown": 0.1})
    with host.start("run", "scenario.yaml") as kvscope, ExitStack() as on_failure:
        on_failure.callback(kvscope.kill)
        assert wait_until(lambda: seen() and docker.containers)
        (name,) = docker.containers
        ours = psutil.Process(kvscope.pid).children(recursive=True)
        assert not {process.pid for process in ours} & set(seen()["pids"])
        (keeper,) = filter(is_keeper, ours)
        if victim.startswith("SIG"):
            kvscope.send_signal(signal.Signals[victim])
        else:
            (keeper if victim == "keeper" else keeper.children()[0]).kill()
        assert "Traceback" not in kvscope.communicate()[1]
    assert wait_until(lambda: not docker.containers and not any(map(is_running, seen()["pids"])))
    assert [call for call in docker.calls if call[0] == "rm"] == [
        ["rm", "--force", "--volumes", name]
    ]


@pytest.mark.parametrize(
    ("verb", "message"),
    [
        ("pull", "Cannot pull example.org/tgi:3.3.7"),
        ("network", "Cannot create the Docker network kvscope"),
        ("run", "1 of 1 runs ended in an error"),
        ("rm", "The container may still be running: Error response from daemon: cannot rm"),
    ],
)
def test_a_failing_docker_is_explained(host, docker, verb, message):
    docker.failing.add(verb)
    tgi_scenario(host)
    assert message in host.kvscope("run", "scenario.yaml", status=3).stderr


@pytest.mark.parametrize("engine", [TGI, VLLM], ids=["tgi", "vllm"])
def test_apptainer(host, nvml, engine):
    install_apptainer(host.path, nvml)
    host.env["APPTAINERENV_STAND_IN_FAULT"] = "crash,oom_warmup"
    host.scenario(engine=engine, compile_cache="cold")
    (record,) = host.run("--gpus", "1")
    assert record["outcome"] == "ok"
    assert record["observed"]["device_peak_bytes"] > 4 * 2**30
    (image,) = host.path.glob("cache/containers/*/*.sif")
    assert image.read_text() == f"docker://{engine['image']}"


def test_doctors_findings(host, docker, monkeypatch):
    def statuses():
        return {each.name: each.status for each in run_checks() if each.name in ("Docker", "TGI")}

    monkeypatch.setenv("PATH", os.fspath(host.path / "bin"))
    assert statuses() == {"Docker": "ok", "TGI": "ok"}
    docker.failing.add("version")
    assert statuses() == {"Docker": "warning", "TGI": "warning"}


def test_a_result_is_reused_until_its_images_tag_moves(host, docker):
    host.scenario(engine=VLLM)
    (before,) = host.run()
    assert host.run() == [before]
    assert [call[0] for call in docker.calls].count("run") == 1
    docker.pulled_at[VLLM["image"]] = datetime.now()
    (after,) = host.run()
    assert (after["id"], after["started_at"] > before["started_at"]) == (before["id"], True)
    assert len(list(host.out.glob(".earlier/*/record.json"))) == 1
