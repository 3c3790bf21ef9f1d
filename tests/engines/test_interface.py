"""An engine is one folder and one registry line, and no other code knows it."""

import ast
import re
import sys

import pytest

from profiler.engines.registry import ENGINES
from tests.support.cli import ROOT, json_lines

MODEL = "Qwen/Qwen3-8B"


@pytest.fixture
def toy(workspace):
    workspace.command = [sys.executable, "-m", "tests.support.toy_engine"]
    return workspace


@pytest.mark.slow
def test_a_new_engine_is_run_diagnosed_and_imported(toy):
    toy.scenario(engine="toy", sweep={"max_model_len": [1024, 4096]})
    fits, too_long = toy.run()
    assert (fits["engine"], fits["engine_version"], fits["outcome"]) == ("toy", "1.0.0", "ok")
    assert fits["observed"]["kv_cache_tokens"] == fits["predicted"]["kv_cache_tokens"] == 3200
    assert too_long["outcome"] == too_long["prediction"]["outcome"] == "kv_cache_too_small"
    assert too_long["diagnosis"]["remedies"][0]["settings"] == {"max_model_len": 3072}

    logs = [toy.out / each["id"] / "engine.log" for each in (fits, too_long)]
    imported = json_lines(toy.kvscope("import", *logs, "--json"))
    assert [(each["engine"], each["outcome"]) for each in imported] == [
        ("toy", "ok"),
        ("toy", "kv_cache_too_small"),
    ]
    assert imported[0]["observed"]["kv_cache_tokens"] == 3200
    assert "engine=toy-1.0.0" in toy.kvscope("report", "out").stdout


@pytest.mark.slow
def test_a_new_engine_is_estimated_and_planned(toy):
    flags = "--engine", "Toy", "--max-model-len"
    estimate = toy.kvscope("estimate", MODEL, "--gpu", "l4", *flags, "4K").stdout
    assert "Toy 1.0.0" in estimate
    assert "It starts." in estimate

    asked = "plan", MODEL, "--gpu", "l4,l40s", "--context", "32K", "--concurrency", "4"
    (option,) = json_lines(toy.kvscope(*asked, "--engine", "toy", "--json"))
    assert (option["engine"], option["gpu"]) == ("toy", "L40S")
    assert toy.kvscope(*asked, "--emit", "toy").stdout == f"toy {MODEL} --context 32768\n"


def test_without_its_registry_line_an_engine_is_unknown(workspace):
    done = workspace.kvscope("estimate", MODEL, "--gpu", "l4", "--engine", "toy", status=2)
    assert "engine: 'toy' is not a valid value" in done.stderr


def test_no_code_outside_engines_holds_an_engine_s_name_or_variable():
    own_word = re.compile(rf"{'|'.join(ENGINES)}|(VLLM|TGI)_\w+|text-generation-launcher")
    package = ROOT / "profiler"
    found = {
        (str(path.relative_to(package)), node.value)
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "engines") or path.parent.name == "base"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and own_word.fullmatch(str(node.value))
    }
    assert found == {("core/value_types.py", "vllm")}  # the default engine
