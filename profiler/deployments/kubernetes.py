"""The containers in Kubernetes manifests, and the manifests of a planned server."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from profiler.deployments.containers import Container
from profiler.deployments.files import as_text
from profiler.engines.base.packaging import Document, ServerContainer
from profiler.hardware.offers import Offer

_GPU = "nvidia.com/gpu"
_GPU_ANNOTATION = "kvscope/gpu"
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_GPU_LABELS = re.compile(r"nvidia\.com/gpu\.product|.*accelerator|.*/instance-(type|gpu-name)")
_PART_OF_A_GPU = re.compile(r"nvidia\.com/(mig-|gpumem|gpu\.shared)")
_NO_PODS = ("Secret", "ConfigMap", "ServingRuntime", "CustomResourceDefinition")
_OF_SEVERAL_HOSTS = ("LeaderWorkerSet", "RayCluster", "RayService")
_REFERENCE = re.compile(r"\$(\$|\((\w+)\))")
_MOST_DEPTH = 12
_STARTUP_CHECKS = 180
"""At one in ten seconds, a download and a start may take half an hour."""


def manifests_in(documents: Sequence[Document]) -> list[Document]:
    """`kubectl get` prints several in one List."""
    lists = (e["items"] if isinstance(e.get("items"), list) else [e] for e in documents)
    return [item for each in lists for item in each if isinstance(item, dict)]


def containers_of(
    manifest: Document, others: Sequence[Document], env: Mapping[str, str], name: str, folder: Path
) -> Iterator[Container]:
    kind, metadata = str(manifest.get("kind")), manifest.get("metadata") or {}
    if kind.endswith(_NO_PODS):
        return
    config_maps = _config_maps(others, metadata.get("namespace"))
    annotation = (metadata.get("annotations") or {}).get(_GPU_ANNOTATION)
    for pod in _pod_specs(manifest, _MOST_DEPTH):
        for keys in pod["containers"]:
            own = f" ({keys.get('name')})" if len(pod["containers"]) > 1 else ""
            variables, warnings = _variables(keys, config_maps, env)
            resources = keys.get("resources") or {}
            asked = (resources.get("requests") or {}) | (resources.get("limits") or {})
            limit = _expand(asked.get(_GPU), env)
            warnings += _on_resources(asked, limit)
            yield Container(
                f"{name}: {kind}/{metadata['name']}{own}" if metadata.get("name") else name,
                as_text(keys.get("image")),
                [_expand(each, variables) for each in _words(keys.get("command"))],
                [_expand(each, variables) for each in _words(keys.get("args"))],
                variables,
                int(limit) if limit.isdecimal() else None,
                [*filter(None, [annotation]), *_selected_gpus(pod)],
                _mounts(keys, pod, config_maps),
                folder,
                kind in _OF_SEVERAL_HOSTS or bool(pod.get("workerSpec")),
                warnings,
            )


def _config_maps(manifests: Sequence[Document], namespace: str | None) -> dict[str, Document]:
    """Of two with one name, that of the same namespace wins, and then the first."""
    maps = [each for each in manifests if each.get("kind") == "ConfigMap"]
    maps.sort(key=lambda each: each["metadata"].get("namespace") != namespace)
    return {each["metadata"]["name"]: each.get("data") or {} for each in reversed(maps)}


def _on_resources(asked: Document, limit: str) -> Iterator[str]:
    if limit and not limit.isdecimal():
        yield f"The GPU limit is {limit}, so it was not checked against the layout."
    for name in filter(_PART_OF_A_GPU.match, asked):
        yield f"It gets only a part of a GPU ({name}). Give its size, as in --gpu 10GiB."


def _words(value: Any) -> list[Any]:
    if not isinstance(value, list | None):
        raise TypeError("expected a list")
    return value or []


def _pod_specs(value: Any, depth: int) -> Iterator[Document]:
    """Every kind of workload holds one somewhere."""
    if isinstance(value, dict) and isinstance(value.get("containers"), list):
        yield value
    elif isinstance(value, dict | list) and depth:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _pod_specs(each, depth - 1)


def _expand(value: object, env: Mapping[str, str]) -> str:
    return _REFERENCE.sub(lambda ref: env.get(ref[2], ref[0]) if ref[2] else "$", as_text(value))


def _variables(
    container: Document, config_maps: Mapping[str, Document], given: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """A value from a Secret, or from the Pod itself, stays unresolved."""
    env, warnings = dict(given), []
    for source in container.get("envFrom") or ():
        name = (source.get("configMapRef") or {}).get("name")
        if name and name not in config_maps:
            warnings.append(f"The ConfigMap {name} was not given, so its variables are unknown.")
        data = config_maps.get(name or "", {})
        env |= {source.get("prefix", "") + key: as_text(value) for key, value in data.items()}
    for each in container.get("env") or ():
        name, value = each["name"], each.get("value")
        if source := each.get("valueFrom"):
            key = source.get("configMapKeyRef") or {}
            value = config_maps.get(key.get("name", ""), {}).get(key.get("key", ""), f"${{{name}}}")
        env[name] = given.get(name) or _expand(value, env)
    return env | dict(given), warnings


def _mounts(
    container: Document, pod: Document, config_maps: Mapping[str, Document]
) -> dict[str, str | Path]:
    volumes = {each["name"]: each.get("configMap") or {} for each in pod.get("volumes") or ()}
    files: dict[str, str | Path] = {}
    for mount in container.get("volumeMounts") or ():
        volume = volumes.get(mount["name"], {})
        renamed = {item["key"]: item["path"] for item in volume.get("items") or ()}
        for key, text in config_maps.get(volume.get("name", ""), {}).items():
            name = renamed.get(key, key)
            if mount.get("subPath") in (None, name):
                inside = "" if "subPath" in mount else name
                files[str(PurePosixPath(mount["mountPath"], inside))] = as_text(text)
    return files


def _selected_gpus(pod: Document) -> list[str]:
    """A node affinity counts where it leaves one choice."""
    affinity = (pod.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = required.get("nodeSelectorTerms") or []
    rules = terms[0].get("matchExpressions") or () if len(terms) == 1 else ()
    selector = (pod.get("nodeSelector") or {}) | {
        each["key"]: each["values"][0]
        for each in rules
        if each["operator"] == "In" and len(each["values"]) == 1
    }
    return [as_text(value) for label, value in selector.items() if _GPU_LABELS.fullmatch(label)]


def deployment_and_service(model: str, server: ServerContainer, offer: Offer) -> list[Document]:
    name = re.sub("[^a-z0-9]+", "-", model.rpartition("/")[2].lower())[:50].strip("-")
    name = name if name[:1].isalpha() else f"model-{name}".rstrip("-")
    health = {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": 10}
    token = {"secretKeyRef": {"name": "hf-token", "key": "HF_TOKEN", "optional": True}}
    container = {
        "name": "server",
        "image": server.image,
        **({"command": list(server.command)} if server.command else {}),
        "args": [_escaped(each) for each in server.args],
        "env": [
            *({"name": key, "value": _escaped(value)} for key, value in server.env.items()),
            {"name": "HF_TOKEN", "valueFrom": token},
        ],
        "ports": [{"name": "http", "containerPort": server.port}],
        "resources": {"limits": {_GPU: offer.gpu_count}},
        "startupProbe": {**health, "failureThreshold": _STARTUP_CHECKS},
        "readinessProbe": health,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    is_label = re.fullmatch(r"\w([\w.-]{0,61}\w)?", offer.instance or "", re.A)
    pod = {
        "enableServiceLinks": False,  # a Service's variables, such as NAME_PORT, confuse engines
        **({"nodeSelector": {_INSTANCE_TYPE: offer.instance}} if is_label else {}),
        "tolerations": [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}],
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    labels = {"app": name}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "annotations": {_GPU_ANNOTATION: offer.gpu.name}},
        "spec": {
            "replicas": offer.replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
    ports = [{"name": "http", "port": server.port, "targetPort": "http"}]
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
    return [deployment, service | {"spec": {"selector": labels, "ports": ports}}]


def _escaped(text: str) -> str:
    return text.replace("$", "$$")
