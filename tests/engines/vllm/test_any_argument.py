"""Arguments that are not fields of `Settings`: their flags, their predictions and their secrets."""

import json

import pytest

import profiler
from profiler.analysis.compare.pairing import parse_ignored, without
from profiler.core.errors import InputError
from profiler.core.prediction import RiskKind
from profiler.core.settings import Settings
from profiler.engines.vllm.arguments import argument_named, serve_arguments
from profiler.engines.vllm.command_line import parse_serve_line, serve_flags
from profiler.engines.vllm.releases import NEWEST_RELEASE

MODEL = "Qwen/Qwen3-8B"
TABLE = serve_arguments()


def test_the_table_is_of_the_newest_release_and_each_argument_has_a_row():
    assert TABLE.types["max_model_len"].release == NEWEST_RELEASE
    assert [name for name in TABLE.names if argument_named(name) is None] == []


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({"async_scheduling": False}, ["--no-async-scheduling"]),
        ({"disable_log_stats": False, "enable_lora": False}, []),
        ({"middleware": ["a", "b"]}, ["--middleware", "a", "--middleware", "b"]),
        ({"lora_target_modules": ["a", "b"]}, ["--lora-target-modules", "a", "b"]),
        ({"allowed_origins": ["*"]}, ["--allowed-origins", '["*"]']),
        ({"watermark": -0.5}, ["--watermark=-0.5"]),
        (
            {"cudagraph_mode": "FULL", "compilation_config.mode": 3},
            ["--compilation-config", '{"mode":3,"cudagraph_mode":"FULL"}'],
        ),
    ],
)
def test_flags(given, flags):
    assert list(serve_flags(TABLE.read_settings(given), (), None)) == flags


def test_a_stored_setting_needs_no_row():
    stored = {"max_num_seqs": 4, "of_a_later_release": {"a": [1]}}
    assert Settings.model_validate_json(json.dumps(stored)).replace(tp=None).given() == stored


def test_a_pasted_line_knows_every_switch():
    line = parse_serve_line(["--language-model-only", MODEL, "--disable-prefix-caching"])
    assert (line.model, line.settings) == (MODEL, {"enable_prefix_caching": False})


def test_a_prediction_says_what_it_makes_of_each_argument():
    plain = profiler.predict(MODEL, "h100")
    harmless = {"enable_mfu_metrics": True, "mamba_cache_dtype": "auto", "enable_lora": False}
    assert profiler.predict(MODEL, "h100", **harmless) == plain
    kernel = profiler.predict(MODEL, "h100", attention_backend="FLASHINFER")
    assert kernel.risks == ()
    assert "--attention-backend" in kernel.warnings[0]
    assert profiler.predict(MODEL, "h100", swa_bounded_replay=False).warnings != plain.warnings
    left_out = profiler.predict(MODEL, "h100", enable_dbo=True)
    assert [risk.kind for risk in left_out.risks] == [RiskKind.UNMODELLED_MEMORY]
    doubled = profiler.predict(MODEL, "h100", performance_mode="throughput")
    assert doubled.settings["max_num_seqs"] == 2 * plain.settings["max_num_seqs"]
    with pytest.raises(InputError, match="--offload-group-size changes how memory is laid out"):
        profiler.predict(MODEL, "h100", offload_group_size=4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_lora_rnak": 8}, "Unknown setting 'max_lora_rnak'. Did you mean 'max_lora_rank'"),
        ({"speculative_config": {"methd": "x"}}, "Did you mean 'speculative_config.method'"),
        ({"max_lora_rank": 48}, "max_lora_rank: '48' is not a valid value"),
        ({"engine": "tgi", "block_size": 32}, "TGI has no block_size"),
        ({"engine": "transformers", "hf_token": "abcdefgh"}, r"nothing like hf_token\. "),
    ],
)
def test_a_wrong_request(given, message):
    with pytest.raises(InputError, match=message):
        profiler.predict(MODEL, "h100", **given)


@pytest.mark.parametrize("given", [{"swap_space": 4}, {"enable_lora": True}, {"dp": 2}])
def test_tgi_is_predicted_with_a_warning_about_an_argument_of_vllm(given):
    plain = profiler.predict(MODEL, "h100", engine="tgi")
    prediction = profiler.predict(MODEL, "h100", engine="tgi", **given)
    assert prediction.predicted == plain.predicted
    (warning,) = set(prediction.warnings) - set(plain.warnings)
    assert "is not modelled" in warning


@pytest.mark.parametrize("engine", ["tgi", "transformers"])
def test_a_feature_that_is_turned_off_suits_any_engine(engine):
    off = profiler.predict(MODEL, "h100", engine=engine, enable_lora=False, ep=False)
    plain = profiler.predict(MODEL, "h100", engine=engine)
    assert (off.predicted, off.warnings) == (plain.predicted, plain.warnings)


def test_compare_can_ignore_one_value_of_an_argument():
    ignored = parse_ignored(["speculative-config.num-speculative-tokens,max_lora_rank"])
    asked = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
        "max_lora_rank": 8,
    }
    assert without(asked, ignored) == {"speculative_config": {"method": "mtp"}}
    with pytest.raises(InputError, match=r"Did you mean 'speculative_config\.method'"):
        parse_ignored(["speculative_config.methd"])
