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
        ("SSHPASS", "123456"),
        ("HTTPS_PROXY", "me:sesame@proxy:3128"),
        ("PIP_INDEX_URL", f"https://example.org/{SECRET}/simple"),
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
        "PYTORCH_ROCM_ARCH": "gfx942",
        "NCCL_SOCKET_IFNAME": "enp175s0f0",
        "SERVED_MODEL_NAME": "qwen3-8b",
        "UV_INDEX_URL": "https://example.org/3f2a9c1d77be04a1/cu129",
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
        "proxy=me:{}@proxy.example:3128",
        "hf_token_read={}",
        "https://example.org/model.tar?X-Amz-Signature={}&n=1",
        "docker run -e ANYTHING={} image",
        "Authorization: Basic {}",
        "      HF_TOKEN_READ:  {}",
        'OPENAI_KEY = "{}"',
        "api_key=('first1', '{}')",
        "api_key=SecretStr('{}')",
        '{{"api-key": ["{}"]}}',
        "Invalid API key: {}",
        "curl -u me:{} localhost",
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


@pytest.mark.parametrize(
    "line",
    [
        "Time to first token: 0.52s, bytes/token: 131072.0",
        "model='sk-team-model-large-v1'",
        "HF_TOKEN: not set",
        "docker run -u 1000:1000 image",
    ],
)
def test_harmless_text_is_shown(line):
    assert Redactor({}).text(line) == line
