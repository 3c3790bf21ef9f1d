"""Dry runs for a GPU that is not here, and starts that no node can hold."""

import json
import re

import pytest

from profiler.core.machine import Device, Machine
from profiler.hardware import catalogue, find_gpu
from profiler.hardware.machines import described_machine
from profiler.runner.plan import plan_sweep
from profiler.scenario import load_scenario

WIDE = {"tp": 8, "pp": 2}
NAMED = "16 GPUs (tensor_parallel_size 8 × pipeline_parallel_size 2)"


@pytest.fixture(autouse=True)
def program(workspace, monkeypatch):
    """The only programs on PATH are those that a test writes, so no real scheduler is asked."""
    monkeypatch.setenv("PATH", str(workspace.path))

    def write(name, script):
        (workspace.path / name).write_text(f"#!/bin/sh\n{script}\n")
        (workspace.path / name).chmod(0o755)

    return write


def dry_run(kvscope, *args):
    done = kvscope("run", "scenario.yaml", "--dry-run", "--json", *args)
    return [json.loads(line) for line in done.out.splitlines()]


def submit(kvscope, to, *args, **options):
    return kvscope("submit", "scenario.yaml", "--to", to, "--dry-run", *args, **options)


def test_the_runs_are_those_of_a_host_with_the_card(kvscope, workspace, monkeypatch):
    workspace.scenario(sweep={"cudagraph_mode": ["FULL", "NONE"], "tp": [1, 2]})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("pynvml.nvmlInit", lambda: pytest.fail("NVML was asked"))
    card = Device(uuid="GPU-a", name="NVIDIA H100 80GB HBM3", visible_as="3", total_bytes=2**36)
    real = plan_sweep(load_scenario(workspace.path / "scenario.yaml"), Machine(devices=(card,) * 4))
    listed = dry_run(kvscope, "--gpu", "h100")
    assert [(run["id"], run["command"]) for run in listed] == [
        (run.id, list(run.shown_command)) for run in real.runs
    ]
    assert len(listed) == 4
    estimate = kvscope("estimate", "model", "--gpu=h100", "--cudagraph-mode=FULL", "--json")
    assert listed[0]["predicted"] == json.loads(estimate.out)["predicted"]


def test_every_card_of_the_catalogue_is_found_again_by_its_nvml_name():
    for gpu in (each for each in catalogue() if each.total_bytes):
        assert find_gpu(described_machine(gpu.name, 1).devices[0].name) == gpu


def test_a_card_may_be_given_by_its_size(kvscope, workspace):
    workspace.scenario(settings={"gpu_memory_utilization": 0.5})
    assert dry_run(kvscope, "--gpu", "24GiB")[0]["predicted"]["budget_bytes"] == 12 * 2**30


def test_a_count_limits_the_cards_and_the_note_names_the_settings(kvscope, workspace):
    workspace.scenario(settings=WIDE)
    assert f"It needs {NAMED}, and" in dry_run(kvscope, "--gpu", "8xh100")[0]["notes"][0]
    assert "It needs" not in str(dry_run(kvscope, "--gpu", "h100")[0]["notes"])


@pytest.mark.parametrize(
    ("engine", "program_name"),
    [
        ({"image": "vllm/vllm-openai:v0.35.0"}, "docker"),
        ({"command": ["/opt/serve"]}, "/opt/serve"),
    ],
)
def test_the_hosts_programs_need_not_be_here(kvscope, workspace, engine, program_name):
    workspace.scenario(engine=engine)
    (run,) = dry_run(kvscope, "--gpu", "l4")
    assert (run["command"][0], run["predicted_outcome"]) == (program_name, "ok")


def test_the_workloads_of_each_start_are_listed_with_their_kv_in_use(kvscope, workspace):
    bursts = [{"concurrency": n, "prompt_tokens": 100, "output_tokens": 20} for n in (2, 64)]
    workspace.scenario(
        settings={"num_gpu_blocks_override": 100, "max_model_len": 256, "block_size": 64},
        workloads=[*bursts, {"command": ["bench", "{url}"]}],
    )
    (run,) = dry_run(kvscope, "--gpu", "l4")
    light, heavy, command = run["predicted_workloads"]
    block = run["predicted"]["kv_cache_bytes"] // 100
    assert (light["kv_cache_used_peak_bytes"], heavy["kv_cache_needed_bytes"], command) == (
        2 * 2 * block,
        64 * 2 * block,
        None,
    )
    table = kvscope("run", "scenario.yaml", "--dry-run", "--gpu", "l4").out
    assert re.search(r"1 +2×\(100\+20\) .* 4.0% .* yes\n1 +64×.* no\n1 +bench +- ", table)


@pytest.mark.parametrize(
    ("axis", "values", "shown"),
    [
        ("env.VLLM_X", ["on", "off"], "VLLM_X"),
        ("extra_args", [["--seed", "1"], ["--seed", "2"]], "--seed 2"),
        ("image", ["a/vllm:nightly", "b/vllm:nightly"], "b/vllm:nightly"),
        (
            "install",
            ["vllm==0.35.0", "https://me:pa55word@example.test/vllm-1-py3-none-any.whl"],
            ".whl",
        ),
    ],
)
def test_runs_are_told_apart_by_any_axis(kvscope, workspace, axis, values, shown):
    workspace.scenario(engine="vllm", sweep={axis: values})
    done = kvscope("run", "scenario.yaml", "--dry-run", "--gpu", "l4")
    assert shown in done.out.partition("All runs")[0]
    assert "pa55word" not in done.out + done.err


def test_a_dry_run_without_a_gpu_points_to_the_option(kvscope, workspace):
    workspace.scenario()
    assert "--gpu h100" in kvscope("run", "scenario.yaml", "--dry-run").err
    assert "--gpu h100" not in kvscope("run", "scenario.yaml", "--dry-run", "--gpu", "cpu").err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run --gpu h100", "needs --dry-run"),
        ("submit --to slurm --gpu h100", "needs --dry-run"),
        ("run --dry-run --gpu h100 --gpus 0", "Give one of them"),
        ("run --dry-run --gpu h10", "Unknown GPU 'h10'"),
        ("run --dry-run --gpu 0xh100", "from 1 to 64"),
        ("run --dry-run --gpu=", "--gpu is empty"),
        ("submit --to slurm --dry-run --gpu a100", "several sizes"),
    ],
)
def test_bad_options(kvscope, workspace, args, message):
    workspace.scenario()
    assert message in kvscope(*args.split(), "scenario.yaml", status=2).err
    assert not (workspace.path / "kvscope-results").exists()


def test_predictions_leave_the_submitted_text_as_it_is(kvscope, workspace):
    workspace.scenario(sweep={"tp": [1, 2]})
    plain, predicted = submit(kvscope, "slurm"), submit(kvscope, "slurm", "--gpu", "h100")
    assert plain.out == predicted.out
    assert "--gpu h100" in plain.err
    assert all(run["id"] in predicted.err for run in dry_run(kvscope, "--gpu", "h100"))
    assert "KV pool" in predicted.err


@pytest.mark.parametrize(
    ("to", "section", "gpu"),
    [
        ("slurm", {"gres": "gpu:h100"}, "NVIDIA H100 80GB HBM3"),
        ("slurm", {"options": ["--constraint=ib&a100_80gb"]}, "NVIDIA A100-SXM4-80GB"),
        ("slurm", {"gres": "none"}, None),
        ("slurm", {"gres": "gpu:a100"}, "no prediction"),
        ("slurm", {"gres": "gpu:h100_1g.10gb"}, "no prediction"),
        ("slurm", {"options": ["--constraint=h100|l40s"]}, "no prediction"),
        ("slurm", {"options": ["--constraint=512GB"]}, "no prediction"),
        ("kubernetes", {"node_selector": {"nvidia.com/gpu.product": "NVIDIA-L4"}}, "NVIDIA L4"),
        (
            "kubernetes",
            {"node_selector": {"node.kubernetes.io/instance-type": "g5.xlarge"}},
            "NVIDIA A10G",
        ),
    ],
)
def test_the_card_is_read_from_the_scenario(kvscope, workspace, to, section, gpu):
    workspace.scenario(**{to: section})
    runs = json.loads(submit(kvscope, to, "--json").out)["predictions"]
    assert (runs[0]["gpu"] if runs else "no prediction") == gpu


@pytest.mark.parametrize("to", ["slurm", "kubernetes"])
def test_a_start_that_is_wider_than_a_node_is_refused(kvscope, workspace, to):
    workspace.scenario(settings=WIDE)
    refusal = submit(kvscope, to, status=2)
    assert (NAMED in refusal.err, f"{to}.gpus_per_node" in refusal.err) == (True, True)
    assert refusal.out == ""
    workspace.scenario(settings={"tp": 2, "dp": 4}, **{to: {"gpus_per_node": 4}})
    assert "× data_parallel_size 4), and a node has 4" in submit(kvscope, to, status=2).err
    workspace.scenario(settings=WIDE, **{to: {"gpus_per_node": 16}})
    assert json.loads(submit(kvscope, to, "--json").out)["gpus"] == 16
    assert "has 2 (--gpu 2xh100)" in submit(kvscope, to, "--gpu", "2xh100", status=2).err


def test_slurm_is_asked_for_larger_nodes(kvscope, workspace, program):
    program("sinfo", r"printf '(null)\ngpu:v100:16(S:0-1),shard:64\ngpu:a100:4\ngpu:1g.5gb:7\n'")
    workspace.scenario(settings=WIDE)
    assert "--gres=gpu:16" in submit(kvscope, "slurm").out
    workspace.scenario(settings=WIDE, slurm={"gres": "gpu:a100"})
    assert "largest node has 4 GPUs" in submit(kvscope, "slurm", status=2).err


@pytest.mark.slow
def test_kubernetes_is_asked_for_larger_nodes(kvscope, workspace, program):
    nodes = [{"status": {"capacity": each}} for each in ({}, {"nvidia.com/gpu": "16"})]
    answer = {"contexts": [{"name": "a", "context": {}}], "items": nodes}
    program("kubectl", f"echo '{json.dumps(answer)}'")
    workspace.scenario(settings=WIDE)
    assert "nvidia.com/gpu: 16" in submit(kvscope, "kubernetes").out


def test_sbatchs_refusal_names_the_settings(kvscope, workspace, program):
    program("sbatch", "echo Requested node configuration is not available >&2; exit 1")
    workspace.scenario(settings={"tp": 8})
    failed = kvscope("submit", "scenario.yaml", "--to", "slurm", status=3)
    assert "asks one node for 8 GPUs (tensor_parallel_size 8)" in failed.err
