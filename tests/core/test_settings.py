import pytest
from pydantic import ValidationError

from profiler.core.settings import AUTO_FIT, Settings, canonical_name
from profiler.core.spec import EngineSpec, RunSpec


@pytest.mark.parametrize("key", ["max_num_seqs", "--max-num-seqs", "Max-Num-Seqs", "batch-size"])
def test_spellings_of_a_name(key):
    assert canonical_name(key) == "max_num_seqs"
    assert Settings.parse({key: 4}).max_num_seqs == 4


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "Auto", AUTO_FIT),
        ("gpu_memory_utilization", "90%", 0.9),
        ("kv_cache_memory_bytes", "1GiB", 2**30),
        ("dtype", "Half", "float16"),
        ("kv_cache_dtype", "FP8-E4M3", "fp8_e4m3"),
        ("cudagraph_mode", False, "NONE"),
        ("cudagraph_capture_sizes", [4, "1", 4], (1, 4)),
        ("cudagraph_capture_sizes", 8, (8,)),
        ("enforce_eager", "yes", True),
        ("quantization", " AWQ ", "awq"),
    ],
)
def test_values_take_one_form(name, written, meant):
    assert getattr(Settings.parse({name: written}), name) == meant


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_model_len": 0}, "positive number of tokens"),
        ({"max_num_seqs": -1}, "more than 0"),
        ({"max_num_seqs": "1e30"}, "too large"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"cudagraph_mode": "peacewise"}, "Did you mean 'PIECEWISE'"),
        ({"cudagraph_capture_sizes": []}, "at least 1 item"),
        ({"batch_size": 1, "max_num_seqs": 2}, "two spellings"),
    ],
)
def test_bad_settings_are_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings.parse(given)


def test_only_given_settings_are_stored():
    settings = Settings(enforce_eager=False, cudagraph_capture_sizes=(1,), block_size=None)
    assert settings.given() == {"enforce_eager": False, "cudagraph_capture_sizes": [1]}
    assert (
        RunSpec.model_validate_json(
            RunSpec(model="m", settings=settings).model_dump_json()
        ).settings
        == settings
    )


def test_replace_validates_and_unsets():
    changed = Settings(block_size=16, dtype="auto").replace(block_size=None, max_model_len="1K")
    assert changed.given() == {"max_model_len": 1024, "dtype": "auto"}


def test_device_count():
    assert Settings().device_count == 1
    assert Settings(tensor_parallel_size=2, pipeline_parallel_size=3).device_count == 6


@pytest.mark.parametrize(
    ("written", "meant"), [("0.20", "0.20.0"), ("v0.35.0", "0.35.0"), ("0.35.0rc1", "0.35.0rc1")]
)
def test_a_version_takes_its_full_form(written, meant):
    assert EngineSpec(version=written).version == meant


@pytest.mark.parametrize("written", [0.2, "latest"])
def test_a_bad_version_is_refused(written):
    with pytest.raises(ValidationError, match="expected a version"):
        EngineSpec(version=written)
