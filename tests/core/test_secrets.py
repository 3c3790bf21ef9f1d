"""A value is shown only if it is known to be harmless."""

import json

import pytest

from profiler.core.redaction import REDACTED, Redactor

SECRET = "zq81Lmn0pXw7"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN_READ", SECRET),
        ("PGPASSWORD", "12345"),
        ("WHATEVER", SECRET),
        ("WHATEVER", "correct horse battery"),
        ("WEBHOOK", f"https://example.org/hooks/{SECRET}"),
        ("NCCL_SOMETHING", SECRET),
    ],
)
def test_an_unknown_value_is_hidden(name, value):
    assert Redactor({}).env({name: value})[name].startswith(REDACTED)


def test_a_harmless_value_is_shown():
    env = {
        "VLLM_ATTENTION_BACKEND": "FLASHINFER",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "VLLM_MAX_TOKENS_PER_EXPERT": "163840",
        "HF_HOME": "/data/hub",
        "HF_ENDPOINT": "https://example.org",
        "WHATEVER": "1",
    }
    assert Redactor({}).env(env) == env


def test_two_hidden_values_that_make_two_runs_are_told_apart():
    assert Redactor({}).env({"MINE": SECRET}) != Redactor({}).env({"MINE": SECRET[::-1]})


@pytest.mark.parametrize(
    "line",
    [
        "Command '['vllm', 'serve', '--api-key', 'first1', '{}']' returned 1",
        "vllm serve m --api-key {} --port 1",
        "postgres://me:{}@db/name",
        "https://example.org/model.tar?X-Amz-Signature={}&n=1",
        "docker run -e ANYTHING={} image",
        "Authorization: Basic {}",
        '{{"accessToken": "{}"}}',
    ],
)
def test_a_secret_in_text_is_hidden(line):
    shown = Redactor({}).text(line.format(SECRET))
    assert (SECRET in shown, REDACTED in shown) == (False, True)


def test_filtered_json_is_still_json():
    text = json.dumps({"log": json.dumps({"password": SECRET}), "max_tokens": 123456789})
    shown = json.loads(Redactor({}).text(text))
    assert (json.loads(shown["log"]), shown["max_tokens"]) == ({"password": REDACTED}, 123456789)
