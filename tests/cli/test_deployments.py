"""`estimate`, `plan` and `init --from` on deployments as people have them."""

import json

import pytest

from tests.support.models import LLAMA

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


SCRIPT = f"""
cat <<EOF > /tmp/note
it's no command
EOF
IP="$(hostname -I | cut -d" " -f1)"
# a comment does not continue \\
ARGS=(
  --model "{MODEL}"  # the model
)
ARGS+=(--host "$IP" --port $((8000 + 1)))
MORE="-tp 2"
MORE+=" --max-model-len 4096"
echo starting vllm serve now
if true; then (vllm serve "${{ARGS[@]}}" $MORE); fi
"""
BRANCH = f'N=1; if [ -n "$BIG" ]; then N=2; fi; vllm serve {MODEL} --max-model-len 4096 -tp $N'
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
    "compose with backslashes": f"""
services:
  llm:
    image: {IMAGE}
    ports: !reset []
    command: >
      --model {MODEL} \\
      {FLAGS}
""",
    "compose that extends": f"""
services:
  base: {{image: "{IMAGE}", entrypoint: [hf, download], environment: [N=4096]}}
  llm:
    extends: base
    entrypoint: !override [sh, -c, "vllm serve --config /c.yaml --max-model-len $$N"]
    configs: [{{source: c, target: /c.yaml}}]
configs:
  c: {{content: "{{model: {MODEL}, tensor-parallel-size: 2}}"}}
""",
    "a longer script": pod({"command": ["bash", "-c", SCRIPT]}),
    "a flag with its value": pod({"args": [f"--model {MODEL}", "--max-model-len 4096", "-tp=2"]}),
    "two namespaces": pod(
        {"args": ["$(M)", *FLAGS.split()], "envFrom": [{"configMapRef": {"name": "c"}}]},
        config_map(M=MODEL),
        config_map(M="other/model") | {"metadata": {"name": "c", "namespace": "other"}},
    ),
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
    "text",
    [
        KSERVE,
        f"model: {MODEL}\nmax_model_len: 4096\ntensor-parallel-size: 2",
        f"services: {{llm: {{build: ., command: {MODEL} {FLAGS}}}}}",
    ],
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
        f"docker run -dp 80:80 `\n --mount type=bind,src=.,dst=/c \\ {IMAGE} {MODEL} "
        "--config /c/serve.yaml",
    ],
)
def test_a_docker_line(kvscope, workspace, expected, line):
    (workspace.path / "serve.yaml").write_text("max-model-len: 4096\ntensor-parallel-size: 2")
    assert essence(kvscope("estimate", line, "--gpu", "l40s", "--json")) == expected


def test_tgi_takes_its_variables_and_every_gpu(estimate):
    env = [{"name": "MODEL_ID", "value": MODEL}, {"name": "MAX_TOTAL_TOKENS", "value": "4096"}]
    env.append({"name": "QUANTIZE", "value": ""})
    container = {"image": TGI, "env": env, "resources": {"limits": {"nvidia.com/gpu": 2}}}
    answer = json.loads(estimate(pod(container)).out)
    assert (answer["engine"], answer["engine_version"], len(answer["ranks"])) == ("tgi", "3.3.6", 2)
    assert answer["settings"]["max_model_len"] == 4096
    unlimited = json.loads(estimate(pod({"image": TGI, "env": env})).out)
    assert unlimited["warnings"][0].startswith("One GPU is assumed")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("kind: Pod\nspec:\n  containers:\n  - image: {{ .Values.image }}", "{{ .Values.image }}"),
        (pod({"args": [MODEL, "-tp", "{{ .Values.tp }}"]}), "helm template"),
        (pod({"args": ["--model", "$(NAME)"]}), "The model is $(NAME)"),
        (pod({"command": ["sh", "-c", f"vllm serve {MODEL} -tp $(touch ran)"]}), "runs no command"),
        (pod({"command": ["sh", "-c", BRANCH]}), "--env N=VALUE"),
        (pod({"args": [MODEL, "--disable-log-stats", "$(MORE)"]}), "--env MORE=VALUE"),
        ("services:\n a:\n  command: >\n   --model m  # it's m", "Move the comment"),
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("A.YAML", FILES["helm"]),
        ("compose.yml.example", FILES["compose with a shell"]),
        ("start", f'#!/bin/sh\necho "it\'s $((1+(2*3)))"\ndocker run {IMAGE} {MODEL} {FLAGS}'),
    ],
    ids=["capitals", "another suffix", "a script"],
)
def test_a_file_of_any_name(kvscope, workspace, expected, name, text):
    (workspace.path / name).write_text(text)
    assert essence(kvscope("estimate", name, "--gpu", "l40s", "--json")) == expected


def test_the_user_settles_a_branch(estimate, expected):
    assert essence(estimate(pod({"command": ["sh", "-c", BRANCH]}), "--env", "N=2")) == expected


def test_a_model_takes_a_config_file(kvscope, workspace, expected):
    (workspace.path / "c.yaml").write_text("max-model-len: 4096\ntensor-parallel-size: 2")
    asked = (MODEL, "--config", "c.yaml", "--gpu", "l40s", "--engine-version", "0.19.0", "--json")
    assert essence(kvscope("estimate", *asked)) == expected


@pytest.mark.parametrize(
    ("devices", "outcome"),
    [
        ([{"count": "${GPUS_OF_LLM:-1}"}], "invalid_settings"),
        ([{"device_ids": ["0"]}, {"device_ids": ["1"]}], "ok"),
    ],
)
def test_the_gpus_of_a_compose_service_are_counted(estimate, devices, outcome):
    service = {"image": IMAGE, "command": f"{MODEL} {FLAGS}", "gpus": devices}
    assert json.loads(estimate(json.dumps({"services": {"a": service}})).out)["outcome"] == outcome


def test_what_was_not_checked_is_told(estimate):
    text = pod({"args": [MODEL], "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}})
    answer = json.loads(estimate(f"{text}\n---\n{pod({'command': ['/start.sh']})}").out)
    assert "a part of a GPU" in answer["warnings"][0]
    assert "it runs /start.sh" in answer["warnings"][1]


def test_a_folder_has_other_files_and_config_maps_of_one_name(kvscope, workspace):
    container = {"args": ["$(M)"], "envFrom": [{"configMapRef": {"name": "c"}}]}
    rule = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-L40S"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    files = {
        "a": pod(container, config_map(M=MODEL), affinity=affinity),
        "b": pod(container, config_map(M="Qwen/Qwen3-4B"), affinity=affinity),
        "job": pod({"command": ["hf", "download", MODEL]}, kind="Job"),
        "playbook": "hosts: {{ hosts }}",
        "values": "items: 3\nservices: [a]",
    }
    for name, text in files.items():
        (workspace.path / f"{name}.yaml").write_text(text)
    answers = map(json.loads, kvscope("estimate", ".", "--check", "--json").out.splitlines())
    assert [each["model"] for each in answers] == [MODEL, "Qwen/Qwen3-4B"]


@pytest.mark.parametrize("is_model", [False, True])
def test_a_config_json_makes_a_folder_a_model_only_if_it_is_a_models(kvscope, workspace, is_model):
    config = {"ignore": ["layer"] * 2000} | (LLAMA if is_model else {})
    (workspace.path / "config.json").write_text(json.dumps(config))
    (workspace.path / "a.yaml").write_text(pod({"args": [MODEL]}))
    answer = json.loads(kvscope("estimate", ".", "--gpu", "h100", "--json").out)
    assert answer["model"] == ("." if is_model else MODEL)


def test_a_damaged_config_beside_a_quantization_recipe_is_named(kvscope, workspace):
    (workspace.path / "config.json").write_text("{")
    (workspace.path / "recipe.yaml").write_text("quant_stage: {}")
    assert "config.json" in kvscope("estimate", ".", "--gpu", "h100", status=2).err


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
    asked = ("a.yaml", "-tp", "2", "--context", "8192", "--gpu", "l40s", "--json")
    other = json.loads(kvscope("plan", *asked).out.splitlines()[0])
    assert (other["gpu_count"], other["settings"]["max_model_len"]) == (2, 8192)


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
