"""A log may name a private drafter, so its name is never sent to the Hub."""

import pytest

import profiler
from profiler.api.calibration import calibrate
from profiler.architecture import config

LOG = """\
INFO 01-02 03:04:05 [api_server.py:1] vLLM API server version 0.29.0
INFO 01-02 03:04:05 [utils.py:1] non-default args: {{'model': 'Qwen/Qwen3-8B', \
'max_model_len': 8192, 'speculative_config': {{'model': '{drafter}', 'num_speculative_tokens': 3}}}}
INFO 01-02 03:04:06 [model_runner.py:1] Model loading took 16.39 GiB memory and 1.0 seconds
INFO 01-02 03:04:07 [gpu_worker.py:1] Available KV cache memory: {pool} GiB
{ending}
"""
STARTED = {"pool": 53.0, "ending": "INFO:     Application startup complete."}
FAILED = {"pool": -0.5, "ending": "ValueError: No available memory for the cache blocks."}


@pytest.fixture
def fetched(monkeypatch):
    names = []

    def fetch(model, revision):
        names.append(model)
        raise profiler.InputError("There is no such model.")

    monkeypatch.setattr(config, "_fetch_config", fetch)
    return names


def write_log(folder, drafter, how):
    (path := folder / "vllm.log").write_text(LOG.format(drafter=drafter, **how))
    return path


@pytest.mark.parametrize(("how", "outcome"), [(STARTED, "ok"), (FAILED, "no_memory_for_cache")])
def test_an_import_does_not_ask_for_the_drafter(tmp_path, fetched, how, outcome):
    (record,) = profiler.import_logs(write_log(tmp_path, f"team/{outcome}", how), gpu="h100")
    assert (record.outcome, fetched) == (outcome, [])
    assert "is not on this machine" in record.prediction.reason


def test_a_calibration_does_not_ask_for_the_drafter(tmp_path, fetched):
    log = write_log(tmp_path, "team/private", STARTED)
    with pytest.raises(profiler.InputError, match="leaves out something that takes memory"):
        calibrate([log], tmp_path / "calibration.json", overrides={"gpu": "h100"})
    assert fetched == []


def test_an_import_is_predicted_with_a_built_in_drafter(tmp_path, fetched):
    (record,) = profiler.import_logs(write_log(tmp_path, "Qwen/Qwen3-0.6B", STARTED), gpu="h100")
    assert record.predicted.weights_bytes == pytest.approx(16.39 * 2**30, rel=0.001)
