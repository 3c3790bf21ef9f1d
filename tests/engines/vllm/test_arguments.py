import pytest

import profiler
from profiler.core.errors import InputError
from profiler.core.prediction import RiskKind
from profiler.core.settings import Settings
from profiler.engines.transformers.job import job_of
from profiler.engines.vllm import arguments
from profiler.engines.vllm.arguments import ARGUMENTS, LEFT_OUT, REFUSED, SETTING_ROWS, Argument
from profiler.engines.vllm.releases import Traits

MODEL = "Qwen/Qwen3-8B"


def test_a_setting_must_have_a_row_of_its_own():
    assert arguments.argument_named("offload_group_size").support is REFUSED
    with pytest.raises(LookupError, match="mamba_block_size has no row"):
        arguments.setting_row("mamba_block_size")


def test_a_setting_that_the_model_must_not_answer_with_is_refused(monkeypatch):
    monkeypatch.setitem(SETTING_ROWS, "block_size", Argument("block_size", REFUSED, neutral=16))
    assert profiler.predict(MODEL, "h100", block_size=16).outcome == "ok"
    with pytest.raises(InputError, match="--block-size changes how memory is laid out"):
        profiler.predict(MODEL, "h100", block_size=32)


def test_a_setting_that_the_model_leaves_out_is_a_risk(monkeypatch):
    assert profiler.predict(MODEL, "h100", block_size=32).risks == ()
    monkeypatch.setitem(SETTING_ROWS, "block_size", Argument("block_size", LEFT_OUT))
    prediction = profiler.predict(MODEL, "h100", block_size=32)
    (risk,) = prediction.risks
    assert risk.kind is RiskKind.UNMODELLED_MEMORY
    assert risk.message.startswith("--block-size takes memory")
    assert risk.message in prediction.warnings


def test_transformers_refuses_a_setting_that_it_does_not_list():
    class WithOffload(Settings):
        cpu_offload_gb: int | None = None

    with pytest.raises(InputError, match="nothing like cpu_offload_gb=40"):
        job_of(WithOffload(cpu_offload_gb=40), (), has_gpu=True)


def test_each_row_is_reached_and_names_a_real_trait():
    reached = {arguments.argument_named(name) for name in arguments.serve_arguments().names}
    for row in ARGUMENTS:
        assert row in reached
        assert row.needs in (None, *Traits._fields)
