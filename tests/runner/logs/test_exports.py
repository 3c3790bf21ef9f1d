"""What a log console exports gives the plain log's record, or a refusal that names the cause."""

import csv
import io
import json

import pytest

from profiler import InputError
from profiler.runner.logs import exports
from tests.support.logs import OUT_OF_MEMORY, tgi_log, vllm_line, vllm_log

TRACE = ["Traceback (most recent call last):", '  File "/vllm/a.py", line 1, in capture_model']
LOGS = {
    "started": vllm_log(),
    "failed": [*vllm_log()[:7], vllm_line("Capturing CUDA graphs"), *TRACE, OUT_OF_MEMORY],
    "traceback": [*TRACE, OUT_OF_MEMORY],
    "tgi": tgi_log(),
}


def records(lines, key="message"):
    return [{"time": f"2026-01-02T03:04:{n:02}Z", key: line} for n, line in enumerate(lines)]


def rows(lines):
    return [[str(1767261600 * 10**9 + n), line] for n, line in enumerate(lines)]


def table(entries, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(entries[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(entries)
    return text.getvalue()


FORMS = {
    "indented": lambda lines: json.dumps(records(lines), indent=2),
    "indented, newest first": lambda lines: json.dumps(records(lines)[::-1], indent=2),
    "objects in a row": lambda lines: "\n".join(json.dumps(r, indent=2) for r in records(lines)),
    "one line": lambda lines: json.dumps({"events": records(lines), "next": "a b"}),
    "any key": lambda lines: json.dumps(records(lines, "entry")[::-1]),
    "rows": lambda lines: json.dumps({"result": [{"values": rows(lines)[::-1]}]}),
    "two streams": lambda lines: json.dumps([{"values": rows(lines)[n::2]} for n in (1, 0)]),
    "texts": lambda lines: json.dumps(lines),
    "one text": lambda lines: json.dumps({"output": "\n".join(lines)}),
    "JSON lines, newest first": lambda lines: "\n".join(map(json.dumps, records(lines)[::-1])),
    "CSV, newest first": lambda lines: table(records(lines, "@message")[::-1]),
    "CSV with semicolons": lambda lines: table(records(lines, "Message"), ";"),
    "newest first": lambda lines: "\n".join(lines[::-1]),
    "wrapped records": lambda lines: json.dumps(
        [{"id": "a", "source": each, "tags": ["a:b"]} for each in records(lines)[::-1]]
    ),
    "named cells": lambda lines: json.dumps(
        [[{"field": k, "value": v} for k, v in each.items()] for each in records(lines)[::-1]]
    ),
    "an answer with a message": lambda lines: json.dumps({"message": "OK", "all": records(lines)}),
    "the collector's level": lambda lines: json.dumps(
        [each | {"level": "info"} for each in records(lines)]
    ),
    "CSV with any column, under a title": lambda lines: f"Logs\n\n{table(records(lines, 'Text'))}",
    "no table": lambda lines: "\n".join(["run 3, log", *lines]),
}


def essence(record):
    return record.outcome, record.model, record.observed, record.settings


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("log", LOGS)
def test_an_export_gives_the_plain_logs_record(read, log, form):
    (plain,), (exported,) = read(LOGS[log]), read(FORMS[form](LOGS[log]).encode())
    assert essence(exported) == essence(plain)


def test_streams_that_each_hold_a_start_are_not_merged(read):
    streams = [{"values": rows(vllm_log(tokens))} for tokens in (24_576, 16_384)]
    found = read(json.dumps(streams).encode())
    assert [each.observed.kv_cache_tokens for each in found] == [24_576, 16_384]


def test_a_line_of_json_that_is_cut_off_is_refused(read):
    with pytest.raises(InputError, match="JSON that is cut off"):
        read(FORMS["one line"](vllm_log())[:-30].encode())


@pytest.mark.parametrize(("form", "command"), [("one line", "jq -r"), ("newest first", "tac FILE")])
def test_a_large_export_is_refused_with_the_command_that_converts_it(
    read, monkeypatch, form, command
):
    monkeypatch.setattr(exports, "LARGEST_DOCUMENT", 100)
    with pytest.raises(InputError, match=command):
        read(FORMS[form](vllm_log()).encode())


def test_ranks_out_of_order_do_not_turn_a_log_around(read):
    def ranks(minute, text):
        return [
            f"(Worker_TP{n} pid=1{n}) INFO 01-02 03:0{minute}:0{9 - n} [a.py:1] {text}"
            for n in range(8)
        ]

    lines = [*ranks(1, "Model loading took 2 GiB"), *ranks(2, "Available KV cache memory: 9 GiB")]
    assert [each.outcome for each in read([*lines, OUT_OF_MEMORY])] == ["oom_warmup"]


def test_the_last_line_shows_the_order_though_it_has_no_newline(read):
    (record,) = read("\n".join(vllm_log()[5::-2]).encode())
    assert (record.model, record.observed.kv_cache_tokens) == ("Qwen/Qwen3-8B", 24_576)


def test_json_that_was_pasted_in_a_fence_is_put_in_order(read):
    lines = [each.replace("01-02 03:04:05", "01-02 09:04:05") for each in vllm_log()]
    (record,) = read(f"```json\n{FORMS['indented, newest first'](lines)}\n```".encode())
    assert (record.outcome, record.model) == ("ok", "Qwen/Qwen3-8B")
