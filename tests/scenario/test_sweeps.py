from pathlib import Path

import numpy as np
import pytest

from profiler.core.errors import InputError
from profiler.core.spec import RunSpec
from profiler.scenario import scenario_from_dict


def settings_of(scenario):
    return [run.settings.given() for run in scenario.runs]


def test_a_model_alone_is_one_run_with_every_default(load):
    scenario = load("")
    assert (scenario.name, scenario.runs, scenario.notes) == (
        "s",
        (RunSpec(model="org/model"),),
        (),
    )


def test_the_last_axis_changes_fastest_and_repeats_are_adjacent(load):
    runs = load("sweep: {tp: [2, 1], batch_size: [4, 8]}\nrepeats: 2").runs
    assert [(r.settings.tensor_parallel_size, r.settings.max_num_seqs, r.repeat) for r in runs] == [
        (tp, batch, repeat) for tp in (2, 1) for batch in (4, 8) for repeat in (0, 1)
    ]


def test_an_axis_overrides_the_shared_setting_and_null_unsets_it(load):
    scenario = load("settings: {batch_size: 4, dtype: half}\nsweep: {max-num-seqs: [8, null]}")
    assert settings_of(scenario) == [{"max_num_seqs": 8, "dtype": "float16"}, {"dtype": "float16"}]


def test_model_version_and_compile_cache_are_axes(load):
    text = """
        engine: {version: 0.35.0, command: my-vllm serve}
        compile_cache: warm
        sweep: {model: [a/x, a/y], engine-version: [0.20, null], compile_cache: [COLD, null]}
    """
    runs = load(text, model=None).runs
    assert [(run.model, run.engine.version, run.compile_cache) for run in runs] == [
        (model, version, cache)
        for model in ("a/x", "a/y")
        for version in ("0.20.0", None)
        for cache in ("cold", "shared")
    ]
    assert {run.engine.command for run in runs} == {("my-vllm", "serve")}


def test_runs_survive_their_own_json(load):
    text = """
        engine: {version: 0.35}
        settings: {hf_overrides: {a: [1]}, cudagraph_capture_sizes: [4, 1], dtype: half}
        workload: {prompt_tokens: [8, 16]}
        timeouts: {startup: 5m}
    """
    (run,) = load(text).runs
    assert RunSpec.model_validate_json(run.model_dump_json()) == run
    assert run.timeouts.startup == 300


def test_exclude_matches_parsed_values_and_shared_settings(load):
    scenario = load("""
        settings: {dtype: bf16}
        sweep: {max_model_len: [4096, 32768, null], batch_size: [1, 2]}
        exclude:
          - {max-model-len: 32K, dtype: bfloat16}
          - {max_model_len: null, max_num_seqs: 2, block_size: null}
    """)
    kept = [(run.settings.max_model_len, run.settings.max_num_seqs) for run in scenario.runs]
    assert (kept, scenario.notes) == ([(4096, 1), (4096, 2), (None, 1)], ())


def test_an_exclude_that_matches_nothing_is_noted(load):
    scenario = load("sweep: {tp: [1, 2]}\nexclude: {tp: 4}")
    assert len(scenario.runs) == 2
    assert scenario.notes == (
        "s.yaml:3: exclude: {tensor_parallel_size: 4} matches no point of the sweep.",
    )


@pytest.mark.parametrize("rule", ["{model: org/model}", "{}"])
def test_excluding_everything_is_refused(refusal, rule):
    message = refusal(f"sweep: {{tp: [1, 2]}}\nexclude: [{rule}]")
    assert message.startswith("s.yaml:3: exclude")
    assert "every point" in message


def test_included_points_build_on_the_shared_settings_and_are_never_excluded(load):
    scenario = load("""
        settings: {block_size: 32}
        sweep: {tp: [1, 2]}
        exclude: [{tp: 2}]
        include: [{tp: 2, pp: 2}]
    """)
    assert settings_of(scenario) == [
        {"block_size": 32, "tensor_parallel_size": 1},
        {"block_size": 32, "tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    ]


def test_include_without_a_sweep_runs_only_the_listed_points(load):
    assert settings_of(load("include: [{pp: 2}]")) == [{"pipeline_parallel_size": 2}]
    assert settings_of(load("include: [{}, {pp: 2}]")) == [{}, {"pipeline_parallel_size": 2}]


def test_every_point_needs_a_model(load, refusal):
    assert [run.model for run in load("include: [{model: a/x}]", model=None).runs] == ["a/x"]
    assert refusal("repeats: 2", model=None).startswith("s.yaml:1: `model` is missing")
    message = refusal("sweep: {model: [a/x]}\ninclude: [{tp: 2}]", model=None)
    assert message.startswith("s.yaml:2: include: this point needs a `model`")


def test_two_spellings_of_a_point_run_once(load):
    scenario = load("sweep: {hf_overrides: [{a: 1, b: 2}, {b: 2, a: 1}], block_size: [1K, 1024]}")
    assert len(scenario.runs) == 1
    assert "dropped 3 points" in scenario.notes[0]


def test_settings_without_effect_neither_label_a_run_nor_cost_a_start(load):
    scenario = load("""
        sweep:
          enforce_eager: [true, null]
          cudagraph_mode: [NONE, FULL]
          cudagraph_capture_sizes: [[1, 2], null]
          max_cudagraph_capture_size: 64
    """)
    assert settings_of(scenario) == [
        {"enforce_eager": True},
        {"cudagraph_mode": "NONE"},
        {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2]},
        {"cudagraph_mode": "FULL", "max_cudagraph_capture_size": 64},
    ]
    assert "cudagraph_mode has no effect with enforce_eager" in scenario.notes[0]
    assert "dropped 4 points" in scenario.notes[-1]


@pytest.mark.parametrize(
    ("text", "sizes", "notes"),
    [
        ("settings: {cudagraph_capture_sizes: [2, 1]}", [(1, 2)], 0),
        ("include: {cudagraph_capture_sizes: [2, 1]}", [(1, 2)], 0),
        ("sweep: {cudagraph_capture_sizes: [[1, 2], 4]}", [(1, 2), (4,)], 0),
        ("sweep: {cudagraph_capture_sizes: [1, 2]}", [(1,), (2,)], 1),
    ],
)
def test_capture_sizes(load, text, sizes, notes):
    scenario = load(text)
    assert [run.settings.cudagraph_capture_sizes for run in scenario.runs] == sizes
    assert len(scenario.notes) == notes


def test_a_token_budget_below_the_batch_size_is_noted(load):
    (note,) = load("sweep: {max_num_batched_tokens: [128, 256], batch_size: 256}").notes
    assert "below max_num_seqs in 1 point" in note


def test_a_workload_that_does_not_fit_names_the_point(refusal):
    message = refusal("""
        workload: {prompt_tokens: [8, 1000], output_tokens: 24}
        sweep:
          tp: [2, 4]
          max_model_len:
            - 1024
            - 1023
    """)
    assert message.startswith("s.yaml:7: the workload needs 1,024 tokens")
    assert "{max_model_len: 1023, tensor_parallel_size: 2} and 1 more" in message


def test_a_workload_is_checked_only_against_known_lengths_that_run(load):
    text = "workload: {}\nsweep: {max_model_len: [8, auto, null]}\nexclude: {max_model_len: 8}"
    assert [run.settings.max_model_len for run in load(text).runs] == [-1, None]


def test_the_run_limit_counts_repeats(load, refusal):
    sweep = f"sweep: {{batch_size: {list(range(1, 101))}}}\n"
    assert len(load(sweep + "repeats: 100").runs) == 10_000
    assert "10,100 runs (100 max_num_seqs × 101 repeats)" in refusal(sweep + "repeats: 101")


def test_a_huge_product_is_refused_without_expanding_it(refusal):
    axes = ("tp", "pp", "batch_size", "block_size", "max_model_len", "max_num_batched_tokens")
    sweep = ", ".join(f"{axis}: {list(range(1, 101))}" for axis in axes)
    assert "1,000,000,000,000 runs" in refusal(f"sweep: {{{sweep}}}")


def test_a_dict_may_hold_python_values(tmp_path):
    (tmp_path / "tiny").mkdir()
    sweep = {"tp": range(1, 3), "batch_size": np.array([4]), "enforce_eager": (True,)}
    scenario = scenario_from_dict({"model": Path("tiny"), "sweep": sweep}, tmp_path)
    assert {run.model_path for run in scenario.runs} == {tmp_path / "tiny"}
    assert settings_of(scenario) == [
        {"tensor_parallel_size": tp, "max_num_seqs": 4, "enforce_eager": True} for tp in (1, 2)
    ]


def test_a_dict_cannot_give_a_version_as_a_float(tmp_path):
    with pytest.raises(InputError, match=r"^scenario: engine\.version: expected a version as text"):
        scenario_from_dict({"model": "a/b", "engine": {"version": 0.20}}, tmp_path)


def test_a_dict_that_contains_itself_is_refused(tmp_path):
    data = {"model": "a/b"}
    data["settings"] = data
    with pytest.raises(InputError, match="contains itself"):
        scenario_from_dict(data, tmp_path)
