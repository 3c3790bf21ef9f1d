"""vLLM as it is deployed: its images, its `--config` file, KServe and production-stack's chart."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.core.settings import SETTING_NAMES, SWITCHES, canonical_name
from profiler.engines.base import CommandLine
from profiler.engines.base.packaging import (
    CONFIG,
    MODEL_MOUNT,
    Document,
    Packaging,
    ServerContainer,
    Surroundings,
)
from profiler.engines.vllm.arguments import IGNORED, serve_arguments, variable_named
from profiler.engines.vllm.command_line import bearing_on_memory, serve_flags, values_of

_IMAGE = re.compile(r"(?:^|/)(?:[\w-]+-)?vllm(?:-(?!router|exporter|proxy|bench)[\w-]+)?$")
_TAG = re.compile(r"v?(0\.(?:[4-9]|\d\d)\.\d+(?:\.\d+|\.post\d+|rc\d+)?)(?:[-_][\w.-]*)?")
_KSERVE = "huggingfaceserver"
_KSERVE_NAMES = {
    "model_id": "model",
    "model_dir": "model",
    "max_length": "max-model-len",
    "model_revision": "revision",
}
_KSERVE_ONLY = re.compile(
    r"model_name|backend|task|(http|grpc)_port|workers|enable_(grpc|docs_url)"
)
_CHART_FLAGS = {
    "maxModelLen": "--max-model-len",
    "dtype": "--dtype",
    "tensorParallelSize": "--tensor-parallel-size",
    "maxNumSeqs": "--max-num-seqs",
    "gpuMemoryUtilization": "--gpu-memory-utilization",
    "maxLoras": "--max-loras",
}
_PORT = 8000


class VllmPackaging(Packaging):
    program = ("vllm", "serve")
    own_flags = frozenset(("--max-model-len", "--gpu-memory-utilization", "--max-num-seqs"))

    def is_own_image(self, name: str) -> bool:
        return bool(_IMAGE.search(name))

    def release_in(self, name: str, tag: str) -> str | None:
        """LMCache's images are tagged with its own releases."""
        found = _TAG.fullmatch(tag)
        return found[1] if found and self.is_own_image(name) and "lmcache" not in name else None

    def server_arguments(self, words: Sequence[str], around: Surroundings) -> list[str] | None:
        for position, (before, word) in enumerate(pairwise(["", *words]), start=1):
            is_serve = word == "serve" and before.rpartition("/")[2] == "vllm"
            if is_serve or re.fullmatch(r"vllm\.entrypoints\.(openai\.)?api_server", word):
                return list(words[position:])
            if (before, word) == ("-m", _KSERVE):
                return _from_kserve(words[position:], around)
        return None

    def with_implied(self, args: Sequence[str], around: Surroundings) -> list[str]:
        """The command line wins over the config file."""
        words = [part for word in args for part in _split_config(word)]
        if "--config" not in words:
            return words
        at = words.index("--config")
        if not words[at + 1 :]:
            raise InputError("--config needs a file.")
        config, rest = dict(around.read_yaml(words[at + 1])), words[:at] + words[at + 2 :]
        first = rest[:1] if rest and not rest[0].startswith("-") else []
        if first or values_of(rest, "model"):
            config.pop("model", None)
        return [*first, *_flags_of_config(config), *rest[len(first) :]]

    def is_harmless(self, flag: str) -> bool:
        return not bearing_on_memory([flag]) and canonical_name(flag) != "model"

    def reads(self, variable: str) -> bool:
        if not variable.startswith("VLLM_"):
            return variable.startswith("PYTORCH_")
        row = variable_named(variable)
        return not (row and row.support is IGNORED)

    def spans_hosts(self, line: CommandLine) -> bool:
        names = ("nnodes", "data_parallel_size_local")
        has_ray = values_of(line.extra_args, "distributed_executor_backend") == ["ray"]
        return has_ray or any(values_of(line.extra_args, name) for name in names)

    def pods_in(self, document: Document, others: Sequence[Document]) -> Iterator[Document]:
        if "servingEngineSpec" in document:
            models = document["servingEngineSpec"].get("modelSpec") or ()
            yield from (_pod_of_chart(each) for each in models if each.get("enabled", True))
        elif document.get("kind") == "InferenceService":
            yield from _pods_of_kserve(document, others)
        elif "kind" not in document and _is_config(document):
            command = ["vllm", "serve", *_flags_of_config(document)]
            yield {"kind": CONFIG, "containers": [{"command": command}]}

    def container(self, request: Request, concurrency: int) -> ServerContainer:
        flags = serve_flags(request.settings, request.extra_args, request.engine_version)
        image = f"vllm/vllm-openai:v{request.engine_version}"
        port = int((values_of(flags, "port") or [str(_PORT)])[0])
        return ServerContainer(image, self.program, [request.model, *flags], request.env, port)


def _split_config(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--config=") else [word]


def _is_config(document: Document) -> bool:
    """Most of its keys are arguments. A scenario names a model too, and little else that is."""
    names = [canonical_name(str(key)).removeprefix("no_") for key in document]
    known = {*serve_arguments().types, *SETTING_NAMES, "model"}
    is_scenario = {"sweep", "settings", "engine", "workload", "workloads"} & set(names)
    return not is_scenario and 2 * sum(name in known for name in names) > len(names)


def _flags_of_config(config: Document) -> list[str]:
    """As vLLM does it. A switch that is false counts only if it has an opposite."""
    flags = []
    for key, value in config.items():
        name = canonical_name(str(key))
        known = serve_arguments().types.get(name)
        if value is True:
            flags.append(f"--{key}")
        elif value is False and (name in SWITCHES or (known and known.form != "bare")):
            flags.append(f"--no-{key}")
        elif isinstance(value, dict):
            flags += [f"--{key}", json.dumps(value, default=str)]
        elif value is not False and value not in (None, []):
            flags += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return flags


def _from_kserve(words: Sequence[str], around: Surroundings) -> list[str] | None:
    """KServe's server takes vLLM's flags beside its own, and splits the model over every GPU."""
    split = [
        part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    if ("--backend", "huggingface") in pairwise(split):
        return None
    args, is_own = [], False
    for word in split:
        if word.startswith("--"):
            name = word[2:].replace("-", "_")
            is_own = bool(_KSERVE_ONLY.fullmatch(name))
            word = f"--{_KSERVE_NAMES.get(name, word[2:])}"
        args += [] if is_own else [word]
    model = [] if "--model" in args else [MODEL_MOUNT]
    ranks = ["--tensor-parallel-size", str(around.gpu_limit)] if around.gpu_limit else []
    return [*model, *args, *ranks]


def _pods_of_kserve(service: Document, others: Sequence[Document]) -> Iterator[Document]:
    predictor = service["spec"]["predictor"]
    model = predictor.get("model") or predictor.get("huggingface")
    if not model:
        return
    runtimes = (
        each["spec"]["containers"][0]
        for each in others
        if str(each.get("kind")).endswith("ServingRuntime")
        and each["metadata"]["name"] == model.get("runtime")
    )
    commands = {"huggingface": ["python", "-m", _KSERVE], "vllm": ["vllm", "serve", MODEL_MOUNT]}
    command = commands.get(str(model.get("modelFormat", {}).get("name", "huggingface")).lower())
    runtime: dict[str, Any] | None = next(runtimes, {"command": command} if command else None)
    if not runtime:
        return
    if _KSERVE in str(runtime.get("image")):
        runtime = {"command": commands["huggingface"]} | runtime
    storage = [{"name": "STORAGE_URI", "value": model.get("storageUri", "")}]
    container = runtime | model
    container["args"] = [*(runtime.get("args") or ()), *(model.get("args") or ())]
    container["env"] = [*storage, *(runtime.get("env") or ()), *(model.get("env") or ())]
    yield {**service, "spec": {**predictor, "containers": [container]}}


def _pod_of_chart(model: Document) -> Document:
    config = {k: v for k, v in (model.get("vllmConfig") or {}).items() if v not in (None, "")}
    command = [
        "vllm",
        "serve",
        model["modelURL"],
        *["--enable-lora"] * bool(model.get("enableLoRA")),
    ]
    # The chart turns prefix caching off unless it is asked for.
    switches = {"enable-prefix-caching": config.get("enablePrefixCaching")} if config else {}
    if "enableChunkedPrefill" in config:
        switches["enable-chunked-prefill"] = config["enableChunkedPrefill"]
    command += [f"--{name}" if is_on else f"--no-{name}" for name, is_on in switches.items()]
    command += [
        w for key, flag in _CHART_FLAGS.items() if key in config for w in (flag, config[key])
    ]
    command += config.get("extraArgs") or ()
    if (model.get("lmcacheConfig") or {}).get("enabled"):
        command += ["--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1"}']
    old_engine = [{"name": "VLLM_USE_V1", "value": "0"}] * (str(config.get("v0")) == "1")
    limits = {"nvidia.com/gpu": model["requestGPU"]} if "requestGPU" in model else {}
    container = {
        "image": f"{model.get('repository', '')}:{model.get('tag', '')}",
        "command": command,
        "env": [*old_engine, *(model.get("env") or ())],
        "resources": model.get("resources") or {"limits": limits},
    }
    terms = {"nodeSelectorTerms": model.get("nodeSelectorTerms")}
    spec = {
        "containers": [container],
        "workerSpec": model.get("raySpec"),
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
    }
    return {"kind": "modelSpec", "metadata": {"name": model.get("name")}, "spec": spec}
