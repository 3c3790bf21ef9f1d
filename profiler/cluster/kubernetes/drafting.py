"""From a scenario to the manifests that would run it."""

from dataclasses import dataclass
from pathlib import Path

from profiler.architecture import load_config
from profiler.capture.container.image import release_in_tag
from profiler.cluster.kubernetes.jobs import apply, current_place
from profiler.cluster.kubernetes.manifests import all_manifests, as_yaml, image_layout, job_manifest
from profiler.cluster.order import Order, OrderedRun, make_order, secrets_of
from profiler.cluster.submission import Submission, new_submission, slug, token_of
from profiler.core.errors import InputError
from profiler.core.redaction import secrets_in
from profiler.core.spec import RunSpec
from profiler.scenario import Scenario
from profiler.scenario.cluster_options import Kubernetes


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
        address = current_place() | self.submission.address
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
    address = {
        "claim": asked.results_claim or "kvscope-results",
        "folder": f"{slug(results.absolute().name)}-{token_of(str(results.absolute()))}",
        "pod": asked.model_dump_json(
            by_alias=True, include={"node_selector", "tolerations", "user", "pull_secret"}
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
            f"kubernetes.env: {hidden[0]} holds a secret, which the manifest would show. Put it in "
            "the Secret, all of whose keys become variables."
        )
    submission = submission.model_copy(update={"address": address})
    return Draft(asked, results, order, submission, tuple(notes))


def _inside_its_image(spec: RunSpec, asked: Kubernetes) -> tuple[OrderedRun, str]:
    engine, layout = spec.engine, image_layout(spec)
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
