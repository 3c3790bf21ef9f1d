"""`attach` and `import` on a real vLLM that kvscope's runner did not start."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.capture.process import KeptProcess
from profiler.capture.server import free_ports
from profiler.core.spec import EngineSpec
from tests.support.cli import Workspace, json_lines
from tests.support.models import LLAMA

pytestmark = [pytest.mark.slow, pytest.mark.extended]

KEY = "open-sesame-1234"
FLAGS = (
    "--host 127.0.0.1 --load-format dummy --skip-tokenizer-init --enforce-eager "
    f"--max-model-len 512 --kv-cache-memory-bytes 1300000 --api-key {KEY}"
)
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


def wait_until_healthy(server, client):
    while server.poll() is None:
        with suppress(httpx.TransportError):
            return client.get("/health").raise_for_status()
        time.sleep(0.2)
    pytest.fail("vLLM did not start; see vllm.log")


def overfill(client):
    """Four requests fit the pool at first, and outgrow it."""

    def ask(token):
        body = {"prompt": [token] * 100, "max_tokens": 200, "ignore_eos": True}
        return client.post("/v1/completions", json=body | {"detokenize": False}).status_code

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(ask, range(4)))


@contextmanager
def serving(workspace, *flags):
    """Later flags win over earlier ones."""
    workspace.env |= {"VLLM_API_KEY": KEY}
    (workspace.path / "config.json").write_text(json.dumps(LLAMA))
    engine = choose_engine(EngineSpec(name="vllm"), "cpu")
    ensure_installed(engine, lambda _: None)
    (port,) = free_ports(1)
    command = [*engine.command, str(workspace.path), "--port", str(port), *FLAGS.split(), *flags]
    env = os.environ | PRIVATE | {"PATH": f"{engine.bin_dir}{os.pathsep}{os.environ['PATH']}"}
    options = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": None, "trust_env": False}
    with (
        (workspace.path / "vllm.log").open("wb") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client,
    ):
        with KeptProcess(command, env, 10) as server:
            copier = threading.Thread(target=shutil.copyfileobj, args=(server.output, log))
            copier.start()
            wait_until_healthy(server, client)
            yield client
        copier.join()
        server.output.close()


def watch_under_load(folder, *flags):
    workspace = Workspace(folder)
    with serving(workspace, *flags) as client:
        options = "--duration=5m", "--interval=0.1", "--gpu=cpu", "--out=out"
        watcher = workspace.start("attach", client.base_url, *options)
        watcher.stderr.readline()
        statuses = overfill(client)
        time.sleep(0.5)  # a reading after the last request has its length
        watcher.terminate()
        watcher.communicate()
        page = client.get("/metrics").text
    (path,) = workspace.out.glob("*/record.json")
    record = json.loads(path.read_text())
    return SimpleNamespace(workspace=workspace, record=record, statuses=statuses, page=page)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return watch_under_load(tmp_path_factory.mktemp("attach"))


def test_the_advised_pool_serves_the_same_load_and_is_not_much_larger(seen, tmp_path):
    diagnosis = seen.record["diagnosis"]
    assert diagnosis["bottleneck"] == "kv_cache"
    size = diagnosis["remedies"][0]["settings"]["kv_cache_memory_bytes"]
    again = watch_under_load(tmp_path, f"--kv-cache-memory-bytes={size}").record
    assert (again["watch"]["preemptions"], again["watch"]["peak_running"]) == (0, 4)
    blocks = again["observed"]["kv_cache_blocks"]
    used = again["peak_kv_usage"] * (blocks - 1) * again["prediction"]["ranks"][0]["kv_block_bytes"]
    assert size <= 1.5 * used


def test_a_large_pool_with_a_small_batch_is_limited_by_the_batch(tmp_path):
    flags = "--kv-cache-memory-bytes=100M", "--max-num-seqs=2"
    diagnosis = watch_under_load(tmp_path, *flags).record["diagnosis"]
    assert diagnosis["bottleneck"] == "batch_limit"
    assert diagnosis["remedies"][0]["settings"]["max_num_seqs"] >= 4


def test_the_capacity_is_as_predicted_from_the_servers_own_flags(seen):
    record = seen.record
    assert (record["outcome"], record["warnings"], record["assumed_settings"]) == ("ok", [], [])
    for name in ("kv_cache_blocks", "kv_cache_tokens"):
        assert record["observed"][name] == record["predicted"][name] > 0


def test_it_sees_the_pool_fill_and_preempt(seen):
    watch = seen.record["watch"]
    assert (watch["timeline"][0]["running"], seen.record["peak_kv_usage"]) == (0, 1)
    assert watch["preemptions"] > 0 == watch["preemptions_before"]


def test_the_server_serves_nothing_but_its_own_clients(seen):
    served = (line for line in seen.page.splitlines() if "vllm:request_success_total{" in line)
    assert sum(float(line.split()[-1]) for line in served) == 4
    assert seen.statuses == [200] * 4


def test_its_log_gives_the_same_capacity_and_the_key_is_not_kept(seen):
    done = seen.workspace.kvscope("import", "vllm.log", "--json", "--out", "out")
    (record,) = json_lines(done)
    assert (record["outcome"], record["warnings"]) == ("ok", [])
    assert record["observed"]["kv_cache_tokens"] == seen.record["observed"]["kv_cache_tokens"]
    assert record["predicted"]["kv_cache_tokens"] == record["observed"]["kv_cache_tokens"]
    kept = (path.read_text() for path in seen.workspace.out.rglob("*") if path.is_file())
    assert KEY not in "".join(kept)
