import pytest

from profiler import api
from profiler.core.errors import InputError
from tests.support.logs import OUT_OF_MEMORY, tgi_log, vllm_line, vllm_log, vllm_opening

GIB = 2**30


def usage(percent):
    return vllm_line(f"Engine 000: Running: 1 reqs, GPU KV cache usage: {percent}%, Prefix")


def tokens_of(records):
    return [record.observed.kv_cache_tokens for record in records]


def test_what_a_log_states(read):
    (record,) = read([*vllm_log(max_num_seqs=32), usage(9.5), usage(41.5), usage(3.0)])
    assert (record.engine, record.engine_version) == ("vllm", "0.12.0")
    assert (record.model, record.made_by) == ("Qwen/Qwen3-8B", "import")
    assert record.settings == {"max_model_len": 8192, "max_num_seqs": 32}
    assert record.observed.weights_bytes == round(15.27 * GIB)
    assert (record.observed.cuda_graph_bytes, record.peak_kv_usage) == (GIB // 2, 0.415)
    assert record.observed.activation_bytes is None


def test_the_prediction_comes_once_the_gpu_is_known(read):
    (without,), (record,) = read(vllm_log()), read(vllm_log(), gpu="a10g")
    assert (without.predicted, without.notes) == (None, ("For a prediction, give --gpu.",))
    asked = api.predict("Qwen/Qwen3-8B", "a10g", engine_version="0.12.0", max_model_len=8192)
    assert record.predicted == asked.predicted


@pytest.mark.parametrize(("quantization", "is_predicted"), [(None, True), ("bitsandbytes", False)])
def test_a_quantized_copy_is_not_taken_for_its_namesake(read, quantization, is_predicted):
    log = vllm_log(model="/models/Qwen3-8B")
    config = f"with config: model='/models/Qwen3-8B', quantization={quantization}, seed=0"
    log.insert(2, vllm_line(f"Initializing a V1 LLM engine (v0.12.0) {config}"))
    (record,) = read(log, gpu="a10g")
    assert (record.predicted is not None) == is_predicted


def test_the_log_outranks_a_hint(read):
    (record,) = read(vllm_log(), engine_version="0.19.0", settings={"max_model_len": 100})
    assert (record.engine_version, record.settings["max_model_len"]) == ("0.12.0", 8192)
    assert len(record.warnings) == 2


def test_start_ups_that_follow_each_other(read):
    records = read([*vllm_opening(), OUT_OF_MEMORY, *vllm_log(), *tgi_log(), *vllm_opening()])
    assert [(record.engine, record.outcome) for record in records] == [
        ("vllm", "oom_load"),
        ("vllm", "ok"),
        ("tgi", "ok"),
        ("vllm", "incomplete"),
    ]


@pytest.mark.parametrize("ending", [vllm_log()[3:], [vllm_line(OUT_OF_MEMORY, "ERROR")], []])
def test_a_container_that_restarts_has_the_same_process_ids(read, ending):
    first = [*vllm_opening(max_num_seqs=32), *ending]
    (alone,) = read(first)
    records = read([*first, *(line.replace(" 03:", " 04:") for line in first)])
    assert [(each.outcome, each.settings, each.observed) for each in records] == [
        (alone.outcome, alone.settings, alone.observed)
    ] * 2


@pytest.mark.parametrize("sizes", [(2.25, 4.5), (4.5, 2.25)])
def test_the_tightest_data_parallel_engine_counts(read, sizes):
    lines = [
        vllm_line(text, process=f"EngineCore_DP{n} pid=1{n}")
        for n, size in enumerate(sizes)
        for text in (
            f"Available KV cache memory: {size} GiB",
            f"GPU KV cache size: {size * GIB / 147_456:,.0f} tokens",
        )
    ]
    by_step = [*vllm_opening()[:2], *lines[::2], *lines[1::2]]
    (record,) = read(by_step)
    assert (record.observed.kv_cache_bytes, tokens_of([record])) == (2.25 * GIB, [16_384])


def test_a_count_from_before_the_final_sizing_is_dropped(read):
    (record,) = read([*vllm_log()[:-1], vllm_line("Extended KV cache to 1024 blocks (2.25 GiB).")])
    assert (record.observed.kv_cache_bytes, tokens_of([record])) == (2.25 * GIB, [None])


@pytest.mark.parametrize("hint", [{"gpu": "t4"}, {"model": "Qwen/Qwen3-32B"}])
def test_a_hint_that_the_log_rules_out_is_a_warning(read, hint):
    (record,) = read(vllm_log(), **hint)
    assert record.warnings[0].endswith(f"Check --{next(iter(hint))}.")
    assert "of the GPU" not in record.diagnosis.summary


def test_start_ups_that_are_interleaved(read):
    pairs = zip(vllm_log(16_384), vllm_log(32_768), strict=True)
    lines = [line for one, other in pairs for line in (f"a-1  | {one}", f"b-1  | {other}")]
    assert tokens_of(read(lines)) == [16_384, 32_768]


def test_the_tightest_rank_counts(read):
    ranks = [
        vllm_line(f"Available KV cache memory: {size} GiB", process=f"Worker_TP{n} pid=1{n}")
        for n, size in enumerate([0.5, -1.25])
    ]
    known_outcome = "ValueError: No available memory for the cache blocks."
    (record,) = read([*vllm_opening(tensor_parallel_size=2), *ranks, known_outcome])
    assert (record.outcome, record.limiting_rank) == ("no_memory_for_cache", 1)
    assert record.observed.kv_cache_bytes == -record.diagnosis.shortfall_bytes == -1.25 * GIB


def test_a_pool_that_the_log_rounds_to_zero_has_no_size(read):
    (record,) = read(vllm_log(16))
    assert (record.observed.kv_cache_tokens, record.observed.kv_cache_bytes) == (16, None)


@pytest.mark.parametrize(("last", "outcome"), [("", "ok"), ("OSError: port in use", "error")])
def test_a_log_that_ends_once_the_engine_is_ready(read, last, outcome):
    ready = "vllm cache_config_info with initialization after num_gpu_blocks is: 1536"
    (record,) = read([*vllm_log()[:-1], vllm_line(ready, process="APIServer pid=1"), last])
    assert record.outcome == outcome


@pytest.mark.parametrize("error", [OUT_OF_MEMORY, "RuntimeError: out of memory"])
def test_running_out_after_the_start_is_a_failure_under_load(read, error):
    (record,) = read([*vllm_log(), "ValueError: too long", usage(99.0), vllm_line(error, "ERROR")])
    assert (record.outcome, record.observed.kv_cache_tokens) == ("oom_serving", 24_576)


@pytest.mark.parametrize(
    "line", ["GPU KV cache size: plenty", "KV cache now takes 3.5 GiB", "KV cache size is 12 pages"]
)
def test_a_line_that_is_half_understood_is_a_warning(read, line):
    (record,) = read([*vllm_opening(), vllm_line(line)])
    assert record.warnings == (f"A line about memory was not understood: {line}",)


def test_advice_about_the_kv_cache_is_no_warning(read):
    advice = vllm_line("Raise it from 0.8 to 0.9 to keep the same KV cache size.")
    assert read([*vllm_opening(), advice])[0].warnings == ()


def test_the_batch_limit_of_a_tgi_without_a_pool_is_no_capacity(read):
    assert tokens_of(read(tgi_log(16_000))) == [None]


def test_tgis_key_is_not_kept(read, tmp_path):
    (record,) = read(tgi_log(), out=tmp_path / "out")
    assert record.settings == {"max_model_len": 4000}
    assert not any("sesame" in path.read_text() for path in (tmp_path / "out").glob("*/*"))


def test_importing_again_adds_nothing_but_what_is_new(read, tmp_path):
    out = tmp_path / "out"
    for log in (vllm_log(), vllm_log(), [*vllm_log(), usage(50.0)], vllm_log()):
        read(log, out=out)
    (stored,) = api.load_records(out)
    assert stored.peak_kv_usage == 0.5
    read(vllm_log(8192), out=out)
    assert sorted(tokens_of(api.load_records(out))) == [8192, 24_576]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has nothing in it"),
        (b"GET /index.html 200\n", "has nothing in it"),
        (OUT_OF_MEMORY.encode(), "Add --engine vllm"),
        (b"PK\x03\x04", "Unpack it first"),
    ],
)
def test_what_is_no_log(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
