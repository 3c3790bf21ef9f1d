"""What `estimate --simulate` answers before it needs vLLM, and where the tables point to it."""

import json

import pytest

import profiler
from profiler.core.errors import InputError
from tests.support.models import LLAMA

MODEL = "Qwen/Qwen3-8B"


@pytest.fixture(autouse=True)
def no_install(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    yield
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"gpu": "cpu"}, "needs a GPU's name"),
        ({"gpu": "24GiB"}, "needs to know the GPU's generation"),
        ({"gpu": "h100", "engine": "tgi"}, "Only vLLM can be simulated, not TGI"),
        ({"gpu": "h100", "model": "./missing.json"}, "neither a file, a folder nor a Hub id"),
    ],
)
def test_a_wrong_request_is_refused_before_the_install(request_, message):
    with pytest.raises(InputError, match=message):
        profiler.predict(**{"model": MODEL} | request_, simulate=True)


def test_the_tables_offer_a_simulation_where_they_cannot_answer(tmp_path):
    unknown = tmp_path / "unknown.json"
    other = {"architectures": ["NewForCausalLM"], "model_type": "new", "num_experts": 8}
    unknown.write_text(json.dumps(LLAMA | other))
    for model, settings in ((unknown, {}), (MODEL, {"prefill_context_parallel_size": 2})):
        with pytest.raises(InputError, match="With --simulate"):
            profiler.predict(model, "h100", **settings)
    assert "--simulate" in profiler.predict(MODEL, "h100", enable_dbo=True).warnings[-1]


def test_an_answer_of_the_tables_says_so_and_offers_nothing():
    prediction = profiler.predict(MODEL, "h100")
    assert prediction.method == "model"
    assert not any("--simulate" in each for each in prediction.warnings)


def test_a_gpu_that_shares_the_hosts_memory_is_warned_of():
    assert any("shares its memory" in each for each in profiler.predict(MODEL, "gb10").warnings)
