"""TGI as it is deployed: its image, and the variables that stand for its flags."""

import re
from collections.abc import Sequence

from profiler.core.request import Request
from profiler.engines.base.packaging import Packaging, ServerContainer, Surroundings
from profiler.engines.tgi.deployment import IMAGE, launcher_options
from profiler.engines.tgi.flags import FLAGS, given_options

_TAG = re.compile(r"(?:.*-tgi)?v?([1-3]\.\d+(?:\.\d+)?)(?:-[\w.-]*)?")
_HARMLESS = re.compile(
    r"-p|--(port|hostname|api-key|json-output|master-\w+|otlp-[\w-]+|usage-stats|prometheus-port"
    r"|cors-allow-origin|\w+-hub-cache|weights-cache-override|shard-uds-path|validation-workers)"
)
_VARIABLES = re.compile(
    r"MAX_\w*(TOKENS|LENGTH|SIZE|REQUESTS)|SPECULATE|ATTENTION|(USE_)?PREFIX_CACHING"
    r"|PREFILL_CHUNKING|TGI_WIGGLE_ROOM|LORA_ADAPTERS|ROPE_\w+|PYTORCH_\w+"
)
_PORT = 8080


class TgiPackaging(Packaging):
    takes_every_gpu = True

    program = ("text-generation-launcher",)
    own_flags = frozenset(("--max-total-tokens", "--max-batch-prefill-tokens", "--num-shard"))

    def is_own_image(self, name: str) -> bool:
        return name.endswith(("text-generation-inference", "tgi-inference", "/tgi"))

    def release_in(self, name: str, tag: str) -> str | None:
        found = _TAG.fullmatch(tag)
        return found[1] if found and self.is_own_image(name) else None

    def server_arguments(self, words: Sequence[str], around: Surroundings) -> list[str] | None:
        programs = (n for n, word in enumerate(words) if word.endswith("text-generation-launcher"))
        return next((list(words[n + 1 :]) for n in programs), None)

    def with_implied(self, args: Sequence[str], around: Surroundings) -> list[str]:
        """A flag wins over its variable. With neither, the model is split over every GPU."""
        env = {name: value for name, value in around.env.items() if value}
        given, of_env = given_options(args, {}), given_options((), env)
        implied = {flag: of_env[flag] for flag in ("--model-id", *FLAGS.values()) if flag in of_env}
        if "--hf-model-id" in of_env:
            implied.setdefault("--model-id", of_env["--hf-model-id"])
        if around.gpu_limit and (of_env | given).get("--sharded") != "false":
            implied.setdefault("--num-shard", str(around.gpu_limit))
        words = [word for flag in implied if flag not in given for word in (flag, implied[flag])]
        return [*args, *words]

    def is_harmless(self, flag: str) -> bool:
        return bool(_HARMLESS.fullmatch(flag))

    def reads(self, variable: str) -> bool:
        is_flag = f"--{variable.lower().replace('_', '-')}" in FLAGS.values()
        return bool(_VARIABLES.fullmatch(variable)) and not is_flag

    def container(self, request: Request, concurrency: int) -> ServerContainer:
        flags, env = launcher_options(request, concurrency)
        args = ["--model-id", request.model, *flags, "--port", str(_PORT)]
        return ServerContainer(f"{IMAGE}:{request.engine_version}", [], args, env, _PORT)
