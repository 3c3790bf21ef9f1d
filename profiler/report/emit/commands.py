"""The command line that serves a plan's option."""

import shlex
from pathlib import Path

from profiler.analysis.plan import Question, Trial
from profiler.core.errors import InputError
from profiler.engines.tgi.flags import launcher_flags
from profiler.engines.vllm.flags import serve_flags

TGI_IMAGE = "ghcr.io/huggingface/text-generation-inference"
_TGI_ADMITS = 128
_MODEL_MOUNT = "/model"


def local_folder(model: str) -> Path | None:
    """None for a Hub id. Raises InputError for a config file, which no server can load."""
    path = Path(model).expanduser()
    if path.is_file() and path.name != "config.json":
        raise InputError(f"{model} is only a config. To deploy, give the model's Hub id or folder.")
    return (path.parent if path.is_file() else path).resolve() if path.exists() else None


def vllm_command(question: Question, option: Trial) -> str:
    request = question.request
    flags = serve_flags(option.settings, request.extra_args, request.engine_version)
    env = (f"{name}={shlex.quote(value)}" for name, value in request.env.items())
    model = str(local_folder(request.model) or request.model)
    return " ".join([*env, shlex.join(["vllm", "serve", model, *flags])]) + "\n"


def tgi_options(question: Question, option: Trial) -> tuple[list[str], dict[str, str]]:
    """The launcher's flags and variables."""
    request = question.request
    flags, env = launcher_flags(option.settings, request.engine_version)
    given = {each.partition("=")[0] for each in request.extra_args}
    if not given & {"--max-input-tokens", "--max-input-length"}:
        flags += ["--max-input-tokens", str(question.context - 1)]
    if question.concurrency > _TGI_ADMITS and "--max-concurrent-requests" not in given:
        flags += ["--max-concurrent-requests", str(question.concurrency)]
    return [*flags, *request.extra_args], env | dict(request.env)


def tgi_command(question: Question, option: Trial) -> str:
    request = question.request
    flags, env = tgi_options(question, option)
    folder = local_folder(request.model)
    words = [
        *("docker", "run", "--rm", "--gpus", str(option.offer.gpu_count), "--shm-size", "1g"),
        *("-p", "127.0.0.1:8080:80", "-e", "HF_TOKEN"),
        *(word for name, value in env.items() for word in ("-e", f"{name}={value}")),
        *("-v", f"{folder}:{_MODEL_MOUNT}:ro" if folder else "tgi-models:/data"),
        f"{TGI_IMAGE}:{request.engine_version}",
        *("--model-id", _MODEL_MOUNT if folder else request.model, *flags),
    ]
    return shlex.join(words) + "\n"
