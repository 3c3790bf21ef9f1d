"""`estimate`, `plan` and `init --from` on deployments as people have them."""

import json

import pytest

MODEL, IMAGE = "Qwen/Qwen3-8B", "vllm/vllm-openai:v0.19.0"
TGI = "ghcr.io/huggingface/text-generation-inference:3.3.6"
FLAGS = "--max-model-len 4096 -tp 2"


def pod(container, *more, kind="Deployment", **spec):
    containers = [{"name": "proxy", "image": "nginx"}, {"name": "llm", "image": IMAGE} | container]
    template = {"spec": {"containers": containers, **spec}}
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}}
    return "\n---\n".join(map(json.dumps, [*more, manifest | {"spec": {"template": template}}]))


def config_map(**data):
    return {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": data}


FILES = {
    "compose": f"""
x-common: &common
  image: vllm/vllm-openai:${{TAG:-v0.19.0}}
services:
  db: {{image: postgres}}
  llm:
    <<: *common
    command: --model ${{SERVED}} {FLAGS} --api-key ${{KEY}} --port ${{PORT}}
""",
    "compose with a shell": f"""
services:
  llm:
    image: {IMAGE}
    environment: {{LENGTH: 4096}}
    entrypoint: [/bin/bash, -lc]
    command:
      - |
        pip install x  # isn't run
        export RANKS="-tp 2"
        exec vllm serve {MODEL} \\
          --max-model-len "$$LENGTH" $$RANKS 2>&1 | tee log
""",
    "arguments": pod({"args": ["--model", MODEL, "--max-model-len", 4096, "-tp=2"]}),
    "variables": pod(
        {
            "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"],
            "args": ["--model=$(NAME)", "--max-model-len", "$(N)", "-tp", "2", "--api-key=$(KEY)"],
            "envFrom": [{"configMapRef": {"name": "c"}}, {"secretRef": {"name": "s"}}],
            "env": [
                {"name": "NAME", "value": MODEL},
                {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
            ],
        },
        config_map(N="4096", template="{{ messages }}"),
        kind="StatefulSet",
    ),
    "a mounted config": pod(
        {
            "args": ["--config", "/etc/a/serve.yaml", "-tp", "2"],
            "volumeMounts": [{"name": "v", "mountPath": "/etc/a"}],
        },
        config_map(
            **{"serve.yaml": f"model: {MODEL}\nmax-model-len: 4096\ntensor-parallel-size: 8"}
        ),
        volumes=[{"name": "v", "configMap": {"name": "c"}}],
    ),
    "a List": json.dumps(
        {"kind": "List", "items": [json.loads(pod({"args": [MODEL, *FLAGS.split()]}))]}
    ),
    "helm": f"""
servingEngineSpec:
  modelSpec:
    - {{name: a, repository: vllm/vllm-openai, tag: v0.19.0, modelURL: {MODEL}, requestGPU: 2,
       vllmConfig: {{maxModelLen: 4096, tensorParallelSize: 2, enablePrefixCaching: yes}}}}
""",
    "a ServingRuntime": f"""
kind: ServingRuntime
metadata: {{name: own}}
spec:
  containers:
    - image: {IMAGE}
      args: [--model=/mnt/models, "--served-model-name={{{{.Name}}}}"]
---
kind: InferenceService
metadata: {{name: a}}
spec:
  predictor:
    model: {{runtime: own, modelFormat: {{name: vLLM}}, storageUri: "hf://{MODEL}",
            args: [--max-model-len=4096, -tp=2]}}
""",
}
KSERVE = f"""
kind: InferenceService
metadata: {{name: a}}
spec:
  predictor:
    model:
      modelFormat: {{name: huggingface}}
      args: [--model_name=a, --model_id={MODEL}, --max_model_len=4096]
      resources: {{limits: {{nvidia.com/gpu: "2"}}}}
"""


@pytest.fixture
def estimate(kvscope, workspace):
    (workspace.path / ".env").write_text(f'SERVED="{MODEL}"\n')

    def call(text, *args, status=0):
        (workspace.path / "a.yaml").write_text(text)
        return kvscope("estimate", "a.yaml", "--gpu", "l40s", "--json", *args, status=status)

    return call


@pytest.fixture
def expected(kvscope):
    asked = (MODEL, *FLAGS.split(), "--gpu", "l40s", "--engine-version", "0.19.0", "--json")
    return essence(kvscope("estimate", *asked))


def essence(done):
    answer = json.loads(done.out)
    return {name: answer[name] for name in ("model", "engine_version", "settings", "predicted")}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_its_flags_give(estimate, expected, name):
    assert essence(estimate(FILES[name])) == expected


@pytest.mark.parametrize(
    "text", [KSERVE, f"model: {MODEL}\nmax_model_len: 4096\ntensor-parallel-size: 2"]
)
def test_a_file_that_has_no_release(estimate, expected, text):
    assert essence(estimate(text, "--engine-version", "0.19.0")) == expected


@pytest.mark.parametrize(
    "line",
    [
        f"sudo docker run -d --gpus '\"device=0,1\"' -p8000:8000 -e HF_TOKEN \\\n "
        f"{IMAGE} {MODEL} {FLAGS}",
        f"podman run --rm --entrypoint=sh -e M={MODEL} {IMAGE}-cu130 -c 'vllm serve $M {FLAGS}'",
        f"docker run -v $(pwd):/c --ipc host {IMAGE} --model {MODEL} --config /c/serve.yaml",
    ],
)
def test_a_docker_line(kvscope, workspace, expected, line):
    (workspace.path / "serve.yaml").write_text("max-model-len: 4096\ntensor-parallel-size: 2")
    assert essence(kvscope("estimate", line, "--gpu", "l40s", "--json")) == expected


def test_tgi_takes_its_variables_and_every_gpu(estimate):
    env = [{"name": "MODEL_ID", "value": MODEL}, {"name": "MAX_TOTAL_TOKENS", "value": "4096"}]
    container = {"image": TGI, "env": env, "resources": {"limits": {"nvidia.com/gpu": 2}}}
    answer = json.loads(estimate(pod(container)).out)
    assert (answer["engine"], answer["engine_version"], len(answer["ranks"])) == ("tgi", "3.3.6", 2)
    assert answer["settings"]["max_model_len"] == 4096


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("kind: Pod\nspec:\n  containers:\n  - image: {{ .Values.image }}", "{{ .Values.image }}"),
        (pod({"args": [MODEL, "-tp", "{{ .Values.tp }}"]}), "helm template"),
        (pod({"args": ["--model", "$(NAME)"]}), "--env NAME=VALUE"),
        (pod({"command": ["sh", "-c", f"vllm serve {MODEL} -tp $(touch ran)"]}), "runs no command"),
        (pod({"args": ["/models/mine"]}), "Add --model"),
        (pod({"args": [MODEL, "--config", "/etc/b.yaml"]}), "/etc/b.yaml cannot be found"),
        (pod({"command": ["/start.sh"]}), "it runs /start.sh"),
        (pod({"args": f"--model {MODEL}"}), "a list, a mapping and a single value"),
        ("kind: Service", "starts no vLLM or TGI server"),
        ("a: [", "not valid YAML"),
    ],
)
def test_what_cannot_be_resolved_is_named(estimate, workspace, text, named):
    assert named in " ".join(estimate(text, status=2).err.split())
    assert not (workspace.path / "ran").exists()


def test_a_secret_in_the_same_file_is_not_read(estimate):
    secret = {"kind": "Secret", "metadata": {"name": "c"}, "stringData": {"k": MODEL}}
    env = [{"name": "NAME", "valueFrom": {"secretKeyRef": {"name": "c", "key": "k"}}}]
    assert "NAME" in estimate(pod({"args": ["$(NAME)"], "env": env}, secret), status=2).err


def test_what_the_user_gives_wins(estimate, expected):
    text = pod({"args": ["/models/mine", "--max-model-len", "$(N)", "-tp", "$(TP)"]})
    given = ("--model", MODEL, "--max-model-len", "4096", "--env", "TP=2")
    assert essence(estimate(text, *given)) == expected


def test_a_check_fails_on_a_folder_with_one_server_that_has_too_few_gpus(kvscope, workspace):
    for limit in (2, 1):
        limits = {"resources": {"limits": {"nvidia.com/gpu": limit}}}
        selector = {"node.kubernetes.io/instance-type": "g6e.12xlarge"}
        text = pod({"args": [MODEL, *FLAGS.split()]} | limits, nodeSelector=selector)
        (workspace.path / f"{limit}.yaml").write_text(text)
        done = kvscope("estimate", ".", "--check", status=2 - limit)
    assert "It needs 2 GPUs (tensor_parallel_size 2), and the container gets 1" in " ".join(
        done.out.split()
    )
    assert "1 of 2 servers are predicted to start" in done.err


def test_init_writes_the_scenario_that_measures_it(kvscope, workspace, expected):
    (workspace.path / "a.yaml").write_text(FILES["variables"])
    kvscope("init", "--from", "a.yaml")
    run = json.loads(kvscope("run", "scenario.yaml", "--dry-run", "--gpu", "l40s", "--json").out)
    assert (run["model"], run["engine_version"]) == (MODEL, "0.19.0")
    assert run["predicted"]["kv_cache_tokens"] == expected["predicted"]["kv_cache_tokens"]


def test_a_plan_keeps_the_flags_and_chooses_the_layout(kvscope, workspace):
    (workspace.path / "a.yaml").write_text(FILES["arguments"])
    best = json.loads(kvscope("plan", "a.yaml", "--json").out.splitlines()[0])
    assert (best["engine_version"], best["gpu_count"]) == ("0.19.0", 1)
    assert best["settings"]["max_model_len"] == 4096


@pytest.mark.parametrize(
    "asked",
    [
        (MODEL, "--context", "8K", "--concurrency", "100", "--max-replicas", "8"),
        ("deepseek-ai/DeepSeek-R1", "--context", "32K", "--concurrency", "64"),
        (MODEL, "--context", "8K", "--engine", "tgi", "--gpu", "l40s"),
    ],
)
def test_emitted_manifests_are_read_back_to_the_same_prediction(kvscope, workspace, asked):
    best = json.loads(kvscope("plan", *asked, "--json").out.splitlines()[0])
    (workspace.path / "a.yaml").write_text(
        text := kvscope("plan", *asked, "--emit", "kubernetes").out
    )
    answer = json.loads(kvscope("estimate", "a.yaml", "--check", "--json").out)
    assert (answer["predicted"], answer["gpu"]) == (best["predicted"], best["gpu"])
    assert f"replicas: {best['replicas']}\n" in text
