"""What needs no scheduler."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from profiler.cluster import kubernetes, slurm
from profiler.cluster.order import Order
from profiler.scenario import load_scenario
from profiler.store import ResultsFolder


def submit(kvscope, to, *args, **options):
    return kvscope("submit", "scenario.yaml", "--to", to, *args, **options)


def test_a_shell_that_runs_the_dry_run_submits_what_kvscope_does(kvscope, workspace, monkeypatch):
    sbatch = workspace.path / "sbatch"
    sbatch.write_text('#!/bin/sh\n{ printf "%s\\n" "$@"; cat; } >>"$SEEN"; echo "7;cluster"\n')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(workspace.path), prepend=":")
    setup = ["echo $HOME `date`", "cat <<KVSCOPE_JOB\nKVSCOPE_JOB"]
    workspace.scenario(
        sweep={"tp": [1, 2]}, slurm={"setup": setup, "options": "--comment=$(a) 'b'"}
    )
    monkeypatch.setenv("SEEN", "by-the-shell")
    subprocess.run(["bash", "-c", submit(kvscope, "slurm", "--dry-run").out], check=True)
    monkeypatch.setenv("SEEN", "by-kvscope")
    assert submit(kvscope, "slurm").out.startswith("7: ")
    seen = (workspace.path / "by-kvscope").read_text()
    assert seen == (workspace.path / "by-the-shell").read_text()
    assert [line for line in seen.split() if "--gres" in line] == ["--gres=gpu:1", "--gres=gpu:2"]


@pytest.mark.slow
def test_an_order_holds_the_whole_scenario(workspace):
    workspace.scenario(
        sweep={"cudagraph_capture_sizes": [[1, 2], None], "compile_cache": ["cold", "shared"]},
        settings={"hf_overrides": {"a": [1]}, "enforce_eager": False},
        repeats=300,
        workload={},
        find={},
        skip_hopeless=True,
        thresholds={"weights": "1%"},
        timeouts={"startup": 5},
    )
    scenario = load_scenario(workspace.path / "scenario.yaml")
    order = Order.model_validate_json(slurm.draft(scenario, workspace.out, None).order.text)
    assert order.scenario(0, workspace.path) == scenario
    assert order.batches[0].tasks == 1000


@pytest.mark.slow
def test_tgi_starts_through_its_images_entry_point(kvscope, workspace):
    image = "ghcr.io/huggingface/text-generation-inference:3.3.5"
    workspace.scenario(model="Qwen/Qwen3-8B", engine={"name": "tgi", "image": image})
    documents = list(YAML(typ="safe").load_all(submit(kvscope, "kubernetes", "--dry-run").out))
    engine = (
        Order.model_validate_json(documents[1]["data"]["order.json"]).batches[0].runs[0].spec.engine
    )
    assert (engine.command, engine.version, engine.image) == (
        ("/tgi-entrypoint.sh",),
        "3.3.5",
        None,
    )
    assert documents[-1]["spec"]["template"]["spec"]["containers"][0]["image"] == image


@pytest.mark.parametrize(
    ("to", "keys", "message"),
    [
        ("slurm", {"slurm": {"partition": "a; rm x"}}, "slurm.partition: expected a value such as"),
        ("slurm", {"slurm": {"time": "soon"}}, "expected a time"),
        ("slurm", {"slurm": {"partiton": "a"}}, "Did you mean 'partition'"),
        ("slurm", {"slurm": {"options": ["--wrap=rm x"]}}, "kvscope sets --wrap itself"),
        ("slurm", {"slurm": {"options": ["other.sh"]}}, "as --name=value"),
        ("slurm", {"extra_args": ["--api-key", "k3y"]}, "holds a secret"),
        ("slurm", {"extra_args": ["--nnodes", "2"]}, "several hosts"),
        ("slurm", {"find": "max_model_len", "settings": {"max_model_len": 9}}, "cannot be set too"),
        ("slurm", {"slurm": {"gres": "gpu:h100:1"}}, "with no count"),
        ("slurm", {"slurm": {"options": ["--gpus=2"]}}, "kvscope sets --gpus itself"),
        ("slurm", {"slurm": {"setup": f"export HF_TOKEN=hf_{'a' * 30}"}}, "holds a secret"),
        ("slurm", {"settings": {"hf_overrides": {"token": "abcdefgh"}}}, "holds a secret"),
        ("slurm", {"find": {"up_to": 100}, "workload": {}}, "below the workload's 272 tokens"),
        ("slurm", {"find": "dtype"}, "find: 'dtype' is not a valid value"),
        ("kubernetes", {"kubernetes": {"namespace": "A_b"}}, "kubernetes.namespace"),
        ("kubernetes", {"kubernetes": {"tolerations": [{"efect": "x"}]}}, "tolerations.efect"),
        ("kubernetes", {"kubernetes": {"env": {"HF_TOKEN": "abcdefgh"}}}, "Put it in the Secret"),
        ("kubernetes", {"engine": "transformers"}, "Give kubernetes.image"),
    ],
)
def test_bad_input(kvscope, workspace, to, keys, message):
    workspace.scenario(**keys)
    assert message in submit(kvscope, to, "--dry-run", status=2).err


@pytest.mark.parametrize(("to", "program"), [("slurm", "sbatch"), ("kubernetes", "kubectl")])
@pytest.mark.slow
def test_a_host_without_the_schedulers_program(kvscope, workspace, monkeypatch, to, program):
    workspace.scenario()
    monkeypatch.setenv("PATH", str(workspace.path))
    assert f"{program} is not on PATH" in submit(kvscope, to, status=3).err


def test_status_of_a_folder_with_no_jobs(kvscope):
    assert "Nothing was submitted" in kvscope("status", ".", status=2).err


def test_two_results_folders_never_share_one_on_the_volume(workspace):
    workspace.scenario()
    scenario = load_scenario(workspace.path / "scenario.yaml")
    drafts = (kubernetes.draft(scenario, workspace.path / each / "out", None) for each in "ab")
    assert len({each.submission.address["folder"] for each in drafts}) == 2


def test_a_task_whose_run_is_in_other_hands_is_not_done(kvscope, workspace):
    workspace.scenario(slurm={"gres": "none"})
    order = slurm.draft(load_scenario(workspace.path / "scenario.yaml"), workspace.out, None).order
    (workspace.path / "order.json").write_text(order.text)
    results = ResultsFolder(workspace.out)
    results.create()
    with results.claim(
        json.loads(kvscope("run", "scenario.yaml", "--dry-run", "--json").out)["id"]
    ):
        task = ("task", "order.json", "--out", "out", "--batch", "0", "--index", "0", "--mark-done")
        assert "Another kvscope" in kvscope(*task, status=3).err
    assert list(workspace.path.glob("*.done")) == []
