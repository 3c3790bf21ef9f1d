"""A sweep over arguments that the model does not know, through the command."""

import json

import pytest

from tests.support.cli import json_lines

pytestmark = pytest.mark.slow

SECRETS = {"api_key": "k3y", "hf_token": "a-hub-secret"}
DRAFTER = {"method": "ngram", "num_speculative_tokens": 3}


def test_they_are_measured_stored_and_shown_without_their_secrets(gpu_workspace):
    sweep = {
        "include": [{"speculative_config": DRAFTER, "env.MODE": "a"}, {"cpu_offload_gb": 1}],
        "workload": {"concurrency": 2, "prompt_tokens": 8, "output_tokens": 2},
    }
    gpu_workspace.scenario(settings=SECRETS, **sweep)
    preview = gpu_workspace.kvscope("run", "scenario.yaml", "--dry-run")
    done = gpu_workspace.kvscope("run", "scenario.yaml", "--out", "out", "--json", "--jobs", "1")
    drafted, offloaded = json_lines(done)
    assert (drafted["settings"]["speculative_config"], drafted["env"]) == (DRAFTER, {"MODE": "a"})
    assert (offloaded["outcome"], offloaded["settings"]["cpu_offload_gb"]) == ("ok", 1)
    assert offloaded["workload_result"]["completed"] == 2  # so the requests had the key
    assert json.dumps(DRAFTER, separators=(",", ":")) in preview.stdout

    report = gpu_workspace.kvscope("report", "out")
    assert "ngram" in report.stdout
    stored = [path.read_text() for path in gpu_workspace.out.rglob("*") if path.is_file()]
    shown = [text for each in (preview, done, report) for text in (each.stdout, each.stderr)]
    assert [each for each in SECRETS.values() if each in "".join(stored + shown)] == []

    gpu_workspace.scenario(settings=dict.fromkeys(SECRETS, "another-secret"), **sweep)
    again = json_lines(gpu_workspace.kvscope("run", "scenario.yaml", "--dry-run", "--json"))
    assert [run["id"] for run in again] == [drafted["id"], offloaded["id"]]
