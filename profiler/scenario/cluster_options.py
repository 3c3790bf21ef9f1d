"""The `slurm` and `kubernetes` sections of a scenario."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from profiler.core.units import GIB, parse_seconds
from profiler.core.value_types import Count, Size, StrictData, Switch, as_list

_SLURM_TIME = re.compile(r"(\d+-)?\d+(:\d\d?){0,2}")
_OWN_OPTIONS = (
    *("array", "error", "export", "job-name", "nodes", "ntasks", "open-mode", "output"),
    *("parsable", "wait", "wrap", "gres", "clusters", "gpus-per-node", "gpus-per-task"),
)


def _like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"expected a value such as {example}, got {text[:60]!r}")
        return text

    return AfterValidator(check)


def _time_limit(text: str) -> str:
    if _SLURM_TIME.fullmatch(text):
        return text
    try:
        if (seconds := parse_seconds(text)) > 0:
            return str(-int(-seconds // 60))
    except ValueError:
        pass
    raise ValueError(f"expected a time such as 45m, 2h or 1:30:00, got {text[:60]!r}")


def _sbatch_option(text: str) -> str:
    name = text.removeprefix("--").partition("=")[0]
    if not re.fullmatch(r"--[a-z][a-z-]*(=[^\0\n\r]*)?", text):
        raise ValueError(f"write each as --name=value, as in --mem=64G; got {text[:60]!r}")
    if any(own.startswith(name) for own in _OWN_OPTIONS):
        raise ValueError(f"kvscope sets --{name} itself. Remove it")
    return text


_Word = Annotated[str, _like(r"\w[\w.,:+@-]*", "gpu-large")]
_Name = Annotated[str, _like(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "team-a")]
_Label = Annotated[str, _like(r"[\w./-]*", "NVIDIA-H100-80GB-HBM3")]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_MANY = BeforeValidator(as_list)


class _Backend(StrictData):
    runs_per_task: Count = Field(1, description="Runs that one task measures in turn.")
    max_parallel: Count | None = Field(None, description="The most tasks of a job at once.")
    gpus_per_node: Count | None = Field(
        None, description="A start that needs more is refused. By default 8, or the cluster's most."
    )
    cpus_per_gpu: Count | None = Field(None, description="The cores to request.")
    memory_per_gpu: Size | None = Field(None, description="The host memory to request.")
    python: str | None = Field(None, description="The Python that runs kvscope there.")


class Slurm(_Backend):
    partition: _Word | None = Field(None, description="sbatch's --partition.")
    account: _Word | None = Field(None, description="sbatch's --account.")
    time: Annotated[str, AfterValidator(_time_limit)] | None = Field(
        None, description="Each task's limit: 45m, 2h, or any form that sbatch takes."
    )
    gres: Annotated[str, _like(r"\w+(:(?!\d+$)[\w.+-]+)?", "gpu:h100, with no count")] = Field(
        "gpu", description="As in gpu:h100, without a count; or none."
    )
    setup: Annotated[tuple[str, ...], _MANY] = Field(
        (), description="Shell lines that run before kvscope, such as `module load cuda`."
    )
    options: Annotated[tuple[Annotated[str, AfterValidator(_sbatch_option)], ...], _MANY] = Field(
        (), description="More options for sbatch, each as --name=value."
    )


class Toleration(StrictData):
    key: _Label | None = None
    operator: Literal["Exists", "Equal"] | None = None
    value: _Label | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = Field(None, alias="tolerationSeconds")


class Kubernetes(_Backend):
    namespace: _Name | None = Field(None, description="By default that of kubectl's context.")
    image: Annotated[str, _like(r"\w([\w.:/@-]|\{version\})*", "NAME:TAG")] | None = Field(
        None, description="By default engine.image, or else vLLM's own."
    )
    has_kvscope: Switch = Field(
        False, description="The image has kvscope installed, so none is sent or downloaded."
    )
    gpu_resource: _Label = Field("nvidia.com/gpu", description="The resource to ask for, or none.")
    runtime_class: _Name | None = Field(None, description="Such as nvidia, where GPUs need one.")
    shared_memory: Size = Field(8 * GIB, description="The size of /dev/shm.")
    node_selector: dict[_Label, _Label] = Field({}, description="Labels that a node must have.")
    tolerations: Annotated[tuple[Toleration, ...], _MANY] = Field(
        (), description="As in a Pod's spec."
    )
    results_claim: _Name | None = Field(
        None, description="A ReadWriteMany claim for the results. By default one is made."
    )
    storage_class: _Name | None = Field(None, description="For the claim that is made.")
    cache_claim: _Name | None = Field(None, description="A claim that keeps downloaded models.")
    secret: _Name | None = Field(
        None, description="The Secret that holds HF_TOKEN. By default hf-token, if it exists."
    )
    pull_secret: _Name | None = Field(None, description="For a private registry.")
    user: _Id | None = Field(
        None, description="The user id to run as. By default 1000, or 0 if the image needs root."
    )
    group: _Id = Field(0, description="The group id. vLLM's image supports other users only in 0.")
    env: dict[Annotated[str, _like(r"[A-Za-z_]\w*", "PIP_INDEX_URL")], str] = Field(
        {}, description="Variables of the whole Pod, such as PIP_INDEX_URL."
    )
