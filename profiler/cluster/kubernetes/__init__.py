"""Indexed Jobs that run kvscope in the engine's image, applied and followed through kubectl."""

import json
import os
import tarfile
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from profiler.architecture import load_config
from profiler.capture.image import release_in_tag
from profiler.cluster.kubernetes.manifests import (
    LABEL,
    RESULTS,
    all_manifests,
    as_yaml,
    image_layout,
    job_manifest,
    reader_manifest,
)
from profiler.cluster.nodes import Node, gpu_among
from profiler.cluster.order import Order, OrderedRun, make_order, secrets_of
from profiler.cluster.submission import (
    Job,
    JobState,
    Submission,
    call,
    new_submission,
    slug,
    token_of,
)
from profiler.core.errors import InputError, MachineError
from profiler.core.redaction import secrets_in
from profiler.core.request import CPU
from profiler.core.spec import RunSpec
from profiler.hardware.offers import shipped_hardware
from profiler.scenario import Scenario
from profiler.scenario.cluster_options import Kubernetes
from profiler.store import ResultsFolder, merge_runs

_CHECK_ACCESS = "Check kubectl's context, and your rights in the namespace."
_USUAL_USER = 1000
_READER_WAIT = "--timeout=240s"
_GPU_COUNT_LABEL = "nvidia.com/gpu.count"
_INSTANCE_LABEL = "node.kubernetes.io/instance-type"


@dataclass(frozen=True)
class Draft:
    asked: Kubernetes
    results: Path
    order: Order
    submission: Submission
    notes: tuple[str, ...]

    def text(self, batch: int | None = None) -> str:
        if batch is None:
            return as_yaml(all_manifests(self.order, self.submission, self.asked))
        return as_yaml([job_manifest(self.order, self.submission, self.asked, batch)])

    def submit(self) -> Submission:
        text = self.text()
        address = _current_context() | self.submission.address
        submission = self.submission.model_copy(update={"address": address})
        apply(submission, text, only_check=True)  # all of it is accepted, or none is made
        submission.reserve(self.results)
        submission.save(self.results)
        apply(submission, text)
        return submission

    def note_as_written(self) -> Submission:
        """For manifests that the user applies, so that `status` and `fetch` still work."""
        self.submission.reserve(self.results)
        self.submission.save(self.results)
        return self.submission


def draft(scenario: Scenario, results: Path, calibration: Path | None) -> Draft:
    asked = scenario.kubernetes
    order = make_order(
        scenario,
        calibration,
        asked.runs_per_task,
        has_gpus=asked.gpu_resource.lower() != "none",
        prepare=lambda spec: _inside_its_image(spec, asked),
    )
    needs_root = any(image_layout(batch.runs[0].spec).needs_root for batch in order.batches)
    asked, user_notes = _with_user(asked, needs_root)
    address = {
        "claim": asked.results_claim or "kvscope-results",
        "folder": f"{slug(results.absolute().name)}-{token_of(str(results.absolute()))}",
        "pod": asked.model_dump_json(
            by_alias=True, include={"node_selector", "tolerations", "user", "group", "pull_secret"}
        ),
        **({"namespace": asked.namespace} if asked.namespace else {}),
    }
    submission = new_submission("kubernetes", order, results, asked)
    paths = {run.model_path for batch in order.batches for run in batch.runs if run.model_path}
    notes = [f"The model {path} must be at that path in the Pod." for path in sorted(paths)]
    notes += (
        f"The value of {name} is not sent. The Secret {asked.secret or 'hf-token'} must hold it."
        for name in secrets_of(scenario)
    )
    if hidden := list(secrets_in(asked.env)):
        raise InputError(
            f"kubernetes.env: {hidden[0]} may be a secret, which the manifest would show. Put it "
            "in the Secret, all of whose keys become variables."
        )
    submission = submission.model_copy(update={"address": address})
    return Draft(asked, results, order, submission, (*user_notes, *notes))


def _with_user(asked: Kubernetes, needs_root: bool) -> tuple[Kubernetes, list[str]]:
    notes = []
    if needs_root and asked.user is None:
        notes.append(
            "The Pods run as root, which the engine's image needs. A namespace at the `restricted` "
            "security level refuses them; `baseline` admits them."
        )
    elif needs_root and asked.user:
        notes.append(f"The engine's own image needs root, so it will fail as user {asked.user}.")
    default = 0 if needs_root else _USUAL_USER
    return asked.model_copy(update={"user": default if asked.user is None else asked.user}), notes


def _inside_its_image(spec: RunSpec, asked: Kubernetes) -> tuple[OrderedRun, str]:
    engine, layout = spec.engine, image_layout(spec)
    if engine.install:
        raise InputError(
            "engine.install does not work on Kubernetes, where a Pod runs its image's engine. "
            "Give engine.version, or an engine.image that has the build."
        )
    image = asked.image or engine.image or layout.default_name
    if image is None or image.startswith("/") or "://" in image:
        raise InputError("Give kubernetes.image, as NAME:TAG: the image that has the engine.")
    tag = engine.version or layout.default_version
    if "{version}" in image and tag is None:
        raise InputError("The image has {version} in it. Give engine.version.")
    command = engine.command or (layout.command if layout.entry_point_folder else None)
    version = engine.version or release_in_tag(image)
    inside = engine.model_copy(
        update={"image": None, "runtime": None, "command": command, "version": version}
    )
    path, spec = spec.model_path, spec.model_copy(update={"engine": inside})
    if path and path.suffix != ".gguf" and (path.is_file() or spec.settings.load_format == "dummy"):
        run = OrderedRun(spec=spec, config=load_config(str(path)))
    else:
        run = OrderedRun(spec=spec, model_path=path)
    return run, image.replace("{version}", tag or "")


def node(scenario: Scenario) -> Node:
    asked = scenario.kubernetes
    if asked.gpu_resource.lower() == "none":
        return Node(CPU)
    labels = asked.node_selector
    gpu = gpu_among(value for name, value in labels.items() if "gpu" in name or "accel" in name)
    count = int(text) if (text := labels.get(_GPU_COUNT_LABEL, "")).isdecimal() else None
    instances = {each.instance: each for each in shipped_hardware().instances}
    if instance := instances.get(labels.get(_INSTANCE_LABEL)):
        gpu, count = instance.gpu.name, instance.gpu_count
    if asked.gpus_per_node:
        return Node(gpu, asked.gpus_per_node, "kubernetes.gpus_per_node")
    return Node(gpu, count, "kubernetes.node_selector")


def largest_node(scenario: Scenario) -> int | None:
    asked = scenario.kubernetes
    if not _current_context():
        return None
    selector = ",".join(f"{name}={value}" for name, value in asked.node_selector.items())
    query = ["get", "nodes", f"--selector={selector}", "--output=json", "--request-timeout=10s"]
    try:
        nodes = json.loads(call(["kubectl", *query], _CHECK_ACCESS))["items"]
        sizes = [int(each["status"]["capacity"].get(asked.gpu_resource, 0)) for each in nodes]
    except (MachineError, LookupError, ValueError):
        return None  # listing nodes takes a right that most users lack
    return max(sizes, default=0) or None


def _current_context() -> dict[str, str]:
    """Kept, so that a later `cancel` goes to the same cluster."""
    command = ["kubectl", "config", "view", "--minify", "--output=json"]
    try:
        (context,) = json.loads(call(command, _CHECK_ACCESS))["contexts"]
    except (MachineError, LookupError, TypeError, ValueError):
        return {}  # inside a cluster kubectl has no config, and the next call says if it fails
    return {"context": context["name"], "namespace": context["context"].get("namespace", "default")}


def _kubectl(submission: Submission, *args: str, **options: Any) -> str:
    address = submission.address
    place = (f"--{key}={address[key]}" for key in ("context", "namespace") if key in address)
    return call(["kubectl", *place, *args], options.pop("advice", _CHECK_ACCESS), **options)


def apply(submission: Submission, text: str, only_check: bool = False) -> None:
    # Applied by the client, the ConfigMap would be copied into an annotation, which is too small.
    args = ["apply", "--server-side", "--filename=-", *(["--dry-run=server"] * only_check)]
    advice = f"Check the scenario's `kubernetes` keys. {_CHECK_ACCESS}"
    _kubectl(submission, *args, stdin=text, advice=advice)


def states(submission: Submission, results: Path) -> list[JobState]:
    asked = ("get", "jobs,pods", f"--selector={LABEL}={submission.name}", "--output=json")
    items = json.loads(_kubectl(submission, *asked))["items"]
    jobs = {each["metadata"]["name"]: each for each in items if each["kind"] == "Job"}
    pods = [each for each in items if each["kind"] == "Pod"]
    return [_state(job, jobs.get(job.name), pods) for job in submission.jobs]


def _state(job: Job, found: dict[str, Any] | None, pods: list[dict[str, Any]]) -> JobState:
    if found is None:
        return JobState(job, hint="it is not in the cluster")
    status = found.get("status", {})
    own = [each for each in pods if each["metadata"]["labels"].get("job-name") == job.name]
    done, failed = status.get("succeeded", 0), _count(status.get("failedIndexes", ""))
    ended = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
    left = 0 if ended & {"Complete", "Failed"} else job.tasks - done - failed
    running = min(Counter(each["status"].get("phase") for each in own)["Running"], left)
    hint = next(filter(None, map(_pending_reason, own)), None)
    if done + left < job.tasks:
        hint = f"see kubectl logs --selector job-name={job.name}"
    elif left and not own:
        hint = f"no Pod yet; see kubectl describe job {job.name}"
    return JobState(job, left - running, running, done, hint)


def _count(indexes: str) -> int:
    """Of a list such as `1,3-5`."""
    spans = (list(map(int, each.split("-"))) for each in indexes.split(",") if each)
    return sum(span[-1] - span[0] + 1 for span in spans)


def _pending_reason(pod: dict[str, Any]) -> str | None:
    status = pod["status"]
    if status.get("phase") != "Pending":
        return None
    waiting = (each["state"].get("waiting", {}) for each in status.get("containerStatuses", ()))
    signs = (*waiting, *status.get("conditions", ()))
    return next((each.get("message") or each["reason"] for each in signs if "reason" in each), None)


def cancel(submission: Submission) -> None:
    """The claim stays, and the results with it."""
    selector = f"--selector={LABEL}={submission.name}"
    _kubectl(submission, "delete", "jobs,configmaps", selector, "--wait=false")


def fetch(submission: Submission, results: Path) -> int:
    """Copy the finished runs from the volume, and return how many were new or changed."""
    name = f"{submission.name}-read-{os.urandom(2).hex()}"
    asked = Kubernetes.model_validate_json(submission.address["pod"])
    folder = ResultsFolder(results)
    folder.create()
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=results) as scratch:
        with tempfile.TemporaryFile(dir=scratch) as archive:
            try:
                apply(submission, as_yaml([reader_manifest(submission, asked, name)]))
                _read_volume(submission, name, archive)
            finally:
                with suppress(MachineError):
                    _kubectl(submission, "delete", "pod", name, "--wait=false")
            _unpack(archive, Path(scratch))
        return merge_runs(Path(scratch), folder)


def _read_volume(submission: Submission, pod: str, archive: IO[bytes]) -> None:
    advice = f"Check that the claim {submission.address['claim']} is bound."
    _kubectl(submission, "wait", "--for=condition=Ready", f"pod/{pod}", _READER_WAIT, advice=advice)
    source = f"{RESULTS}/{submission.address['folder']}"
    tar = ("tar", "-c", "-f", "-", "-C", source, "--exclude=./.unfinished", ".")
    advice = "If no task has begun, there is nothing to fetch yet."
    _kubectl(submission, "exec", pod, "--", *tar, into=archive, advice=advice)


def _unpack(archive: IO[bytes], folder: Path) -> None:
    """Only plain files in a run's folder are taken, whatever else the volume holds."""
    archive.seek(0)
    try:
        with tarfile.open(fileobj=archive) as files:
            for member in files:
                parts = Path(member.name).parts
                is_of_a_run = len(parts) == 2 and parts[0].isalnum() and parts[1] != ".."
                if member.isfile() and is_of_a_run and (content := files.extractfile(member)):
                    (folder / parts[0]).mkdir(exist_ok=True)
                    folder.joinpath(*parts).write_bytes(content.read())
    except tarfile.TarError as error:
        raise MachineError(f"Copying the results was interrupted ({error}). Try again.") from error
