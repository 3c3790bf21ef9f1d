from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.core.errors import InputError
from profiler.scenario import load_scenario, scenario_from_dict, yaml_file
from profiler.scenario.model import AXES, TOP_LEVEL


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("sweeps: {}", 2, "Did you mean 'sweep'?"),
        ("max_model_len: 4", 2, "belongs under `settings` or `sweep`"),
        ("max_model_length: 4", 2, "Did you mean 'max_model_len'? It belongs under"),
        ("HF_HOME: /data", 2, "belong under `env`"),
        ("settings:\n  max_modle_len: 4", 3, "Did you mean 'max_model_len'?"),
        ("settings:\n  swap_spaces: 4", 3, "pass it in `extra_args`"),
        ("settings:\n  repeats: 4", 3, "belongs at the top level"),
        ("settings:\n  concurrency: 4", 3, "belongs under `workload`"),
        ("sweep:\n  version: [0.35]", 3, "`engine_version`"),
        ("include:\n- settings: {tp: 2}", 3, "directly here"),
        ("workload:\n  concurency: 4", 3, "Did you mean 'concurrency'?"),
        ("timeouts:\n  start_up: 4", 3, "Did you mean 'startup'?"),
        ("model: a/b", 2, "duplicate key 'model' in the scenario: already given on line 1"),
        ("sweep:\n  batch_size: 1\n  max_num_seqs: 2", 4, "as 'batch_size' on line 3"),
        ("settings:\n  max-model-len: 1\n  max_model_len: 2", 4, "as 'max-model-len' on line 3"),
        ("settings:\n  hf_overrides:\n    a: 1\n    a: 2", 5, "duplicate key 'a'"),
        ("settings:\n  hf_overrides: {a: .inf}", 3, "mapping of JSON values"),
        ("settings:\n  hf_overrides: 4", 3, "mapping of JSON values"),
        ("settings:\n  dtype: flaot16", 3, "Did you mean 'float16'?"),
        ("settings:\n  tp: [1, 2]", 3, "`sweep` takes a flat list"),
        ("settings:\n  tp: true", 3, "expected a whole number"),
        ("settings:\n  gpu_memory_utilization: 90", 3, "0.9 or 90%"),
        ("settings:\n  dtype:half", 3, "a space after the colon"),
        ("sweep:\n  tp:\n  - 1\n  - two", 5, "got 'two'"),
        ("sweep:\n  tp: []", 3, "the list is empty"),
        ("sweep:\n  tp:\n  pp: 1", 3, "has no values"),
        ("sweep:\n  tp: 1, 2", 3, "a list needs brackets: [1, 2]"),
        ("sweep:\n  max_model_len: [4,096]", 3, "Write 4096"),
        ("sweep:\n  model: [null]", 3, "is empty"),
        ("workload:\n  prompt_tokens:\n  - 1\n  - 0", 5, "more than 0"),
        ("workload:\n  concurrency: {a: 1}", 3, "concurrency: expected a number, got a mapping"),
        ("include:\n- tp: 1\n- tp: x", 4, "include.tensor_parallel_size: expected a whole"),
        ("thresholds:\n  weights: 1%\n  wieghts: 1%", 4, "'wieghts' is not a figure"),
        ("slurm:\n  options:\n  - a\n  - b", 3, "slurm.options: write each as --name=value"),
        ("kubernetes:\n  tolerations:\n  - key:", 4, "expected text, got nothing"),
        ("repeats: 0", 2, "more than 0"),
        ("compile_cache: hot", 2, "cold, shared, warm"),
        ("settings:\n\tdtype: half", 3, "indented with a tab"),
        ("settings:\n\u00a0\u00a0dtype: half", 3, "no-break space"),
        ("repeats:\u00a02", 2, "no-break space"),
        ("sweep: {tp: [1}", 2, "expected ',' or ']', but got '}'"),
        ("```", 2, "Markdown fence"),
        ("description: @home", 2, "needs quotes"),
        ("---\nmodel: a/b", 3, "a second YAML document"),
        ("settings: !include base.yaml", 2, "tags are not supported"),
        ("settings: &loop {<<: *loop}", 2, "contains itself"),
        ("settings: {<<: 1}", 2, "<< takes a mapping"),
        ("repeats: {{ count }}", 2, "template"),
        ('description: "\\ud800"', 2, "not a valid character"),
        ("description: " + "[" * 200, 2, "more than 20 levels"),
    ],
)
def test_a_fault_gets_its_line_and_advice(refusal, text, line, advice):
    (message,) = refusal(text).splitlines()
    assert message.startswith(f"s.yaml:{line}: ")
    assert advice in message


def test_all_faults_come_at_once_in_the_order_of_the_file(refusal):
    message = refusal("repeats: x\nsweep: {tp: [x]}\nengine: x\nx: 1")
    assert [line.split(":")[1] for line in message.splitlines()] == ["2", "3", "4", "5"]


def test_a_misspelt_model_is_reported_as_unknown_and_as_missing(refusal):
    unknown, missing = refusal("modle: a/b", model=None).splitlines()
    assert unknown == "s.yaml:1: unknown key 'modle' in the scenario. Did you mean 'model'?"
    assert missing.startswith("s.yaml:1: `model` is missing.")


def test_the_faults_are_capped(refusal):
    lines = refusal("\n".join(f"key{n}: 1" for n in range(50))).splitlines()
    assert (len(lines), lines[-1]) == (21, "Stopped after 20 faults.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"# soon\n", "empty", id="comment"),
        pytest.param(b"- model: a/b", "must be a mapping", id="list"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0", "not a text file", id="binary"),
        pytest.param(b'model: "\\UFFFFFFFF"', "not valid YAML", id="escape"),
        pytest.param(b"#" * 600_000, "the limit is 512 KiB", id="large"),
    ],
)
def test_a_file_that_is_no_scenario(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.yaml", "no such file"), (".", "a folder"), ("x" * 300, "too long")]
)
def test_a_path_that_cannot_be_read(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        load_scenario(tmp_path / name)


def test_an_alias_bomb_is_refused(refusal):
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "counting each use of an alias" in refusal("\n".join(["x-0: &a0 1", *levels]))


def test_parsing_stops_at_the_limit_on_values(refusal, monkeypatch):
    monkeypatch.setattr(yaml_file, "MAX_VALUES", 50)
    never_reached = "]]]"
    assert "too large" in refusal("x-long:\n" + "- 1\n" * 60 + never_reached)


@pytest.mark.parametrize(
    "env",
    [
        *(f"\n  TOKEN: {start}hunter2" for start in ("*", "&", "!", "!hunter2!", "@", "|", "'")),
        "\n  TOKEN: hunter2: x",
        "\n  TOKEN: [hunter2]",
        "\n  TOKEN: hunter2\n  TOKEN: hunter2",
        '\n  TOKEN: "hunter2\\0"',
        "\nTOKEN: hunter2",
        "TOKEN=hunter2",
        "[TOKEN=hunter2]",
        "{TOKEN=hunter2}",
        "{TOKEN: a,hunter2}",
    ],
)
def test_no_message_shows_an_env_value(refusal, env):
    assert "hunter2" not in refusal(f"env: {env}")


NAMES = st.sampled_from([*TOP_LEVEL, *AXES, "name", "command", "prompt_tokens"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a/b", "'"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(TOP_LEVEL), ANYTHING)
@settings(deadline=None, derandomize=True, database=None)
def test_any_shape_gives_runs_or_a_message(key, value):
    try:
        outcome = scenario_from_dict({"model": "a/b", key: value}, Path("/nowhere")).runs
    except InputError as error:
        outcome = str(error).startswith("scenario: ")
    assert outcome
