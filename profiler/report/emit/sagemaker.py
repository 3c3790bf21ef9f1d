"""A script that deploys a plan's option to SageMaker with TGI. kvscope itself calls no cloud."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

from profiler.analysis.plan import Question, Trial
from profiler.core.errors import InputError
from profiler.hardware.offers import Offer
from profiler.report.emit.commands import local_folder, tgi_options

_TORCH_BY_RELEASE = {
    "3.1.1": "2.6.0",
    "3.2.0": "2.6.0",
    "3.2.3": "2.6.0",
    "3.3.4": "2.7.0",
    "3.3.6": "2.7.0",
}
"""AWS's images of TGI, as the SageMaker SDK lists them."""
_INSTANCE_TYPE = re.compile(r"(ml\.)?[gp]\d[a-z0-9-]*\.\d*xlarge")
_LEAST_STARTUP_S, _MOST_STARTUP_S = 600, 3600
_SLOW_DOWNLOAD_BYTES_PER_S = 100e6


def on_sagemaker(offers: Sequence[Offer]) -> list[Offer]:
    rentable = [each for each in offers if _INSTANCE_TYPE.fullmatch(each.instance or "")]
    if not rentable:
        raise InputError(
            "SageMaker needs one of its instance types. Leave out --gpu and --instance."
        )
    return rentable


def sagemaker_script(question: Question, option: Trial) -> str:
    request, version = question.request, question.request.engine_version
    if local_folder(request.model):
        raise InputError("SageMaker's TGI loads from the Hub. Give the model's Hub id.")
    if version not in _TORCH_BY_RELEASE:
        raise InputError(f"For SageMaker, give --engine-version {' or '.join(_TORCH_BY_RELEASE)}.")
    assert option.prediction is not None
    weights = sum(rank.weights_bytes or 0 for rank in option.prediction.ranks)
    published = max(weights, 2 * question.model.parameter_count * (not question.model.quantization))
    startup_s = _LEAST_STARTUP_S + 60 * round(published / _SLOW_DOWNLOAD_BYTES_PER_S / 60)
    values = {
        "name": re.sub("[^a-z0-9]+", "-", request.model.rpartition("/")[2].lower())[:40].strip("-"),
        "instance_type": f"ml.{(option.offer.instance or '').removeprefix('ml.')}",
        "tag": f"{_TORCH_BY_RELEASE[version]}-tgi{version}-gpu-py311-cu124-ubuntu22.04",
        "startup_s": min(startup_s, _MOST_STARTUP_S),
        "environment": _environment(question, option),
    }
    template = Template(Path(__file__).with_name("sagemaker.txt").read_text("utf-8"))
    return template.substitute({key: json.dumps(value, indent=4) for key, value in values.items()})


def _environment(question: Question, option: Trial) -> dict[str, str]:
    """The launcher reads each flag from the variable of the same name."""
    words, env = tgi_options(question, option)
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            value = value if equals else "true" if following.startswith("--") else following
            env[flag.removeprefix("--").upper().replace("-", "_")] = value
    return {"HF_MODEL_ID": question.request.model, "SM_NUM_GPUS": env.pop("NUM_SHARD"), **env}
