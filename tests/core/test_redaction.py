from pathlib import Path

import pytest

from profiler.core.redaction import Redactor


def test_secrets_are_known_by_whole_words_of_their_names():
    env = {
        "HF_TOKEN": "x",
        "AWS_SECRET_ACCESS_KEY": "y",
        "TOKENIZERS_PARALLELISM": "no",
        "VLLM_MAX_TOKENS_PER_EXPERT": "163840",
        "VLLM_QUANT_PER_TOKEN": "1",
    }
    hidden = {name for name, value in Redactor(env).env(env).items() if value == "<redacted>"}
    assert hidden == {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY"}


def test_arguments_lose_their_secrets_and_nothing_else():
    args = [
        "env",
        "HF_TOKEN=abc",
        "--api-key",
        "one",
        "two",
        "--hf-token=t",
        "model",
        "--seed",
        "7",
    ]
    assert " ".join(Redactor({}, args).args(args)) == (
        "env HF_TOKEN=<redacted> --api-key <redacted> <redacted> --hf-token=<redacted> "
        "model --seed 7"
    )


@pytest.mark.parametrize(
    "line",
    [
        "token hf_" + "S3CRET" * 6,
        "Authorization: Bearer S3CRET.x",
        "proxy http://user:S3CRET@proxy.example",
        "{'api_key': ['S3CRET', 'S3CRET2'], 'port': 1}",
        "Namespace(api_key='S3CRET', port=1)",
    ],
)
def test_a_secret_that_we_were_never_told_is_known_by_its_shape(line):
    assert "S3CRET" not in Redactor({}).text(line)


def test_a_short_secret_does_not_damage_figures():
    assert Redactor({"API_KEY": "23"}).text("23,296 tokens") == "23,296 tokens"


def test_the_home_folder_is_not_stored():
    assert Redactor({}).text(f'File "{Path.home()}/a.py"') == 'File "~/a.py"'


def test_a_setting_with_token_in_its_name_is_no_secret():
    args = (
        "--long-prefill-token-threshold",
        "512",
        "-cc.prefill_cudagraph_capture_token_sizes=[8]",
    )
    assert Redactor({}, args).args(args) == args


def test_secrets_inside_a_json_argument_are_found_there_and_in_the_log():
    args = [
        "--extra",
        '{"s3_secret_access_key": "S3CRET-one", "api_key":"S3CRET-two", "region": "eu"}',
    ]
    redactor = Redactor({}, args)
    assert "S3CRET" not in redactor.args(args)[1] + redactor.text("cannot sign with S3CRET-one")
    assert '"region": "eu"' in redactor.args(args)[1]


def test_a_secret_among_an_arguments_fields_is_redacted():
    args = ("--backend", "kind=http,api_key=abc123xyz,model=m", "--data", "output_tokens=123456")
    shown = ("--backend", "kind=http,api_key=<redacted>,model=m", *args[2:])
    assert Redactor({}, args).args(args) == shown


def test_a_key_that_is_a_number_is_redacted_and_other_numbers_are_not():
    hidden = Redactor({}).values({"watermark_config": {"key": 987, "experts_per_token": 8}})
    assert hidden == {"watermark_config": {"key": "<redacted>", "experts_per_token": 8}}
    assert Redactor({}).text('{"key":987,"num_key":8}') == '{"key":"<redacted>","num_key":8}'
    for text in ("{'key': 987}", "WatermarkConfig(key=987, width=8)"):
        assert Redactor({}).text(text) == text.replace("987", "<redacted>")
