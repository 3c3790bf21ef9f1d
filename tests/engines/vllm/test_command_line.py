import pytest

from profiler.core.errors import InputError
from profiler.core.settings import SWITCHES, Settings
from profiler.engines.vllm.arguments import LEFT_OUT, REFUSED
from profiler.engines.vllm.command_line import parse_serve_line, serve_flags, unmodelled


def test_a_pasted_line():
    line = parse_serve_line(
        [
            "VLLM_X=1 /opt/bin/vllm serve --enforce-eager org/model \\\r\n -tp 2 --port=80 "
            "--max_model_len=8K --no-enable-prefix-caching --cudagraph-capture-sizes 1 2 4"
        ]
    )
    assert (line.model, line.env, line.extra_args) == (
        "org/model",
        {"VLLM_X": "1"},
        ["--port", "80"],
    )
    assert Settings.parse(line.settings).given() == {
        "max_model_len": 8192,
        "tensor_parallel_size": 2,
        "cudagraph_capture_sizes": [1, 2, 4],
        "enforce_eager": True,
        "enable_prefix_caching": False,
    }


def test_the_old_entry_point_and_an_optimization_level():
    words = ["python", "-m", "vllm.entrypoints.openai.api_server", "--model", "a/b", "-O1"]
    line = parse_serve_line(words)
    assert (line.model, line.settings) == ("a/b", {"cudagraph_mode": "PIECEWISE"})


def test_the_flags_that_we_write_read_back_as_the_same_settings():
    settings = Settings(
        max_model_len=-1,
        gpu_memory_utilization=0.8,
        cudagraph_mode="FULL",
        cudagraph_capture_sizes=(1, 8),
        hf_overrides={"num_hidden_layers": 2},
        **dict.fromkeys(SWITCHES, True),
    )
    line = parse_serve_line(["a/b", *serve_flags(settings, (), "0.35.0")])
    assert (Settings.parse(line.settings), line.extra_args) == (settings, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a/b", "--max-modle-len", "4"], "Did you mean '--max-model-len'"),
        (["a/b", "--max-model-len"], "needs a value"),
        (["a/b", "c/d"], "Unexpected 'c/d'"),
        (["a/b", "--hf-overrides", "{"], "needs a JSON object"),
        (["vllm serve 'a/b"], "Cannot read"),
    ],
)
def test_a_wrong_line_is_explained(words, message):
    with pytest.raises(InputError, match=message):
        parse_serve_line(words)


def test_other_flags_are_sorted_by_what_they_do_to_memory():
    args = "--api-key k --enable-lora --enable-dbo -pcp 2 --cpu-offload-gb 0 --new"
    found = unmodelled(Settings(), args.split(), {})
    assert {flag: row and row.support for flag, row in found.items()} == {
        "--enable-dbo": LEFT_OUT,
        "-pcp": REFUSED,
        "--new": None,
    }


def test_a_switch_does_not_swallow_the_model_and_the_shell_s_part_is_dropped():
    line = parse_serve_line(["vllm serve --enable-auto-tool-choice a/b --seed 1 2>&1 | tee log"])
    assert (line.model, line.extra_args) == ("a/b", ["--enable-auto-tool-choice", "--seed", "1"])
