import json
import os
import signal

import pytest

from profiler.capture.external_server import Remote
from profiler.runner import attach as watching
from tests.support import tgi_stand_in
from tests.support.cli import json_lines
from tests.support.pages import PageServer, vllm_metrics, vllm_pages

GIB = 2**30
HYBRID = "google/gemma-3-27b-it"


@pytest.fixture
def serve(monkeypatch):
    for name in ("KVSCOPE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    servers = []
    yield lambda *args: servers.append(PageServer(*args)) or servers[-1]
    for server in servers:
        server.stop()


@pytest.fixture
def attach(kvscope, monkeypatch):
    """Time is the test's own, so the count of readings is certain."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr("profiler.runner.attach.time", Clock())
    return lambda url, *args, **options: kvscope("attach", url, "--duration=3", *args, **options)


@pytest.fixture
def record_of(serve, attach):
    return lambda pages, *args: json.loads(attach(serve(pages).url, "--json", *args).out)


def test_capacity_use_and_preemptions_over_time(record_of):
    moments = [(0.0, 5, 0), (0.1, 5, 1), (0.9, 6, 7), (0.5, 9, 4), (0.2, 9, 2)]
    record = record_of(vllm_pages([vllm_metrics(*each) for each in moments]), "--gpu", "h100")
    observed, watch = record["observed"], record["watch"]
    assert (record["model"], record["engine_version"]) == ("Qwen/Qwen3-8B", "0.19.0")
    assert (observed["kv_cache_tokens"], observed["max_concurrency"]) == (32_768, 4)
    assert [each["kv_usage"] for each in watch["timeline"]] == [0.1, 0.9, 0.5, 0.2]
    assert (record["peak_kv_usage"], watch["peak_running"]) == (0.9, 7)
    assert (watch["preemptions"], watch["preemptions_before"]) == (4, 5)
    assert record["predicted"]["kv_cache_tokens"] > 0
    assert "max_num_seqs" in record["assumed_settings"]


def test_the_stored_record_reports_like_any_other(serve, attach, kvscope):
    server = serve(vllm_pages(vllm_metrics(0.25, 3)))
    shown = attach(server.url, "--out", "out").out
    assert "3 preemptions since the server started" in shown
    assert kvscope("report", "out").out == shown
    assert set(server.requests) == {"/metrics", "/version", "/v1/models"}


@pytest.mark.parametrize("route", ["", "/", "/v1", "/v1/chat/completions", "/metrics?x=1"])
def test_any_of_its_routes_names_the_server(serve, attach, route):
    server = serve(vllm_pages())
    done = attach(server.url.removeprefix("http://") + route, "--json")
    assert json.loads(done.out)["origin"] == server.url


def test_blocks_are_not_taken_for_the_tokens_of_a_hybrid(record_of):
    record = record_of(vllm_pages(model=HYBRID))
    assert (record["observed"]["kv_cache_blocks"], record["observed"]["kv_cache_tokens"]) == (
        2048,
        None,
    )
    stated = vllm_pages(vllm_metrics(kv_cache_size_tokens=9000), HYBRID, "0.35.0")
    assert record_of(stated)["observed"]["kv_cache_tokens"] == 9000


@pytest.mark.parametrize("labels", [{}, {"kv_cache_size_tokens": 16_384}], ids=["0.19", "0.35"])
def test_the_blocks_of_data_parallel_engines_are_their_sum(record_of, labels):
    page = vllm_metrics(0.5, engines=2, **labels).replace("0.5\n", "0.25\n", 1)
    record = record_of(vllm_pages(page), "--gpu", "2xh100")
    assert (record["gpu"], record["prediction"]["gpu"]) == ("h100", "H100 SXM")
    assert record["settings"]["data_parallel_size"] == 2
    observed, server = record["observed"], record["server_pool"]
    assert (observed["kv_cache_blocks"], observed["kv_cache_tokens"]) == (1024, 16_384)
    assert (server["kv_cache_blocks"], server["kv_cache_tokens"]) == (2048, 32_768)
    assert [each["peak_kv_usage"] for each in record["engine_pools"]] == [0.25, 0.5]
    assert (record["peak_kv_usage"], server["peak_kv_usage"]) == (0.5, 0.375)


@pytest.mark.parametrize(
    ("pages", "warning"),
    [
        (vllm_pages(model="private/model"), "too high for a hybrid"),
        (vllm_pages(vllm_metrics(engines=2)), "2 data-parallel engines"),
        (vllm_pages(404), "--disable-log-stats"),
        (vllm_pages([vllm_metrics(), vllm_metrics(), 503]), "no answer to 3 of 4 readings"),
        (vllm_pages([*[vllm_metrics(preemptions=9)] * 2, vllm_metrics()]), "restarted"),
        (vllm_pages([vllm_metrics(), vllm_metrics(preemptions="NaN")]), "no answer to 4 of 4"),
    ],
)
def test_what_cannot_be_trusted_is_a_warning(record_of, pages, warning):
    assert warning in " ".join(record_of(pages)["warnings"])


@pytest.mark.parametrize(("release", "tokens"), [("2.2.0", 32_768), ("3.3.7", None)])
def test_tgi(record_of, release, tokens):
    args = tgi_stand_in.parse_args(release, ["--hostname", "127.0.0.1", "--model-id", "a/b"])
    info = json.dumps(tgi_stand_in.info(release, args))
    record = record_of({"/info": info, "/metrics": "tgi_batch_current_size 3\n"})
    assert (record["engine"], record["model"]) == ("tgi", "a/b")
    assert (record["observed"]["kv_cache_tokens"], record["watch"]["peak_running"]) == (tokens, 3)
    assert record["peak_kv_usage"] is None


def test_the_key_comes_from_the_environment_and_is_never_kept(
    serve, attach, monkeypatch, workspace
):
    key = "open-sesame-1234"
    server = serve(vllm_pages(vllm_metrics(echo=key)), key)
    assert "Put its API key in KVSCOPE_API_KEY" in attach(server.url, status=2).err
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    assert "Check the API key" in attach(server.url, status=2).err
    monkeypatch.setenv("MINE", key)
    done = attach(server.url, "--api-key-env", "MINE", "--out", "out", "--json")
    kept = [path.read_text() for path in workspace.out.rglob("*") if path.is_file()]
    assert kept
    assert key not in "".join([*done, *kept])
    assert key not in attach(server.url, "--api-key-env", key, status=2).err


@pytest.mark.parametrize(
    ("page", "status", "advice"),
    [
        ("<html>", 2, "not that of a gateway"),
        (302, 2, "HTTP 302"),
        (503, 3, "once the server is ready"),
    ],
)
def test_what_is_no_engine_is_refused(serve, attach, page, status, advice):
    server = serve(dict.fromkeys([*vllm_pages(), "/info"], page))
    assert advice in attach(server.url, status=status).err
    assert "/elsewhere" not in server.requests


def test_a_server_that_is_gone(serve, attach):
    server = serve({})
    server.stop()
    assert f"Cannot reach {server.url}" in attach(server.url, status=3).err


@pytest.mark.parametrize("args", [["ftp://"], ["http://"], ["127.0.0.1:99999"], [""]])
def test_a_bad_address(attach, args):
    assert "like http://localhost:8000" in attach(*args, status=2).err


@pytest.mark.slow
def test_nvml_is_read_on_the_gpu_that_lists_the_server(serve, gpu_workspace, nvml):
    server = serve(vllm_pages())

    def record(*args):
        return json_lines(
            gpu_workspace.kvscope("attach", server.url, "--duration=0", "--json", *args)
        )[0]

    nvml.devices[0].set_used(70 * GIB)
    assert "--gpus" in record()["unknown"]["device_peak_bytes"]
    assert "cannot be ruled out" in record("--gpus", "0")["warnings"][0]
    nvml.devices[1].allocate(20 * GIB, pid=os.getpid())
    found = record()
    assert (found["observed"]["device_peak_bytes"], found["warnings"]) == (20 * GIB, [])
    assert found["prediction"]["gpu_total_bytes"] == found["gpu_total_bytes"]


@pytest.mark.slow
def test_an_interrupt_keeps_what_was_seen(serve, workspace):
    child = workspace.start("attach", serve(vllm_pages()).url, "--duration=1h", "--out", "out")
    assert "in use" in child.stderr.readline()
    child.send_signal(signal.SIGINT)
    stdout, stderr = child.communicate()
    assert (child.returncode, "Traceback" in stderr) == (130, False)
    assert workspace.kvscope("report", "out").stdout == stdout


def test_a_change_of_server_ends_the_watch(serve, attach):
    other = vllm_metrics(usage=0.9, num_gpu_blocks=64)
    server = serve(vllm_pages([*[vllm_metrics(usage=0.1)] * 3, other]))
    record = json.loads(attach(server.url, "--json").out)
    assert (record["observed"]["kv_cache_blocks"], record["peak_kv_usage"]) == (2048, 0.1)
    assert any("it restarted, or several servers" in each for each in record["warnings"])


def test_a_slow_server_is_not_waited_for_past_the_duration(serve, attach, monkeypatch):
    get, ends = Remote.get, []

    def slow_get(remote, path, within_s=None):
        if within_s is None:
            return get(remote, path)
        watching.time.sleep(within_s)
        ends.append(watching.time.monotonic())
        raise ConnectionError

    monkeypatch.setattr(Remote, "get", slow_get)
    attach(serve(vllm_pages()).url)
    assert ends == [3 + 2]


def advice(serve, attach, *pages, options=("--gpu", "h100"), version="0.19.0"):
    """The pool has 2,048 blocks of 16 tokens, unless a page says otherwise."""
    server = serve(vllm_pages(list(pages), version=version))
    record = json.loads(attach(server.url, *options, "--json").out)
    return record["diagnosis"]


def test_a_full_pool_gets_sized_changes_best_first(serve, attach):
    page = vllm_metrics(0.99, 48_000, 32, waiting=16, finished=(500, 900, 124))
    found = advice(serve, attach, page)
    assert (found["bottleneck"], found["needed_tokens"]) == ("kv_cache", 48 * 1024)
    larger, narrower, replicas, smaller_batch = found["remedies"]
    assert 0.9 < larger["settings"]["gpu_memory_utilization"] <= 0.95
    assert narrower["settings"].get("kv_cache_dtype") == "fp8"
    assert all(each["capacity_tokens"] >= 48 * 1024 for each in (larger, narrower, replicas))
    assert (replicas["replicas"], smaller_batch["settings"]) == (2, {"max_num_seqs": 29})


def test_where_no_setting_is_enough_replicas_come_first(serve, attach):
    found = advice(serve, attach, vllm_metrics(0.99, 9, 32, waiting=180, finished=(500, 900, 124)))
    assert found["remedies"][0]["replicas"] == 8
    assert "which is not enough" in found["remedies"][1]["text"]


def test_a_queue_beside_a_pool_with_room_is_the_batch_limit(serve, attach):
    found = advice(serve, attach, vllm_metrics(0.05, 0, 4, waiting=16, finished=(500, 400, 112)))
    assert (found["bottleneck"], found["remedies"][0]["settings"]) == (
        "batch_limit",
        {"max_num_seqs": 22},
    )
    assert "more KV cache alone would not help" in found["summary"]


@pytest.mark.parametrize(
    ("usage", "preemptions", "finished", "bottleneck"),
    [(0.01, 0, 20, "oversized"), (0.6, 0, 20, "none"), (0.01, 7, 20, "none"), (0.01, 0, 1, None)],
)
def test_a_server_without_pressure(serve, attach, usage, preemptions, finished, bottleneck):
    pages = [
        vllm_metrics(
            usage, preemptions, 4, finished=(1 + n * finished, 400, 112), num_gpu_blocks=10_000
        )
        for n in range(5)
    ]
    found = advice(serve, attach, *pages)
    assert found["bottleneck"] == bottleneck
    sizes = [each["capacity_tokens"] for each in found["remedies"]]
    assert [8192 < size < 16_384 for size in sizes] == [True] * (bottleneck == "oversized")


def steady(usage, running, prompt=400):
    return [
        vllm_metrics(usage, 0, running, finished=(1 + 20 * n, prompt, 112), num_gpu_blocks=10_000)
        for n in range(5)
    ]


def test_an_old_release_shrinks_its_pool_through_the_utilization(serve, attach):
    (remedy,) = advice(serve, attach, *steady(0.01, 4), version="0.9.2")["remedies"]
    assert remedy["settings"] == {"gpu_memory_utilization": 0.64}  # 20.7 of 79 GiB less


def test_without_the_gpu_an_oversized_pool_still_gets_a_size(serve, attach):
    (remedy,) = advice(serve, attach, *steady(0.01, 4), options=())["remedies"]
    assert 8192 < remedy["capacity_tokens"] < 16_384


@pytest.mark.parametrize(("usage", "opening"), [(0.6, "Neither"), (0.97, "Nothing limits")])
def test_what_the_pool_held_needs_no_more_than_the_pool(serve, attach, usage, opening):
    found = advice(serve, attach, *steady(usage, 64, prompt=7000))
    assert (found["needed_tokens"], found["bottleneck"]) == (round(usage * 160_000), "none")
    assert found["summary"].startswith(opening)


def test_a_batch_is_full_though_some_requests_have_just_finished(serve, attach):
    pages = [vllm_metrics(0.2, 0, running, waiting=99) for running in (250, 256, 252, 249, 251)]
    assert advice(serve, attach, *pages)["bottleneck"] == "batch_limit"


def test_an_idle_server_was_watched_too_little(serve, attach):
    output = attach(serve(vllm_pages()).url).out
    assert output.startswith("The bottleneck is unknown, since the watch saw no request.")


def test_a_plan_takes_the_traffic_that_was_watched(serve, attach, kvscope):
    page = vllm_metrics(0.99, 9, 32, waiting=180, finished=(500, 900, 124))
    attach(serve(vllm_pages(page)).url, "--out", "seen")
    typed = ("Qwen/Qwen3-8B", "--context=8192", "--concurrency=212", "--typical-length=1024")
    assert kvscope("plan", "--traffic", "seen").out == kvscope("plan", *typed).out
