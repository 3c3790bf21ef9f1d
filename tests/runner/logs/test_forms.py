"""One start-up gives one record, whatever its log has been through."""

import gzip
import json
import textwrap

import pytest

from tests.support.logs import OUT_OF_MEMORY, text_of, tgi_log, vllm_line, vllm_log

STAMP = "2025-01-02T03:04:05.123456789Z"
BAR = "Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:01<00:01,  1.00it/s]"


def each_line(change):
    return lambda lines: text_of(map(change, lines)).encode()


def encoded(encoding, newline="\n"):
    return lambda lines: text_of(lines).replace("\n", newline).encode(encoding)


def with_noise(noise):
    return lambda lines: text_of(lines[:-2]).encode() + noise + text_of(lines[-2:]).encode()


FORMS = {
    "crlf": encoded("utf-8", "\r\n"),
    "byte order mark": encoded("utf-8-sig"),
    "powershell": encoded("utf-16", "\r\n"),
    "utf-16 with no mark": encoded("utf-16-le"),
    "tail of powershell": lambda lines: b"\0" + encoded("utf-16-le", "\r\n")(lines),
    "rotated": lambda lines: bytes(4097) + text_of(lines).encode(),
    "docker's api": lambda lines: b"".join(
        b"\1\0\0\0" + len(line).to_bytes(4) + line
        for line in text_of(lines).encode().splitlines(True)
    ),
    "cut inside a character": lambda lines: f"{text_of(lines)}█".encode()[:-1],
    "gzip": lambda lines: gzip.compress(text_of(lines).encode()),
    "no last newline": lambda lines: "\n".join(lines).encode(),
    "colours": each_line(lambda line: line.replace("INFO", "\x1b[32mINFO\x1b[0m")),
    "colours through syslog": each_line(lambda line: line.replace("INFO", "#033[32mINFO#033[0m")),
    "docker": each_line(lambda line: f"{STAMP} {line}"),
    "containerd": each_line(lambda line: f"{STAMP} stdout F {line}"),
    "compose": each_line(lambda line: f"llm-1  | {line}"),
    "kubectl": each_line(lambda line: f"[pod/llm-5d4/server] {line}"),
    "journald": each_line(lambda line: f"Jan 02 03:04:05 host llm[77]: {line}"),
    "ray": each_line(lambda line: f"(ServeReplica:llm pid=9) {line}"),
    "docker json": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout"})),
    "bad bytes": with_noise(b"\xff\xfe\x00\x80 \xc3(\n"),
    "progress bars": with_noise(f"\r{BAR}\r{BAR}\r".encode()),
    "a very long line": with_noise(b"KV cache 1, Error: (" * 150_000 + b"\n"),
    "megabytes of requests": with_noise(b'INFO: 10.0.0.1:1 - "GET /health" 200 OK\n' * 60_000),
    "advice": with_noise(b"WARNING: if you run out of memory, lower the utilization\n"),
    "an error that it got over": with_noise(f"{OUT_OF_MEMORY}\n".encode()),
}


def substance(record):
    return record.outcome, record.model, record.settings, record.observed, record.warnings


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("log", "tokens"), [(vllm_log(), 24_576), (tgi_log(), 20_000)])
def test_the_form_changes_nothing(read, log, tokens, form):
    (plain,), (record,) = read(log), read(FORMS[form](log))
    assert (plain.outcome, plain.observed.kv_cache_tokens, plain.warnings) == ("ok", tokens, ())
    assert substance(record) == substance(plain)


@pytest.mark.parametrize("width", [72, 80, 93])
def test_wrapped_lines(read, width):
    cut = [line[at : at + width] for line in vllm_log() for at in range(0, len(line), width)]
    with_a_long_word = [*vllm_log(), vllm_line(f"Wrote {'x' * 500}")]
    between_words = [
        piece
        for line in with_a_long_word
        for piece in textwrap.wrap(line, width, break_long_words=False)
    ]
    for lines in (cut, between_words):
        assert list(map(substance, read(lines))) == list(map(substance, read(vllm_log())))


def test_a_prompt_in_the_log_is_not_taken_for_a_figure(read):
    prompt = vllm_line(f"Received request 1: prompt: 'GPU KV cache size: 5 tokens {OUT_OF_MEMORY}'")
    assert list(map(substance, read([*vllm_log(), prompt]))) == [substance(read(vllm_log())[0])]


def test_a_cut_off_gzip_is_read_up_to_the_damage(read):
    (record,) = read(gzip.compress(text_of(vllm_log()).encode())[:-6])
    assert record.observed.kv_cache_tokens == 24_576
    assert "damaged" in record.warnings[0]
