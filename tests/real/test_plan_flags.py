"""The flags that `plan` emits and that a run writes, before real vLLM's own argument parser."""

import csv
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.settings import SETTING_NAMES
from profiler.core.spec import EngineSpec
from profiler.engines.vllm.arguments import serve_arguments
from profiler.engines.vllm.command_line import serve_flags
from tests.support.cli import json_lines

pytestmark = pytest.mark.slow

PARSE = """
import dataclasses, json, runpy, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
command = ServeSubcommand()
command.subparser_init(parser.add_subparsers(dest="subparser"))
def plain(value):
    if isinstance(value, set):
        return sorted(value)
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return getattr(value, "name", str(value))
for words, is_whole in json.load(sys.stdin):
    parsed = parser.parse_args(words)
    if is_whole:
        command.validate(parsed)
    print("parsed", json.dumps(vars(parsed), default=plain))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
QUESTIONS = [
    "meta-llama/Llama-3.1-70B-Instruct --context 128k --concurrency 4",
    "meta-llama/Llama-3.1-70B-Instruct --context 128k --gpu 1xh200 --concurrency 2 "
    "--allow-fp8-kv --allow-quantized",
    "Qwen/Qwen2.5-7B-Instruct --context 512 --concurrency 600 --instance g6.48xlarge",
    "meta-llama/Llama-3.1-70B-Instruct --context 128k --gpu 3xh100",
    "Qwen/Qwen3-8B --context 4k --dtype float16 --no-enable-prefix-caching --enforce-eager",
]
SCRIPT = Path(__file__).parents[2] / "scripts/list_vllm_arguments.py"
TABLE = serve_arguments()
BY_HAND = [
    {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    {"compilation_config": {"custom_ops": ["all"], "pass_config": {"fuse_norm_quant": False}}},
    {"kv_events_config": {"topic": "a.b"}, "limit_mm_per_prompt": {"image": 0}},
    {"allowed_origins": ["*"], "hf_token": True, "watermark": -0.5},
    {"lora_modules": [{"name": "a", "path": "b"}]},
]
_READ_FURTHER = ("config", "device_ids", "lora_modules")


def samples():
    """A value of each plain argument, and both values of a switch."""
    for name, each in TABLE.types.items():
        if each.release != TABLE.release or "." in name or name in (*SETTING_NAMES, *_READ_FURTHER):
            continue
        values = {"switch": [True, False], "integer": [3], "number": [0.25], "text": ["word"]}
        for value in each.choices[-1:] or values.get(each.kind, ()):
            yield {name: TABLE.read(name, value, checks_choices=True)}


def holds(read, given):
    if isinstance(given, dict):
        return all(holds(read[key], each) for key, each in given.items())
    if isinstance(given, list):
        return len(read) == len(given) and all(map(holds, read, given))
    return read == given or (read, given) == (None, False)


def test_real_vllm_reads_our_flags_and_has_the_arguments_of_our_table(workspace, tmp_path):
    """One test, since importing vLLM takes most of the time."""
    choice = choose_engine(EngineSpec(version="0.35.0"), "cpu")
    ensure_installed(choice, print)
    asked = [("plan", *each.split()) for each in QUESTIONS]
    emitted = [shlex.split(workspace.kvscope(*each, "--emit", "vllm").stdout)[1:] for each in asked]
    planned = [json_lines(workspace.kvscope(*each, "--json"))[0]["settings"] for each in asked]
    others = [*BY_HAND, *samples()]
    written = [["serve", "m", *serve_flags(TABLE.read_settings(each), (), None)] for each in others]
    lines = [*((each, True) for each in emitted), *((each, False) for each in written)]
    python = Path(choice.command[0]).with_name("python")
    done = subprocess.run(
        [python, "-c", PARSE, SCRIPT, tmp_path / "table.csv"],
        input=json.dumps(lines),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    parsed = [
        json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("parsed ")
    ]
    pairs = zip(parsed, [*planned, *others], strict=True)
    assert [given for read, given in pairs if not holds(read, given)] == []
    assert {
        "kv_cache_dtype",
        "quantization",
        "pipeline_parallel_size",
        "max_num_seqs",
    } <= set().union(*planned)
    assert len(others) > 300

    with (tmp_path / "table.csv").open() as file:
        real = {row.pop("name"): row for row in csv.DictReader(file)}
    assert real == {
        name: each._asdict() | {"choices": " ".join(each.choices)}
        for name, each in TABLE.types.items()
        if each.release == TABLE.release
    }
