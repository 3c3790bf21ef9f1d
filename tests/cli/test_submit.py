"""What needs no scheduler."""

import subprocess

import pytest
from ruamel.yaml import YAML

from profiler.cluster import slurm
from profiler.cluster.order import Order
from profiler.scenario import load_scenario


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
        ("slurm", {"extra_args": ["--data-parallel-size", "2"]}, "cannot follow"),
        ("slurm", {"find": "max_model_len", "settings": {"max_model_len": 9}}, "cannot be set too"),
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
def test_a_host_without_the_schedulers_program(kvscope, workspace, monkeypatch, to, program):
    workspace.scenario()
    monkeypatch.setenv("PATH", str(workspace.path))
    assert f"{program} is not on PATH" in submit(kvscope, to, status=3).err


def test_status_of_a_folder_with_no_jobs(kvscope):
    assert "Nothing was submitted" in kvscope("status", ".", status=2).err
