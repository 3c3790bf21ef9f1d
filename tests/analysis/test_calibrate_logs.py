"""Calibration on logs that lack some of what a prediction needs. Their figures are made up."""

import json

import pytest

from profiler import api
from profiler.api.calibration import calibrate
from profiler.architecture import load_config
from profiler.core.errors import InputError
from profiler.estimate import load_calibration
from profiler.records import measured_starts
from tests.support.logs import READY, text_of, vllm_line, vllm_log
from tests.support.shared import SHARED, needs_shared

TOKENS = 16_384
NON_TORCH = {"non_torch_bytes"}


def fragment(weights=15.27, free=21.6, total=21.98):
    """It shows how the memory was split, but not the arguments."""
    texts = (
        "Initializing a V1 LLM engine (v0.12.0) with config: model='Qwen/Qwen3-8B', "
        "max_seq_len=8192, pipeline_parallel_size=1, enforce_eager=False",
        f"Model loading took {weights} GiB memory and 3.0 seconds",
        "Directly load the compiled graph(s) from the cache",
        f"GPU KV cache size: {TOKENS:,} tokens",
        f"Free memory on device ({free}/{total} GiB) on startup. Desired GPU memory utilization "
        f"is (0.9, {0.9 * total:.2f} GiB). Actual usage is {weights} GiB for weight, 2.1 GiB for "
        "peak activation, 0.15 GiB for non-torch memory, and 0.5 GiB for CUDAGraph memory. ",
    )
    return [*map(vllm_line, texts), READY]


def renamed(name, lines=None):
    return [line.replace("Qwen/Qwen3-8B", name) for line in lines or vllm_log(TOKENS)]


@pytest.fixture
def logs(tmp_path):
    def write(*contents):
        (folder := tmp_path / "logs").mkdir(exist_ok=True)
        for number, lines in enumerate(contents):
            (folder / f"{number}.log").write_text(text_of(lines))
        return folder

    return write


@pytest.fixture
def used(tmp_path):
    def run(*sources, compile_cache=None, fetch_configs=False, **overrides):
        options = {"compile_cache": compile_cache, "fetch_configs": fetch_configs}
        return calibrate(sources, tmp_path / "mine.json", overrides=overrides, **options).dataset

    return run


def figures_of(dataset):
    (observation,) = dataset.observations
    return observation.fitted_figures(load_calibration())


def test_a_log_and_its_stored_record_take_the_same_options(logs, used, tmp_path):
    folder = logs(vllm_log(TOKENS))
    api.import_logs(folder, out=tmp_path / "seen")
    files = []
    for source in (folder, tmp_path / "seen"):
        with pytest.raises(InputError, match=r"To admit up to 1 more run, add --gpu\."):
            used(source)
        assert figures_of(used(source, gpu="2xa10g")) == {"non_torch_bytes", "cuda_graph_bytes"}
        files.append((tmp_path / "mine.json").read_text())
    assert files[0] == files[1]
    both = used(folder, tmp_path / "seen", gpu="a10g")
    assert (len(both.observations), both.left_out) == (1, {"the same start was given twice.": 1})


def test_only_the_figures_that_do_not_depend_on_a_missing_setting_are_used(logs, used):
    folder = logs(fragment())
    part = used(folder)
    assert figures_of(part) == {"non_torch_bytes", "context_bytes"}
    assert part.observations[0].setup.gpu == "A10G"
    assert "kv_cache_tokens" not in part.observations[0].score(load_calibration()).figures
    assert "--set max_num_seqs=VALUE" in next(part.messages())
    whole = used(folder, settings={"max_num_seqs": 256, "max_num_batched_tokens": 2048})
    assert figures_of(whole) - figures_of(part) == {"activation_bytes", "cuda_graph_bytes"}
    assert list(whole.messages()) == []


def test_an_assumed_layout_needs_the_weights_to_confirm_it(logs, used):
    with pytest.raises(InputError, match=r"weights do not confirm .* tensor_parallel_size"):
        used(logs(fragment(weights=7.64)))


def test_memory_that_another_process_held_is_not_taken_for_the_context(logs, used):
    assert figures_of(used(logs(fragment(free=19.9)))) == NON_TORCH


def test_an_option_never_replaces_what_a_log_shows(logs, used):
    dataset = used(logs(fragment()), gpu="h100", engine_version="0.19.0", compile_cache="cold")
    (observation,) = dataset.observations
    assert (observation.setup.gpu, observation.setup.version) == ("A10G", "0.12.0")
    assert observation.start.request.compile_cache == "warm"


def test_a_setting_is_given_only_to_a_log_that_does_not_list_its_arguments(logs, used):
    settings = {"max_num_seqs": 64, "cudagraph_mode": "PIECEWISE"}
    dataset = used(logs(fragment(), vllm_log(TOKENS)), gpu="a10g", settings=settings)
    asked = [each.start.request.settings for each in dataset.observations]
    found = [(each.max_num_seqs, each.cudagraph_mode) for each in asked]
    assert found == [(64, "PIECEWISE"), (None, None)]


def test_a_record_that_was_imported_for_the_wrong_card_is_left_out(logs, used, tmp_path):
    api.import_logs(logs(fragment()), out=tmp_path / "seen", gpu="h100")
    with pytest.raises(InputError, match="another total than 'h100' has"):
        used(tmp_path / "seen")


def test_the_option_that_admits_the_most_runs_is_named(logs, used):
    def without_cache(seqs):
        lines = vllm_log(TOKENS, max_num_seqs=seqs)
        return [line for line in lines if "graph" not in line.lower()]

    def old(lines):
        return [line.replace("0.12.0", "0.13.0") for line in lines]

    folder = logs(
        vllm_log(TOKENS), renamed("/models/a"), old(without_cache(8)), old(without_cache(9))
    )
    first = used(folder, gpu="a10g")
    assert next(first.messages()) == "To admit up to 2 more runs, add --compile-cache."
    second = used(folder, gpu="a10g", compile_cache="cold")
    assert len(second.observations) == len(first.observations) + 2
    assert second.best_options() == (("--model for /models/a",), 1)


def test_one_model_for_many_logs_is_taken_only_where_the_weights_agree(logs, used):
    other = [line.replace("15.27", "13.5") for line in renamed("/models/b")]
    dataset = used(logs(renamed("/models/a"), other), gpu="a10g", model="Qwen/Qwen3-8B")
    assert len(dataset.observations) == 1
    assert dataset.left_out == {"its weights do not confirm what was assumed for model.": 1}


def test_the_hub_is_asked_only_on_request_and_only_for_its_own_ids(logs, used, monkeypatch):
    asked = []

    def fetch(model):
        asked.append(model)
        return load_config("Qwen/Qwen3-8B")

    monkeypatch.setattr(measured_starts, "load_config", fetch)
    folder = logs(
        renamed("acme/tuned"), renamed("acme/tuned", vllm_log(TOKENS + 16)), renamed("/a/b")
    )
    with pytest.raises(InputError, match="2 more runs, add --fetch-configs"):
        used(folder, gpu="a10g")
    assert asked == []
    assert len(used(folder, gpu="a10g", fetch_configs=True).observations) == 2
    assert asked == ["acme/tuned"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"port": 9000, "enable_prompt_tokens_details": True},
        {"attention_backend": "TRITON_ATTN"},
        {"a_flag_of_a_later_release": 3},
        {"enable_lora": True},
        {"data_parallel_size": 2},
    ],
    ids=lambda each: next(iter(each)),
)
def test_these_arguments_exclude_no_figure(logs, used, arguments):
    dataset = used(logs(vllm_log(TOKENS, **arguments)), gpu="a10g")
    assert figures_of(dataset) == {"non_torch_bytes", "cuda_graph_bytes"}


def test_an_argument_whose_memory_is_left_out_excludes_the_run(logs, used):
    with pytest.raises(InputError, match="--enable-dbo takes memory that is not modelled"):
        used(logs(vllm_log(TOKENS, enable_dbo=True)), gpu="a10g")


def test_the_log_of_a_simulated_start_is_left_out(logs, used):
    marked = [line.replace("] ", "] [simulated by kvscope] ", 1) for line in vllm_log(TOKENS)]
    with pytest.raises(InputError, match="it was simulated"):
        used(logs(marked), gpu="a10g")


def test_exported_records_are_a_source(logs, used, tmp_path):
    (record,) = api.import_logs(logs(fragment()))
    (path := tmp_path / "records.jsonl").write_text(record.model_dump_json())
    assert figures_of(used(path)) == {"non_torch_bytes", "context_bytes"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.jsonl", 'a.jsonl:1: a measurement needs "request"'),
        ("a.log", "nothing in it from a start"),
    ],
)
def test_a_source_that_is_neither_a_log_nor_measurements_is_explained(
    used, tmp_path, name, message
):
    (tmp_path / name).write_text('{"request": {}}')
    with pytest.raises(InputError, match=message):
        used(tmp_path / name)


def test_an_unknown_gpu_is_said_to_need_a_total(logs, tmp_path):
    said, folder = [], logs(fragment(), vllm_log(TOKENS))
    options = {"overrides": {"gpu": "A30"}, "on_message": said.append}
    (observation,) = calibrate([folder], tmp_path / "mine.json", **options).dataset.observations
    assert observation.setup.gpu == "A30"
    assert said[0].startswith("--gpu applies only to logs that show their total memory. Unknown")


@needs_shared
def test_published_logs_are_fitted_with_two_options(tmp_path):
    sources = sorted((SHARED / "field" / "logs").glob("field-a40-*"))
    overrides = {"gpu": "a40", "engine_version": "0.25.0"}
    calibrate(sources, tmp_path / "mine.json", overrides=overrides)
    written = json.loads((tmp_path / "mine.json").read_text())
    assert written["runs"] == len(sources) == 5
    assert written["errors"]["kv_cache_tokens"]["after"]["p90"] < 0.01
