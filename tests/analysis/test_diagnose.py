"""Advice for failed starts. A change that claims to be checked must start by the model too."""

from itertools import product

import pytest

from profiler import api
from profiler.analysis.diagnose import diagnose
from profiler.architecture import load_config
from profiler.core.figures import Outcome
from profiler.core.settings import Settings
from profiler.engines.base.log_failure import read_failure_details
from profiler.engines.vllm.log_rules import LOG_FORMAT
from profiler.estimate import read_request
from tests.support.logs import OUT_OF_MEMORY, text_of, tgi_log, vllm_line, vllm_log, vllm_opening
from tests.support.records import make_record

GIB = 2**30
MODEL = "Qwen/Qwen3-8B"
TOO_SMALL = (
    "ValueError: To serve at least one request with the models's max seq len (40960), (5.62 GiB "
    "KV cache is needed, which is larger than the available KV cache memory (2.50 GiB). Based on "
    "the available memory, the estimated maximum model length is 18192."
)
NOT_FREE = (
    "ValueError: Free memory on device (18.9/21.98 GiB) on startup is less than desired GPU "
    "memory utilization (0.9, 19.78 GiB)."
)
LOADED = vllm_log()[3]
LOGS = {
    "oom_load": ("Qwen/Qwen3-14B", {}, [OUT_OF_MEMORY]),
    "kv_cache_too_small": (MODEL, {}, [LOADED, TOO_SMALL]),
    "insufficient_free_memory": (MODEL, {"max_model_len": 2048}, [NOT_FREE]),
    "oom_graph_capture": (
        MODEL,
        {"max_model_len": 8192, "gpu_memory_utilization": 0.98},
        [*vllm_log(28_672)[3:7], vllm_line("Capturing CUDA graphs"), OUT_OF_MEMORY],
    ),
}


@pytest.fixture
def imported(tmp_path):
    def call(lines, **hints):
        (tmp_path / "log").write_text(text_of(lines))
        return api.import_logs(tmp_path / "log", **hints)[0]

    return call


@pytest.fixture
def advice(imported):
    def call(outcome, model=None):
        own, settings, lines = LOGS[outcome]
        record = imported([*vllm_opening(model or own, **settings), *lines], gpu="a10g")
        assert record.outcome == outcome
        return record.diagnosis

    return call


def changes(diagnosis):
    return {k: v for each in reversed(diagnosis.remedies) for k, v in each.settings.items()}


@pytest.mark.parametrize("outcome", LOGS)
def test_each_checked_change_starts(advice, outcome):
    model, settings, _ = LOGS[outcome]
    remedies = advice(outcome).remedies
    checked = [each.settings for each in remedies if each.checked_by == "model" and each.settings]
    assert checked
    for change in checked:
        asked = settings | change
        assert api.predict(model, "a10g", engine_version="0.12.0", **asked).outcome == "ok", change


@pytest.mark.parametrize("model", [MODEL, "private/model"])
def test_a_small_pool_calls_for_a_context_that_it_holds(advice, model):
    diagnosis = advice("kv_cache_too_small", model)
    assert diagnosis.stage == "kv_allocation"
    assert diagnosis.shortfall_bytes == pytest.approx(3.12 * GIB, abs=2)
    assert 0.95 * 18_192 < changes(diagnosis)["max_model_len"] <= 18_192
    assert changes(diagnosis).get("gpu_memory_utilization", 1) > 0.9


@pytest.mark.parametrize("model", [MODEL, "private/model"])
def test_running_out_with_the_pool_in_place_calls_for_a_smaller_one(advice, model):
    diagnosis = advice("oom_graph_capture", model)
    assert (diagnosis.stage, diagnosis.shortfall_bytes >= 0.75 * GIB) == ("graph_capture", True)
    assert changes(diagnosis)["gpu_memory_utilization"] * 21.98 < 0.98 * 21.98 - 0.75


def test_weights_that_do_not_fit_are_not_mended_by_the_pool(advice):
    diagnosis = advice("oom_load")
    assert changes(diagnosis)["tensor_parallel_size"] == 2
    assert "gpu_memory_utilization" not in changes(diagnosis)


def test_a_busy_gpu_calls_for_a_share_that_is_free(advice):
    diagnosis = advice("insufficient_free_memory")
    (share,) = changes(diagnosis).values()
    assert 15.27 < share * 21.98 < 18.9
    assert "3.08 GiB in other use" in diagnosis.remedies[0].text


def test_tgi_is_advised_in_its_own_flags(imported):
    refusal = "Error: Not enough memory to handle 8000 prefill tokens. You need to decrease "
    record = imported([*tgi_log()[:-2], f"{refusal}`--max-batch-prefill-tokens`"])
    assert record.diagnosis.remedies[0].text == "Lower --max-batch-prefill-tokens from 8000."


def test_an_error_that_is_not_about_memory_gets_no_memory_advice(imported):
    diagnosis = imported([*vllm_opening(), "OSError: no such model"], gpu="a10g").diagnosis
    assert (diagnosis.remedies, diagnosis.shortfall_bytes) == ((), None)


def test_a_cpu_without_room_for_a_pool_is_told_how_to_size_one(imported):
    lines = [*vllm_opening(dtype="float32"), "ValueError: No available memory for the cache blocks"]
    remedies = imported(lines, gpu="cpu").diagnosis.remedies
    assert any("VLLM_CPU_KVCACHE_SPACE" in each.text for each in remedies)


def test_a_pool_that_could_not_be_allocated_is_not_called_a_warm_up(imported):
    trace = '  File "/vllm/worker.py", line 1, in initialize_from_config'
    diagnosis = imported([*vllm_log()[:7], trace, OUT_OF_MEMORY]).diagnosis
    assert (diagnosis.stage, "warm-up" in diagnosis.summary) == ("kv_allocation", False)


def test_a_healthy_start_says_what_its_pool_holds(imported):
    assert imported(vllm_log(), gpu="a10g").diagnosis.summary == (
        "3.38 GiB (15% of the GPU) is a KV pool, reserved whether or not requests use it. "
        "It holds 24,576 tokens: 3.00 requests of 8,192."
    )


def test_the_tokens_that_an_old_release_logs_for_a_hybrid_are_not_passed_on():
    observed = {"kv_cache_tokens": 10_000, "max_concurrency": 5.0}
    record = make_record(observed=observed, settings={"max_model_len": 8000})
    assert "about 40,000 tokens" in diagnose(record, None, None, None).summary


MODELS = (MODEL, "Qwen/Qwen3-32B")
SET_UPS = [
    ("vllm", version, gpu) for version in ("0.6.3", "0.19.0", "0.35.0") for gpu in ("t4", "h100")
] + [
    ("vllm", "0.35.0", "cpu"),
    ("tgi", "2.2.0", "a10g"),
    ("tgi", "3.3.7", "h100"),
    ("transformers", "5.27.1", "a10g"),
    ("transformers", "5.27.1", "cpu"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "version", "gpu"), SET_UPS)
def test_every_failure_of_every_engine_gets_settings_that_it_takes(engine, version, gpu):
    failures = [each for each in Outcome if each is not Outcome.OK]
    for outcome, reason, model in product(failures, (OUT_OF_MEMORY, TOO_SMALL, NOT_FREE), MODELS):
        subject = {"engine": engine, "engine_version": version, "model": model}
        request = read_request(subject | {"gpu": gpu, "settings": {"max_model_len": 4096}})
        failure = read_failure_details(reason, LOG_FORMAT)
        record = make_record(**subject, outcome=outcome, failure=failure, observed={})
        diagnosis = diagnose(record, request, load_config(model), None)
        for remedy in diagnosis.remedies if diagnosis else ():
            assert Settings.parse(remedy.settings).given().keys() == remedy.settings.keys()
