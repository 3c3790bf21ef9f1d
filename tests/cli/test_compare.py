import gzip
import json
import shutil
from xml.etree import ElementTree

import pytest

from tests.support.cli import ROOT
from tests.support.logs import text_of, vllm_log
from tests.support.records import sized, store

RESULTS = ROOT / "results"
PUBLISHED = RESULTS / "published" / "vllm.jsonl"
HOSTILE = "<img src=x onerror=alert(1)>]]>\x1b[2J\x00\ufffe|`[a](b) @team #1 https://x.test"


def lines(captured):
    return [json.loads(line) for line in captured.out.splitlines()]


@pytest.fixture
def sides(workspace):
    for name, activation in (("base", 2), ("new", 3)):
        short = sized(
            id="a", model=HOSTILE, activation=activation, settings={"max_model_len": 1024}
        )
        store(workspace.path / name, short, sized(id="b"))
    return "base", "new"


@pytest.fixture
def qwen(workspace):
    rows = [line for line in PUBLISHED.read_text().splitlines() if '"llmdver-' in line]
    (workspace.path / "qwen.jsonl").write_text(text_of(rows))
    return "qwen.jsonl"


@pytest.mark.parametrize(
    ("base", "new", "change", "cause"),
    [
        ("0.15", "0.16", 0, None),
        ("0.16", "0.17", 22_304, "activation"),
        ("0.17", "0.18", -752, "non_torch"),
    ],
)
def test_the_published_steps_of_qwen3(kvscope, qwen, base, new, change, cause):
    (found,) = lines(kvscope("compare", f"{qwen}@{base}", f"{qwen}@{new}", "--json"))
    assert found["kv_cache_tokens_change"] == sum(found["causes"].values()) == change
    notable = [name for name, tokens in found["causes"].items() if abs(tokens) > abs(change) / 10]
    assert notable == ([cause] if cause else [])


def test_the_history_marks_those_steps(kvscope, qwen):
    history = kvscope("report", qwen, "--details").out.partition("History of")[2]
    assert [line for line in history.splitlines() if line.startswith("*")] == [
        "* At 0.17.0: +22,304 tokens (+8.1%): peak activation −3.41 GiB",
        "* At 0.18.0: −752 tokens (−0.25%): non-torch +122.9 MiB",
    ]


def test_sets_of_one_version_are_a_history_by_date(kvscope, workspace):
    for name, day, activation in (("a", 3, 3), ("b", 1, 2), ("c", 2, 2)):
        record = sized(activation=activation, started_at=f"2026-01-0{day}T00:00:00Z")
        store(workspace.path / "nightly" / name, record)
    assert (
        "* At 2026-01-03 (0.19.0): −8,192 tokens" in kvscope("report", "nightly", "--details").out
    )


def test_the_real_upgrade_passes(kvscope):
    found = lines(kvscope("compare", str(RESULTS / "upgrade"), "--max-loss", "0", "--json"))
    versions = [(each["base"]["engine_version"], each["new"]["engine_version"]) for each in found]
    assert versions == [("0.34.0", "0.35.0")] * 2
    assert {each["status"] for each in found} == {"unchanged"}


def test_the_real_smaller_pool_fails_on_its_budget(kvscope):
    folders = str(RESULTS / "upgrade"), str(RESULTS / "smaller-pool")
    done = kvscope("compare", *folders, "--ignore", "kv_cache_memory_bytes", "--json", status=1)
    assert [each["causes"]["budget"] for each in lines(done)] == [-11_648] * 2


def test_plain_logs_and_exported_records_are_compared(kvscope, workspace):
    for name, tokens in (("old.log", 24_576), ("new.log", 16_384)):
        (workspace.path / name).write_text(text_of(vllm_log(tokens)))
    (workspace.path / "old.jsonl").write_text(kvscope("import", "old.log", "--json").out)
    for base in ("old.log", "old.jsonl"):
        assert "−8,192 tokens (−33.3%)" in kvscope("compare", base, "new.log", status=1).out


@pytest.mark.parametrize("harm", ["cut", "lost"])
@pytest.mark.parametrize("side", ["base", "new"])
def test_a_damaged_record_fails_the_gate_and_is_skipped_in_a_report(kvscope, workspace, side, harm):
    for name in ("base", "new"):
        shutil.copytree(RESULTS / "quickstart", workspace.path / name)
    record = min((workspace.path / side).glob("*/record.json"))
    record.write_text('{"schema') if harm == "cut" else record.unlink()
    name = f"{side}/{record.parent.name}/record.json"
    assert name in kvscope("compare", "base", "new", "--allow-missing", status=1).out
    assert name in kvscope("report", side).err


def test_junit_has_a_case_for_each_run(kvscope, workspace, sides):
    done = kvscope("compare", *sides, "--out", "gate.xml", status=1)
    suite = ElementTree.parse(workspace.path / "gate.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite[0].get("name").startswith("<img src=x")
    assert suite[0][0].get("message") == "−8,192 tokens (−4.4%): peak activation +1.00 GiB"
    assert done.out.startswith("Failed: 1 regressed, 1 unchanged")


def test_text_from_a_scenario_stays_text(kvscope, sides):
    assert "\x1b" not in kvscope("compare", *sides, status=1).out
    markdown = kvscope("compare", *sides, "--format", "markdown", status=1).out
    assert r"\<img src=x onerror=alert(1)\>" in markdown
    assert [each for each in ("[a](b)", "@team", "#1", "https://") if each in markdown] == []


def test_the_benchmark_formats_hold_the_new_figures_under_names_without_a_version(kvscope, sides):
    name = "org/model on L4, vllm max_model_len=8192"
    bencher = json.loads(kvscope("compare", *sides, "--format", "bencher", status=1).out)
    assert bencher[name]["kv-cache-tokens"] == dict.fromkeys(
        ("value", "lower_value", "upper_value"), 186_368
    )
    done = kvscope("compare", *sides, "--format", "github-action-benchmark", status=1)
    assert (
        json.loads(done.out)[1].items()
        >= {"name": name, "unit": "tokens", "value": 186_368}.items()
    )


@pytest.mark.slow
def test_a_closed_pipe_does_not_turn_a_regression_into_a_pass(workspace, sides):
    child = workspace.start("compare", *sides)
    child.stdout.close()
    with child:
        assert child.wait() == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("base", "nowhere"), "nowhere does not exist"),
        (("base",), "Give NEW as well"),
        (("base@0.7", "new"), "has no run of 0.7.0. It has 0.19.0"),
        (("base", "new", "--max-loss", "0.01"), "a share such as 1%"),
        (("base", "new", "--max-loss", "-1%"), "a share such as 1%"),
        (("base", "new", "--threshold", "wieghts=1%"), "Did you mean 'weights_bytes'"),
        (("base", "new", "--threshold", "weights"), "FIGURE=LIMIT"),
        (("base", "new", "--ignore", "gpus"), "Did you mean 'gpu'"),
        (("base", "new", "--out", "base/a/record.json"), "outside the runs' own folders"),
    ],
)
def test_bad_input(kvscope, sides, args, message):
    assert message in kvscope("compare", *args, status=2).err


@pytest.mark.slow
def test_a_scenarios_thresholds_reach_the_gate_with_no_new_start(workspace):
    workspace.scenario()
    workspace.kvscope("run", "scenario.yaml", "--out", "base")
    settings = {"kv_cache_memory_bytes": "900MiB"}
    workspace.scenario(settings=settings)
    (first,) = workspace.run()
    workspace.kvscope("compare", "base", "out", status=1)
    workspace.scenario(settings=settings, thresholds={"capacity": "20%"})
    assert workspace.run()[0]["started_at"] == first["started_at"]
    workspace.kvscope("compare", "base", "out")


def test_the_manual_shows_real_output(kvscope, qwen):
    shown = (ROOT / "docs" / "comparing.md").read_text().split("```text\n")[1].split("```")[0]
    output = kvscope("compare", f"{qwen}@0.17", f"{qwen}@0.16", status=1).out
    assert [part for part in shown.split("\n\n") if part not in output] == []


@pytest.mark.parametrize("content", [b"", gzip.compress(b"x" * 999)[:12]], ids=["empty", "cut"])
def test_a_damaged_log_in_a_folder_fails_the_gate(kvscope, workspace, content):
    (workspace.path / "logs").mkdir()
    (workspace.path / "logs" / "a.log").write_text(text_of(vllm_log()))
    (workspace.path / "logs" / "notes.txt").write_text("not a log")
    kvscope("compare", "logs", "logs")
    (workspace.path / "logs" / "b.log.gz").write_bytes(content)
    assert "b.log.gz" in kvscope("compare", "logs", "logs", status=1).out
