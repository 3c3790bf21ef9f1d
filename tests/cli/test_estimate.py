import json
import struct

import pytest

from tests.support.models import LLAMA

LLAMA_70B = "meta-llama/Llama-3.1-70B-Instruct"


def answers(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def words(printed):
    return " ".join(printed.out.split())


def test_a_pasted_line_gives_the_same_answer_quoted_or_not(kvscope):
    line = f"vllm serve {LLAMA_70B} -tp 4 --gpu-memory-utilization 0.9 --host 0.0.0.0"
    (quoted,) = answers(kvscope("estimate", line, "--gpu", "h100", "--json"))
    assert answers(kvscope("estimate", "--gpu", "h100", "--json", *line.split())) == [quoted]
    assert (quoted["outcome"], len(quoted["ranks"])) == ("ok", 4)
    assert quoted["settings"]["gpu_memory_utilization"] == 0.9


def test_the_explanation_has_the_numbers_and_fits_80_columns(kvscope):
    printed = kvscope(
        "estimate", LLAMA_70B, "--gpu", "h100", "-tp", "2", "-pp", "2", "--explain", "--rules"
    )
    assert "40 layers × 2,048 B" in words(printed)
    assert "1 × 79.19 GiB" in words(printed)
    assert max(map(len, printed.out.splitlines())) <= 80


def test_the_parameter_rule_from_a_bare_count(kvscope):
    (answer,) = answers(kvscope("estimate", "70B", "--rules", "--json"))
    assert answer["rules"]["parameter_rule_bytes"] == 168 * 10**9
    assert "42.0 GB" in kvscope("estimate", "70e9", "--rules", "--bits", "4").out


def test_the_kv_rule_from_a_quoted_figure(kvscope):
    printed = kvscope(
        "estimate", "70.6B", "--rules", "--kv-quote", "14GB/32k", "--max-model-len", "128k"
    )
    assert "141.2 weights + 56.0 KV + 9.86 (5%) 207.1 GB" in words(printed)


def test_the_rules_show_what_a_token_really_takes(kvscope):
    printed = kvscope("estimate", LLAMA_70B, "--rules")
    assert "327,680 bytes a token: 42.9 GB at 131,072 tokens" in words(printed)


def test_a_checkpoint_s_bytes_stand_beside_the_loaded_ones(kvscope, workspace):
    workspace.scenario(LLAMA)
    header = json.dumps(
        {"w": {"dtype": "BF16", "shape": [500], "data_offsets": [0, 1000]}}
    ).encode()
    (workspace.path / "model" / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header
    )
    assert "loaded, on all ranks" in kvscope("estimate", "model", "--gpu", "l4").out
    assert (
        answers(kvscope("estimate", "model", "--gpu", "l4", "--json"))[0]["checkpoint_bytes"]
        == 1000
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_request_of_a_file_gets_an_answer_in_order(kvscope, workspace, encoding):
    good = json.dumps({"model": "Qwen/Qwen3-8B", "settings": {"max_model_len": 1024}})
    lines = [good, "{oops", "", '{"model": "Qwen/Qwen3-8B", "gpu": "h1000"}', "7", good]
    (workspace.path / "requests.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    printed = kvscope("estimate", "--from", "requests.jsonl", "--gpu", "l4", "--json", status=2)
    assert [answer.get("outcome", "error") for answer in answers(printed)] == [
        "ok",
        *["error"] * 3,
        "ok",
    ]
    assert "requests.jsonl:4: Unknown GPU" in printed.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a model"),
        ([LLAMA_70B], "Name the GPU"),
        (["70B", "--gpu", "h100"], "only for --rules"),
        ([LLAMA_70B, "--gpu", "h100", "--max-num-seqs", "0"], "max_num_seqs: must be more than 0"),
        ([LLAMA_70B, "--gpu", "h100", "--engine", "sglang"], "engine"),
        ([LLAMA_70B, "--gpu", "h100", "--env", "X"], "NAME=VALUE"),
        (["70B", "--kv-quote", "14GB/32k"], "--max-model-len"),
        (["70B", "--kv-quote", "14GB"], "14GB/32k"),
        (["--from", "nowhere.jsonl"], "Cannot read"),
    ],
)
def test_bad_input_exits_2_with_the_next_step(kvscope, args, message):
    assert message in kvscope("estimate", *args, status=2).err


def test_calibrate_never_overwrites_another_kind_of_file(kvscope, workspace):
    (workspace.path / "notes.json").write_text("mine")
    assert "Cannot write" in kvscope("calibrate", "out", "--out", "notes.json", status=2).err
    assert (workspace.path / "notes.json").read_text() == "mine"


def test_a_pasted_tgi_line(kvscope):
    line = f"text-generation-launcher --model-id {LLAMA_70B} --num-shard 4 --max-total-tokens 9000"
    (answer,) = answers(kvscope("estimate", line, "--gpu", "h100", "--json"))
    assert (answer["outcome"], answer["engine_version"], len(answer["ranks"])) == ("ok", "3.3.7", 4)
    assert answer["settings"]["max_model_len"] == 9000
    assert "wiggle room 0.9" in words(kvscope("estimate", line, "--gpu", "h100", "--explain"))
