"""Jobs on a real API server and job controller. The tests run the Pods' commands themselves."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import daemons
from tests.support.cli import json_lines
from tests.support.nvml.waiting import wait_until
from tests.support.pods import kubectl_with_exec, run_pod
from tests.support.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.extended]
SUBMIT = ("submit", "scenario.yaml", "--to", "kubernetes", "--out", "out")


@pytest.fixture(scope="module")
def kubernetes():
    with daemons.kubernetes() as env:
        yield env


@pytest.fixture
def kubectl(kubernetes, gpu_workspace):
    """In a namespace of its own, which admits only Pods that need no privilege."""
    namespace = f"test-{os.urandom(4).hex()}"

    def call(*args):
        command = [tool("kubectl"), f"--namespace={namespace}", *args]
        done = subprocess.run(command, env=os.environ | kubernetes, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["items"] if args[0] == "get" else done.stderr

    call("create", "namespace", namespace)
    call("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert wait_until(lambda: call("get", "serviceaccounts", "--output=json"), 60)
    root = gpu_workspace.path
    wrapper = kubectl_with_exec(root / "bin", tool("kubectl"), root / "volumes")
    gpu_workspace.env |= kubernetes | {"PATH": f"{wrapper}{os.pathsep}{kubernetes['PATH']}"}
    call.namespace = namespace
    return call


def pods(kubectl, count):
    assert wait_until(lambda: len(kubectl("get", "pods", "--output=json")) == count, 60)
    return kubectl("get", "pods", "--output=json")


def finish(kubectl, pod, code):
    ended = {"terminated": {"exitCode": code}}
    container = {"name": "kvscope", "state": ended, "image": "", "imageID": "", "ready": False}
    status = {"phase": "Failed" if code else "Succeeded"}
    status["containerStatuses"] = [container | {"restartCount": 0}]
    patch = ("--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}")
    kubectl("patch", "pod", pod["metadata"]["name"], *patch)


def test_a_sweep_from_submit_to_the_report(gpu_workspace, kubectl):
    """The image is a bare Python with pip, so kvscope has to bring all that it needs."""
    workspace = gpu_workspace
    subprocess.run([sys.executable, "-m", "venv", workspace.path / "image"], check=True)
    workspace.scenario(
        settings={"load_format": "dummy"},
        include=[{"max_num_seqs": 1}, {"max_num_seqs": 2}, {"tp": 2}],
        env={"MODEL_NAME": "$(HOME) `touch pwned`", "HF_TOKEN": "a-scenario-secret"},
        kubernetes={
            "namespace": kubectl.namespace,
            "env": {"VLLM_LOGGING_PREFIX": "$(HOME) costs $$"},
        },
    )
    preview = workspace.kvscope(*SUBMIT, "--dry-run").stdout
    jobs = json_lines(workspace.kvscope(*SUBMIT, "--json"))
    assert [(job["gpus"], job["tasks"], job["name"] in preview) for job in jobs] == [
        (1, 2, True),
        (2, 1, True),
    ]
    assert "a-scenario-secret" not in preview
    made = pods(kubectl, 3)
    assert [job["waiting"] for job in json_lines(workspace.kvscope("status", "out", "--json"))] == [
        2,
        1,
    ]

    maps = {
        each["metadata"]["name"]: each for each in kubectl("get", "configmaps", "--output=json")
    }
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= workspace.env | {"HF_TOKEN": "from-the-secret", "PIP_COMPILE": "0"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    for pod in made:
        done = run_pod(
            pod, maps, workspace.path / "volumes", env, workspace.path / "image/bin/python"
        )
        assert (done.returncode, len(json_lines(done))) == (0, 1), done.stderr
        finish(kubectl, pod, done.returncode)

    assert "Where the memory went" in workspace.kvscope("status", "out", "--wait").stdout
    records = json_lines(workspace.kvscope("report", "out", "--json"))
    assert sorted((each["outcome"], len(each["ranks"])) for each in records) == [
        ("ok", 1),
        ("ok", 1),
        ("ok", 2),
    ]
    evidence = json.loads((workspace.out / records[0]["id"] / "evidence.json").read_text())
    assert evidence["env"]["VLLM_LOGGING_PREFIX"] == "$(HOME) costs $$"
    assert evidence["env"]["MODEL_NAME"] == "$(HOME) `touch pwned`"
    assert "0 new runs" in workspace.kvscope("fetch", "out").stderr


def test_every_option_reaches_the_pod_and_cancel_keeps_the_claim(gpu_workspace, kubectl):
    options = {
        "namespace": kubectl.namespace,
        "node_selector": {"nvidia.com/gpu.product": "NVIDIA-L4", "spot": "no", "zone": "1_0"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "shared_memory": "16GB",
        "memory_per_gpu": "20GiB",
        "cpus_per_gpu": 4,
        "secret": "hub",
        "cache_claim": "models",
        "storage_class": "nfs",
        "group": 2000,
        "max_parallel": 1,
    }
    gpu_workspace.scenario(
        engine="vllm",
        model="Qwen/Qwen3-8B",
        settings={"tp": 2},
        sweep={"engine_version": ["0.34.0", "0.35.0"], "max_num_seqs": [1, 2]},
        kubernetes=options,
    )
    name = "Llama_3.1 " + "long" * 20
    (gpu_workspace.path / "scenario.yaml").rename(gpu_workspace.path / f"{name}.yaml")
    gpu_workspace.kvscope("submit", f"{name}.yaml", *SUBMIT[2:], "--write", "jobs.yaml")
    assert kubectl("apply", "--server-side", f"--filename={gpu_workspace.path}/jobs.yaml") == ""

    made = pods(kubectl, 2)
    assert [pod["spec"]["containers"][0]["image"] for pod in made] == [
        "vllm/vllm-openai:v0.34.0",
        "vllm/vllm-openai:v0.35.0",
    ]
    spec = made[0]["spec"]
    (container,) = spec["containers"]
    assert spec["securityContext"]["runAsGroup"] == 2000
    assert spec["nodeSelector"] == options["node_selector"]
    assert options["tolerations"][0] in spec["tolerations"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert container["resources"]["requests"].items() >= {"cpu": "8", "memory": "40Gi"}.items()
    assert container["envFrom"] == [{"secretRef": {"name": "hub", "optional": False}}]
    assert spec["volumes"][-1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "15259Mi"}

    finish(kubectl, made[0], 2)
    assert wait_until(lambda: "kubectl logs" in gpu_workspace.kvscope("status", "out").stdout)
    assert json_lines(gpu_workspace.kvscope("status", "out", "--json"))[0]["failed"] == 1
    gpu_workspace.kvscope("cancel", "out")
    left = kubectl("get", "jobs,configmaps,persistentvolumeclaims", "--output=json")
    assert [each["kind"] for each in left] == ["PersistentVolumeClaim"]


def test_what_the_server_refuses_leaves_nothing_behind(gpu_workspace, kubectl):
    options = {"namespace": kubectl.namespace, "node_selector": {"a/b/c": "d"}}
    gpu_workspace.scenario(settings={"load_format": "dummy"}, kubernetes=options)
    assert "nodeSelector" in gpu_workspace.kvscope(*SUBMIT, status=3).stderr
    assert kubectl("get", "jobs,configmaps,persistentvolumeclaims", "--output=json") == []


@pytest.mark.parametrize("engine", ["vllm", "tgi"])
def test_the_manifests_of_a_plan_are_accepted(kubectl, gpu_workspace, engine):
    asked = ("Qwen/Qwen3-8B", "--context=8K", "--concurrency=100", "--max-replicas=8")
    done = gpu_workspace.kvscope("plan", *asked, f"--engine={engine}", "--emit=kubernetes")
    (path := gpu_workspace.path / "plan.yaml").write_text(done.stdout)
    kubectl("apply", "--validate=strict", f"--filename={path}")
    deployment, service = kubectl("get", "deployments,services", "--output=json")
    assert deployment["spec"]["replicas"] > 1
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
