import json

import pytest

from profiler.core.errors import InputError
from profiler.core.machine import Device, Machine
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.engines.vllm.command_line import serve_flags
from profiler.engines.vllm.launch import VllmLauncher

GPU = Machine(devices=(Device(uuid="GPU-1", name="NVIDIA L4", visible_as="0"),))


def flags(version="0.35.0", extra=(), **settings):
    return list(serve_flags(Settings.parse(settings), extra, version))


def compilation(*args, **settings):
    found = flags(*args, **settings)
    assert found.count("--compilation-config") == 1
    return json.loads(found[found.index("--compilation-config") + 1])


def test_values_and_switches_are_spelled_as_vllm_spells_them():
    assert flags(
        max_model_len="8K",
        batch_size=4,
        enforce_eager=False,
        enable_prefix_caching=False,
        hf_overrides={"num_hidden_layers": 2},
        trust_remote_code=True,
    ) == [
        *("--max-model-len", "8192", "--max-num-seqs", "4", "--no-enable-prefix-caching"),
        *("--hf-overrides", '{"num_hidden_layers":2}', "--trust-remote-code"),
    ]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.35.0", ["--compilation-config", '{"cudagraph_mode":"NONE"}']),
        ("0.10.1.1", ["--compilation-config", '{"cudagraph_mode":"NONE"}']),
        ("0.10.0", ["--compilation-config", '{"use_cudagraph":false}']),
        ("0.7.3", ["--enforce-eager"]),
    ],
)
def test_graphs_off_keeps_compilation_wherever_there_is_any(version, expected):
    assert flags(version, cudagraph_mode="NONE") == expected


def test_a_largest_capture_size_becomes_a_list_where_there_is_no_key_for_it():
    assert compilation("0.11.1", max_cudagraph_capture_size=20) == {
        "max_cudagraph_capture_size": 20
    }
    assert compilation("0.11.0", max_cudagraph_capture_size=20) == {
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16]
    }


def test_chunked_prefill_is_turned_off_in_each_release_s_way():
    assert flags("0.8.0", enable_chunked_prefill=False) == ["--enable-chunked-prefill=False"]
    assert flags("0.8.5", enable_chunked_prefill=False) == ["--no-enable-chunked-prefill"]


@pytest.mark.parametrize(
    "extra",
    [
        ["--compilation-config", '{"pass_config": {"fuse_norm": true}}'],
        ['-cc={"pass_config": {"fuse_norm": true}}'],
        ["-cc.pass_config.fuse_norm=true"],
    ],
)
def test_the_user_s_compilation_config_is_merged_with_ours(extra):
    assert compilation("0.35.0", extra, cudagraph_mode="FULL") == {
        "pass_config": {"fuse_norm": True},
        "cudagraph_mode": "FULL",
    }


@pytest.mark.parametrize(
    ("version", "extra", "settings", "message"),
    [
        ("0.10.1", [], {"kv_cache_memory_bytes": "1GiB"}, "needs 0.10.2 or later"),
        ("0.33.0", [], {"enable_extensible_kv_cache": True}, "needs 0.34.0 or later"),
        ("0.8.5", [], {"cudagraph_mode": "NONE"}, "it has PIECEWISE"),
        ("0.35.0", ["-cc.cudagraph_mode=FULL"], {}, "Move cudagraph_mode"),
        ("0.35.0", ["-cc", "3"], {}, "needs a JSON object"),
    ],
)
def test_what_a_release_cannot_express_is_refused(version, extra, settings, message):
    with pytest.raises(InputError, match=message):
        flags(version, extra, **settings)


def test_only_a_cpu_gets_a_bounded_pool_and_eager_mode():
    spec = RunSpec(model="a/b")
    assert VllmLauncher().launch(spec, "0.35.0", Machine()).settings.given() == {
        "kv_cache_memory_bytes": 2**30,
        "enforce_eager": True,
    }
    assert VllmLauncher().launch(spec, "0.35.0", GPU).settings.given() == {}


@pytest.mark.parametrize(
    ("version", "level"),
    [
        ("0.8.5", "INFO"),
        ("0.10.1", "DEBUG"),
        ("0.10.2", "INFO"),
        ("0.19.0", "INFO"),
        (None, "DEBUG"),
    ],
)
def test_the_log_level_is_debug_only_where_no_probe_gives_the_breakdown(version, level):
    assert (
        VllmLauncher().launch(RunSpec(model="a/b"), version, GPU).env["VLLM_LOGGING_LEVEL"] == level
    )


def test_the_probe_is_asked_for_only_where_it_can_be_reached():
    spec = RunSpec(model="a/b")
    assert "--worker-extension-cls" in VllmLauncher().launch(spec, "0.10.2", GPU).args
    assert VllmLauncher().launch(spec, "0.10.1", GPU).args == ()


def test_the_shell_cannot_turn_telemetry_on_or_override_the_pool():
    inherited = {"VLLM_NO_USAGE_STATS": "0", "VLLM_CPU_KVCACHE_SPACE": "40", "PYTHONPATH": "mine"}
    env = VllmLauncher().environment(
        inherited, VllmLauncher().launch(RunSpec(model="a/b"), None, Machine())
    )
    assert env["VLLM_NO_USAGE_STATS"] == "1"
    assert "VLLM_CPU_KVCACHE_SPACE" not in env
    assert env["PYTHONPATH"].startswith("mine:")


def test_a_config_file_alone_runs_on_dummy_weights_with_no_tokenizer(tmp_path):
    (config := tmp_path / "any-name.json").write_text("{}")
    launch = VllmLauncher().launch(RunSpec(model="any-name.json", model_path=config), None, GPU)
    assert launch.settings.given() == {"load_format": "dummy", "skip_tokenizer_init": True}
    assert "dummy" in launch.notes[0]
