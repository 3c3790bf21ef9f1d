"""A planned TGI server as a `docker run` line, or as a SageMaker script. It calls no cloud."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from string import Template

from profiler.core.errors import InputError
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.engines.base.planning import Demand, local_folder
from profiler.engines.tgi.flags import launcher_flags
from profiler.hardware.offers import Offer

IMAGE = "ghcr.io/huggingface/text-generation-inference"
_ADMITTED_REQUESTS = 128
_MODEL_MOUNT = "/model"
_TORCH_BY_RELEASE = {
    "3.1.1": "2.6.0",
    "3.2.0": "2.6.0",
    "3.2.3": "2.6.0",
    "3.3.4": "2.7.0",
    "3.3.6": "2.7.0",
}
"""AWS's images of TGI, as the SageMaker SDK lists them."""
NEWEST_ON_SAGEMAKER = list(_TORCH_BY_RELEASE)[-1]
_INSTANCE_TYPE = re.compile(r"(ml\.)?[gp]\d[a-z0-9-]*\.\d*xlarge")
_LEAST_STARTUP_S, _MOST_STARTUP_S = 600, 3600
_SLOW_DOWNLOAD_BYTES_PER_S = 100e6


def launcher_options(request: Request, concurrency: int) -> tuple[list[str], dict[str, str]]:
    """The launcher's flags and variables, for a request that has its max_model_len."""
    flags, env = launcher_flags(request.settings, request.engine_version)
    given = {each.partition("=")[0] for each in request.extra_args}
    if not given & {"--max-input-tokens", "--max-input-length"}:
        flags += ["--max-input-tokens", str((request.settings.max_model_len or 0) - 1)]
    if concurrency > _ADMITTED_REQUESTS and "--max-concurrent-requests" not in given:
        flags += ["--max-concurrent-requests", str(concurrency)]
    return [*flags, *request.extra_args], env | dict(request.env)


def docker_command(demand: Demand, offer: Offer, prediction: Prediction) -> str:
    request = demand.request
    flags, env = launcher_options(demand.request, demand.concurrency)
    folder = local_folder(request.model)
    words = [
        *("docker", "run", "--rm", "--gpus", str(offer.gpu_count), "--shm-size", "1g"),
        *("-p", "127.0.0.1:8080:80", "-e", "HF_TOKEN"),
        *(word for name, value in env.items() for word in ("-e", f"{name}={value}")),
        *("-v", f"{folder}:{_MODEL_MOUNT}:ro" if folder else "tgi-models:/data"),
        f"{IMAGE}:{request.engine_version}",
        *("--model-id", _MODEL_MOUNT if folder else request.model, *flags),
    ]
    return shlex.join(words) + "\n"


def on_sagemaker(offers: Sequence[Offer]) -> list[Offer]:
    rentable = [each for each in offers if _INSTANCE_TYPE.fullmatch(each.instance or "")]
    if not rentable:
        raise InputError(
            "SageMaker needs one of its instance types. Leave out --gpu and --instance."
        )
    return rentable


def sagemaker_script(demand: Demand, offer: Offer, prediction: Prediction) -> str:
    request, version = demand.request, demand.request.engine_version
    if local_folder(request.model):
        raise InputError("SageMaker's TGI loads from the Hub. Give the model's Hub id.")
    if version not in _TORCH_BY_RELEASE:
        raise InputError(f"For SageMaker, give --engine-version {' or '.join(_TORCH_BY_RELEASE)}.")
    weights = sum(rank.weights_bytes or 0 for rank in prediction.ranks)
    published = max(weights, 2 * demand.model.parameter_count * (not demand.model.quantization))
    startup_s = _LEAST_STARTUP_S + 60 * round(published / _SLOW_DOWNLOAD_BYTES_PER_S / 60)
    values = {
        "name": re.sub("[^a-z0-9]+", "-", request.model.rpartition("/")[2].lower())[:40].strip("-"),
        "instance_type": f"ml.{(offer.instance or '').removeprefix('ml.')}",
        "tag": f"{_TORCH_BY_RELEASE[version]}-tgi{version}-gpu-py311-cu124-ubuntu22.04",
        "startup_s": min(startup_s, _MOST_STARTUP_S),
        "environment": _environment(demand),
    }
    template = Template(Path(__file__).with_name("sagemaker.txt").read_text("utf-8"))
    return template.substitute({key: json.dumps(value, indent=4) for key, value in values.items()})


def _environment(demand: Demand) -> dict[str, str]:
    """The launcher reads each flag from the variable of the same name."""
    words, env = launcher_options(demand.request, demand.concurrency)
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            value = value if equals else "true" if following.startswith("--") else following
            env[flag.removeprefix("--").upper().replace("-", "_")] = value
    return {"HF_MODEL_ID": demand.request.model, "SM_NUM_GPUS": env.pop("NUM_SHARD"), **env}
