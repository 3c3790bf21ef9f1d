"""An engine needs only a table of rules for its logs to be imported."""

import pytest

from profiler import api
from profiler.core.errors import InputError
from profiler.core.figures import Outcome, Phase
from profiler.engines import registry
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep
from profiler.engines.base.log_parser import RuleBasedReader
from profiler.engines.vllm.engine import Vllm
from tests.support.logs import OUT_OF_MEMORY, text_of, vllm_log

GIB = 2**30
OPENING = ["Tiny 1.2.0 serves Qwen/Qwen3-8B", "Loading", "Weights: 15.5 GiB"]
HEALTHY = [*OPENING, "Cache: 8,192 tokens for requests of 2048", "Uvicorn running on :80"]


class Tiny(Vllm):
    name, title = "tiny", "Tiny"
    reader = RuleBasedReader(
        LogFormat(
            engine="tiny",
            rules=(
                LineRule(
                    "Tiny ", r"(?P<version>[\d.]+) serves (?P<model>.+)", step=StartupStep.BANNER
                ),
                LineRule("Loading", "$", Phase.LOAD),
                LineRule("Weights: ", "<<weights_gib>> GiB", Phase.PROFILE),
                LineRule("Cache: ", "<<kv_cache_tokens>> tokens for requests of <<max_model_len>>"),
                LineRule("Uvicorn running on", "", Phase.IDLE, step=StartupStep.END),
                LineRule("Filled: ", "<<kv_usage_percent>>%"),
            ),
            failures={"the cache holds only": Outcome.KV_CACHE_TOO_SMALL},
            error_numbers=("holds only <<longest_request_tokens>>",),
            usage_keyword="Filled: ",
        )
    )


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ENGINES, "tiny", f"{__name__}:Tiny")

    def call(lines, **overrides):
        (tmp_path / "log").write_text(text_of(lines))
        return api.import_logs(tmp_path / "log", **overrides)

    yield call
    registry.get_engine.cache_clear()


def test_facts_become_the_records_fields(read):
    (record,) = read([*HEALTHY, "Filled: 40%", "Loading", "Filled: 5%"])
    assert (record.engine, record.engine_version, record.model) == (
        "tiny",
        "1.2.0",
        "Qwen/Qwen3-8B",
    )
    assert record.observed.known() == {"weights_bytes": 15.5 * GIB, "kv_cache_tokens": 8192}
    assert (record.settings, record.peak_kv_usage) == ({"max_model_len": 2048}, 0.4)


def test_starts_of_several_engines_are_told_apart_though_they_share_a_line(read):
    records = read([*HEALTHY, *vllm_log(), *OPENING, OUT_OF_MEMORY])
    assert [(each.engine, each.outcome) for each in records] == [
        ("tiny", "ok"),
        ("vllm", "ok"),
        ("tiny", "oom_profile"),
    ]


def test_the_engines_own_error_has_its_numbers(read):
    (record,) = read([*OPENING, "ValueError: the cache holds only 512 tokens"])
    assert (record.outcome, record.failure.longest_request_tokens) == ("kv_cache_too_small", 512)


def test_messages_list_the_engines_whose_logs_can_be_imported(read):
    with pytest.raises(InputError, match="a start of vLLM or TGI or Tiny"):
        read(["hello"])
    with pytest.raises(InputError, match="Choose from: tgi, tiny, vllm"):
        read(HEALTHY, engine="transformers")
