import shlex

import pytest

from profiler.capture.install import choose_engine
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Device, Machine
from profiler.core.settings import SETTING_NAMES
from profiler.core.spec import EngineSpec, RunSpec
from profiler.engines.registry import get_engine
from tests.support import tgi_stand_in

GPU = Machine(devices=(Device(uuid="GPU-1", name="NVIDIA L4", visible_as="0"),))
TGI = get_engine("tgi")


def launch(version="3.3.5", engine=TGI, **keys):
    spec, _ = engine.launcher.without_inert_settings(
        RunSpec.model_validate({"model": "a/b"} | keys), GPU
    )
    return engine.launcher.launch(spec, version, GPU)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"max_model_len": 8192}, "--max-total-tokens 8192 --num-shard 1 --max-input-tokens 8191"),
        ({"max_model_len": "auto", "dtype": "auto", "pp": 1, "tp": 2}, "--num-shard 2"),
        ({"max_num_seqs": 4}, "--max-batch-size 4 --num-shard 1"),
        ({"max_num_batched_tokens": 512}, "--max-batch-prefill-tokens 512 --num-shard 1"),
        ({"gpu_memory_utilization": "80%"}, "--cuda-memory-fraction 0.8 --num-shard 1"),
        ({"cudagraph_mode": "NONE"}, "--num-shard 1 --cuda-graphs 0"),
        ({"enforce_eager": True}, "--num-shard 1 --cuda-graphs 0"),
        ({"cudagraph_mode": "FULL_AND_PIECEWISE"}, "--num-shard 1"),
        ({"cudagraph_capture_sizes": [8, 1]}, "--num-shard 1 --cuda-graphs 1,8"),
        ({"max_cudagraph_capture_size": 12}, "--num-shard 1 --cuda-graphs 1,2,4,8,12"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8_e4m3fn --num-shard 1"),
        ({"quantization": "bitsandbytes-8bit"}, "--quantize bitsandbytes --num-shard 1"),
        (
            {"quantization": "bitsandbytes", "dtype": "bf16"},
            "--dtype bfloat16 --quantize bitsandbytes-nf4 --num-shard 1",
        ),
        (
            {"revision": "v1", "trust_remote_code": True},
            "--num-shard 1 --revision v1 --trust-remote-code",
        ),
    ],
)
def test_settings_become_flags(settings, flags):
    assert shlex.join(launch(settings=settings).args) == flags


@pytest.mark.parametrize(
    ("version", "variable"), [("2.3.0", "USE_PREFIX_CACHING"), (None, "PREFIX_CACHING")]
)
def test_settings_without_a_flag_become_variables(version, variable):
    settings = {"enable_prefix_caching": False, "enable_chunked_prefill": False}
    env = TGI.launcher.memory_variables(launch(version, settings=settings).env)
    assert env.items() >= {variable: "0", "PREFILL_CHUNKING": "0"}.items()


@pytest.mark.parametrize(("version", "prefill"), [("2.2.0", 1073), ("3.3.5", None)])
def test_an_old_prefill_budget_does_not_follow_the_batch_size(version, prefill):
    started = launch(version, settings={"max_model_len": 1024, "max_num_seqs": 64})
    assert started.settings.max_num_batched_tokens == prefill
    assert ("1073" in started.args) is bool(prefill)


def test_the_users_own_input_limit_is_kept():
    started = launch(
        "2.2.0", settings={"max_model_len": 8192}, extra_args=["--max-input-tokens=100"]
    )
    assert [arg for arg in started.args if "input" in arg] == ["--max-input-tokens=100"]
    assert started.settings.max_num_batched_tokens == 150


def test_a_large_workload_is_admitted():
    assert "--max-concurrent-requests 200" in shlex.join(launch(workload={"concurrency": 200}).args)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_cache_memory_bytes", "1GiB"),
        ("num_gpu_blocks_override", 9),
        ("block_size", 16),
        ("dtype", "float32"),
        ("kv_cache_dtype", "nvfp4"),
        ("quantization", "gguf"),
        ("pipeline_parallel_size", 2),
        ("cudagraph_mode", "PIECEWISE"),
        ("enable_extensible_kv_cache", True),
        ("load_format", "dummy"),
        ("hf_overrides", {"vocab_size": 9}),
        ("skip_tokenizer_init", True),
    ],
)
def test_a_setting_with_no_meaning_is_refused_by_name(name, value):
    assert name in SETTING_NAMES
    with pytest.raises(InputError, match=f"^TGI has no {name}"):
        launch(settings={name: value})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"version": "2.2.0", "settings": {"kv_cache_dtype": "fp8"}}, "needs 2.4.0 or later"),
        ({"version": "2.2.0", "settings": {"enable_prefix_caching": True}}, "needs 2.3.0"),
        ({"version": "2.0.4"}, "2.2.0 or later"),
        (
            {"version": "2.2.0", "settings": {"max_model_len": 900, "max_num_batched_tokens": 99}},
            r"longest prompt \(899\)",
        ),
        ({"settings": {"dtype": "half", "quantization": "awq"}}, "no dtype beside"),
        ({"extra_args": ["--max-total-tokens", "9"]}, "as `max_model_len`"),
        ({"env": {"CUDA_GRAPHS": "0"}}, "as `cudagraph_capture_sizes`"),
        ({"extra_args": ["--hostname=localhost"]}, "keeps the server private"),
        ({"extra_args": ["--max-input-tokens", "many"]}, "must be a number"),
        ({"extra_args": ["--max-input-tokens", "9"], "workload": {}}, "prompts are longer"),
        ({"model_path": __file__}, "no dummy weights"),
        ({"extra_args": ["--lora-adapters", "a b"]}, "splits its arguments"),
    ],
)
def test_other_refusals(keys, cause):
    keys = {"model": "a/b", "engine": {"image": "tgi"}} | keys
    version = keys.pop("version", None)
    with pytest.raises(InputError, match=cause):
        TGI.launcher.launch(RunSpec.model_validate(keys), version, GPU)


def test_vllm_refuses_the_bitsandbytes_that_it_lacks():
    with pytest.raises(InputError, match="vLLM has no quantization bitsandbytes-8bit"):
        launch(None, get_engine("vllm"), settings={"quantization": "bitsandbytes-8bit"})


def test_the_shell_cannot_set_the_launchers_flags():
    shell = {"NUM_SHARD": "8", "MAX_BATCH_SIZE": "1", "ATTENTION": "paged", "HF_HOME": "/hub"}
    env = TGI.launcher.environment(shell, launch(env={"TGI_WIGGLE_ROOM": "0.8"}))
    assert (env.keys() & shell.keys(), env["TGI_WIGGLE_ROOM"]) == ({"HF_HOME"}, "0.8")


def test_the_launcher_on_path_is_asked_for_its_version(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MachineError, match=r"cannot install TGI.*engine\.image"):
        choose_engine(EngineSpec(name="tgi"), "cuda")
    program = tgi_stand_in.install(tmp_path, "3.3.7")
    program.write_text("#!/bin/sh\necho text-generation-launcher 3.3.6-dev0")
    assert choose_engine(EngineSpec(name="tgi"), "cuda").version == "3.3.6"
    assert choose_engine(EngineSpec(name="tgi", version="3.3.7"), "cuda").version == "3.3.7"
    with pytest.raises(InputError, match=r"is TGI 3\.3\.6, and the scenario asks for 2\.2\.0"):
        choose_engine(EngineSpec(name="tgi", version="2.2.0"), "cuda")
