"""The Kubernetes objects of a submission, with kvscope's own code packed into a ConfigMap."""

import base64
import io
import lzma
import re
import zipfile
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from profiler.cluster.order import Order
from profiler.cluster.submission import Submission
from profiler.core.errors import InputError, MachineError
from profiler.core.spec import RunSpec
from profiler.engines.base.install import ImageLayout
from profiler.engines.registry import get_engine
from profiler.scenario.cluster_options import Kubernetes

Manifest = dict[str, Any]

LABEL = "kvscope/submission"
RESULTS = "/results"
_ORDER, _CODE, _SCRATCH, _CACHE = "/kvscope/order", "/kvscope/code", "/scratch", "/cache"
_MOST_CONFIG_MAP_BYTES = 1_000_000
_READER_IMAGE = "busybox:1.37"
_READER_LIFE_S = 3600
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z/][\w./-]*", re.ASCII)

_PACKAGE = Path(__file__).parents[2]
_NOT_FOR_A_TASK = frozenset({"jinja2", "numpy", "pandas", "plotly", "pyarrow"})
_UNSENT_FOLDERS = frozenset({"__pycache__", "html", "examples"})


def image_layout(spec: RunSpec) -> ImageLayout:
    """An engine without images of its own runs in any image that the user names."""
    installer = get_engine(spec.engine.name).installer
    return installer.image_layout_of(spec.engine.version) or ImageLayout(command=())


def all_manifests(order: Order, submission: Submission, asked: Kubernetes) -> list[Manifest]:
    if len(order.text.encode()) > _MOST_CONFIG_MAP_BYTES:
        raise InputError("The sweep is too large for a ConfigMap. Split the scenario.")
    made = []
    if not asked.has_kvscope:
        package = {"kvscope.zip.xz": base64.b64encode(packed_package()).decode()}
        code = _object("ConfigMap", f"{submission.name}-code", submission)
        made.append(code | {"binaryData": package, "data": bootstrap_files()})
    made.append(
        _object("ConfigMap", submission.name, submission) | {"data": {"order.json": order.text}}
    )
    if asked.results_claim is None:
        made.append(_claim(submission, asked))
    return [*made, *(job_manifest(order, submission, asked, n) for n in range(len(order.batches)))]


def _object(kind: str, name: str, submission: Submission) -> Manifest:
    metadata = {"name": name, "namespace": submission.address.get("namespace")}
    labels = {} if kind == "PersistentVolumeClaim" else {LABEL: submission.name}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "v1",
        "kind": kind,
        "metadata": _without_empty(
            **metadata, labels={"app.kubernetes.io/name": "kvscope"} | labels
        ),
    }


def _without_empty(**fields: object) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}


def _claim(submission: Submission, asked: Kubernetes) -> Manifest:
    spec = _without_empty(
        accessModes=["ReadWriteMany"],
        storageClassName=asked.storage_class,
        resources={"requests": {"storage": "5Gi"}},
    )
    return _object("PersistentVolumeClaim", submission.address["claim"], submission) | {
        "spec": spec
    }


def job_manifest(order: Order, submission: Submission, asked: Kubernetes, batch: int) -> Manifest:
    job = submission.jobs[batch]
    mounts: Manifest = {
        _ORDER: {"configMap": {"name": submission.name}},
        _CODE: None if asked.has_kvscope else {"configMap": {"name": f"{submission.name}-code"}},
        RESULTS: {"persistentVolumeClaim": {"claimName": submission.address["claim"]}},
        _SCRATCH: {"emptyDir": {}},
        _CACHE: asked.cache_claim and {"persistentVolumeClaim": {"claimName": asked.cache_claim}},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": _quantity(asked.shared_memory)}},
    }
    pod = _pod(_task(order, submission, asked, batch), mounts, asked)
    pod |= _without_empty(runtimeClassName=asked.runtime_class)
    is_bad_input = {"operator": "In", "values": [InputError.exit_code]}
    spec = {
        "completionMode": "Indexed",
        "completions": job.tasks,
        "parallelism": min(asked.max_parallel or job.tasks, job.tasks),
        "backoffLimitPerIndex": 1,
        "podFailurePolicy": {
            "rules": [
                {
                    "action": "Ignore",
                    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
                },
                {"action": "FailIndex", "onExitCodes": is_bad_input},
            ]
        },
        "template": {"metadata": {"labels": {LABEL: submission.name}}, "spec": pod},
    }
    return _object("Job", job.name, submission) | {"spec": spec}


def _task(order: Order, submission: Submission, asked: Kubernetes, batch: int) -> Manifest:
    gpus = order.batches[batch].gpus
    layout = image_layout(order.batches[batch].runs[0].spec)
    python = asked.python or layout.python
    if python is None:
        raise InputError(
            f"The Python in {order.batches[batch].image} is too old for kvscope, which needs 3.11. "
            "Use a later release, or an image with another Python, named in kubernetes.python."
        )
    start = ["-m", "profiler"] if asked.has_kvscope else [f"{_CODE}/bootstrap.py"]
    out = f"{RESULTS}/{submission.address['folder']}"
    env = {
        "HOME": _SCRATCH,
        "USER": "kvscope",  # torch asks for a name, and the image has none for our id
        "HF_HOME": f"{_CACHE if asked.cache_claim else _SCRATCH}/huggingface",
        "KVSCOPE_SCRATCH": _SCRATCH,
        **asked.env,
    }
    share = max(gpus, 1)
    requests = _without_empty(
        cpu=asked.cpus_per_gpu and str(asked.cpus_per_gpu * share),
        memory=asked.memory_per_gpu and _quantity(asked.memory_per_gpu * share),
    )
    task = ["task", f"{_ORDER}/order.json", "--out", out, "--batch", str(batch)]
    return _without_empty(
        name="kvscope",
        image=order.batches[batch].image,
        workingDir=layout.entry_point_folder or _SCRATCH,
        command=[_unexpanded(python), *start, *task, "--index", "$(JOB_COMPLETION_INDEX)"],
        env=[{"name": name, "value": _unexpanded(value)} for name, value in env.items()],
        envFrom=[{"secretRef": {"name": asked.secret or "hf-token", "optional": not asked.secret}}],
        resources=_without_empty(
            limits={asked.gpu_resource: gpus} if gpus else None, requests=requests
        ),
    )


def reader_manifest(submission: Submission, asked: Kubernetes, name: str) -> Manifest:
    """It takes no GPU, and ends by itself if it is left behind."""
    container = {
        "name": "reader",
        "image": _READER_IMAGE,
        "command": ["sleep", str(_READER_LIFE_S)],
    }
    mounts = {RESULTS: {"persistentVolumeClaim": {"claimName": submission.address["claim"]}}}
    pod = _pod(container, mounts, asked) | {"terminationGracePeriodSeconds": 0}
    return _object("Pod", name, submission) | {"spec": pod}


def _pod(container: Manifest, mounts: dict[str, Any], asked: Kubernetes) -> Manifest:
    volumes = {path.rpartition("/")[2]: (path, each) for path, each in mounts.items() if each}
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = container | {
        "securityContext": confined,
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
    }
    return _without_empty(
        restartPolicy="Never",
        automountServiceAccountToken=False,
        enableServiceLinks=False,  # a Service named vllm would set VLLM_PORT to an address
        securityContext={
            "runAsNonRoot": asked.user != 0,
            "runAsUser": asked.user,
            "runAsGroup": asked.group,
            "fsGroup": asked.user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        nodeSelector=dict(asked.node_selector),
        tolerations=[
            each.model_dump(by_alias=True, exclude_none=True) for each in asked.tolerations
        ],
        imagePullSecrets=asked.pull_secret and [{"name": asked.pull_secret}],
        containers=[container],
        volumes=[{"name": name, **source} for name, (_, source) in volumes.items()],
    )


def _quantity(size: int) -> str:
    return f"{-(-size // 2**20)}Mi"


def _unexpanded(text: str) -> str:
    """Kubernetes replaces $(NAME) in a command or a variable, and $$ by $."""
    return text.replace("$", "$$")


class _Representer(SafeRepresenter):
    """kubectl reads YAML 1.1, where a bare `no` or `1_000` is not text."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_lines = text.endswith("\n") and text.replace("\n", "").isprintable()
        style = None if _PLAIN.fullmatch(text) else "|" if is_lines else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def as_yaml(manifests: Iterable[Manifest]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = False, 2**30
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump_all(manifests, text)
    return text.getvalue()


def bootstrap_files() -> dict[str, str]:
    try:
        declared = map(Requirement, requires("kvscope") or ())
    except PackageNotFoundError as error:
        raise MachineError("kvscope is not installed here. Run `pip install` on it.") from error
    needed = (each for each in declared if not each.marker and each.name not in _NOT_FOR_A_TASK)
    return {
        "bootstrap.py": Path(__file__).with_name("bootstrap.py").read_text("utf-8"),
        "requirements.txt": "".join(f"{each}\n" for each in needed),
    }


def packed_package() -> bytes:
    """kvscope's code, as reproducible bytes. One xz stream is a third smaller than a wheel."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(_PACKAGE.rglob("*")):
            name = path.relative_to(_PACKAGE.parent)
            if path.is_file() and _UNSENT_FOLDERS.isdisjoint(name.parts):
                archive.writestr(zipfile.ZipInfo(name.as_posix()), path.read_bytes())
    return lzma.compress(buffer.getvalue())
