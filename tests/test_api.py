import asyncio
import json

import pytest

import profiler
from tests.support.cli import STAND_IN_COMMAND
from tests.support.models import LLAMA


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "tiny.json").write_text(json.dumps(LLAMA))
    return path


@pytest.mark.slow
def test_a_notebook_can_run_a_scenario_and_load_it_again(config, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    scenario = {
        "model": str(config),
        "engine": {"command": STAND_IN_COMMAND},
        "workload": {"concurrency": 2, "output_tokens": 4},
    }

    async def cell():  # a notebook's code runs inside an event loop
        return profiler.run(scenario, tmp_path / "out", quiet=True)

    frame = asyncio.run(cell())
    assert frame[["outcome", "completed", "sampler"]].to_numpy().tolist() == [["ok", 2, "host"]]
    assert profiler.load_results([tmp_path / "out"]).equals(frame)


def test_predict_takes_settings_as_people_type_them(config):
    prediction = profiler.predict(config, "cpu", kv_cache_memory_bytes="3MiB", max_model_len="1K")
    assert prediction.predicted.kv_cache_blocks == 3 * 2**20 // (128 * 3 * 2 * 2 * 64 * 2)


def test_a_typo_is_our_own_error_with_the_nearest_name(config):
    with pytest.raises(profiler.InputError, match="Did you mean 'max_model_len'"):
        profiler.predict(config, "cpu", max_modle_len=4)
