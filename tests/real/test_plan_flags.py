"""The lines that `plan` emits, before real vLLM's own argument parser."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from profiler.capture.install import choose_engine, ensure_installed
from profiler.core.spec import EngineSpec
from tests.support.cli import json_lines

pytestmark = pytest.mark.slow

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
command = ServeSubcommand()
command.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.load(sys.stdin):
    parsed = parser.parse_args(words)
    command.validate(parsed)
    print("parsed", json.dumps(vars(parsed), default=str))
"""
QUESTIONS = [
    "meta-llama/Llama-3.1-70B-Instruct --context 128k --concurrency 4",
    "meta-llama/Llama-3.1-70B-Instruct --context 128k --gpu 1xh200 --concurrency 2 "
    "--allow-fp8-kv --allow-quantized",
    "Qwen/Qwen2.5-7B-Instruct --context 512 --concurrency 500 --instance g6.48xlarge",
    "Qwen/Qwen3-8B --context 4k --dtype float16 --no-enable-prefix-caching --enforce-eager",
]


def test_real_vllm_reads_the_planned_settings_from_the_emitted_flags(workspace):
    choice = choose_engine(EngineSpec(version="0.35.0"), "cpu")
    ensure_installed(choice, print)
    asked = [("plan", *each.split()) for each in QUESTIONS]
    lines = [shlex.split(workspace.kvscope(*each, "--emit", "vllm").stdout)[1:] for each in asked]
    python = Path(choice.command[0]).with_name("python")
    done = subprocess.run(
        [python, "-c", PARSE], input=json.dumps(lines), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    parsed = [
        json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("parsed ")
    ]
    planned = [json_lines(workspace.kvscope(*each, "--json"))[0]["settings"] for each in asked]
    assert [
        {name: read[name] for name in own} for read, own in zip(parsed, planned, strict=True)
    ] == planned
    assert {
        "kv_cache_dtype",
        "quantization",
        "pipeline_parallel_size",
        "max_num_seqs",
    } <= set().union(*planned)
