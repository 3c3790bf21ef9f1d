"""How to start TGI so that it can be measured."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from profiler.core.errors import InputError
from profiler.core.machine import Machine
from profiler.core.settings import AUTO_FIT, Settings
from profiler.core.spec import RunSpec
from profiler.engines.base.launch import Call, Launch, Launcher
from profiler.engines.tgi.flags import FLAGS, given_options, launcher_flags
from profiler.engines.tgi.releases import OLDEST_RELEASE, launch_traits

_OLD_INPUT_TOKENS = 4095
_OLD_PREFILL_MARGIN = 50
_ADMITTED_REQUESTS = 128

# Variables, not flags: a release ignores those that it does not know.
_PRIVATE_ENV = {
    "USAGE_STATS": "off",
    "DISABLE_USAGE_STATS": "true",
    "DISABLE_CRASH_REPORTS": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_OUR_FLAGS = re.compile(
    r"-p|--(model-id|hostname|(master-|prometheus-)?port|master-addr|shard-uds-path|sharded"
    r"|(disable-)?usage-stats|ngrok.*)"
)
_TUNING = r"ATTENTION|(USE_)?PREFIX_CACHING|PREFILL_CHUNKING|TGI_WIGGLE_ROOM|(USE_)?FLASH_\w+"
# Each flag of the launcher has a variable, and a shell may have any of them for other reasons.
_NOT_INHERITED = re.compile(
    _TUNING
    + r"|(MAX|ROPE|OTLP|WATERMARK|MASTER)_\w+|NGROK\w*|MODEL_ID|REVISION|VALIDATION_WORKERS|SHARDED"
    r"|NUM_SHARD|QUANTIZE|SPECULATE|(KV_CACHE_)?DTYPE|TRUST_REMOTE_CODE|WAITING_SERVED_RATIO"
    r"|CUDA_GRAPHS|CUDA_MEMORY_FRACTION|HOSTNAME|PORT|DISABLE_(CUSTOM_KERNELS|GRAMMAR_SUPPORT)"
    r"|JSON_OUTPUT|CORS_ALLOW_ORIGIN|API_KEY|TOKENIZER_CONFIG_PATH|ENV|LORA_ADAPTERS|PAYLOAD_LIMIT"
    r"|ENABLE_PREFILL_LOGPROBS|GRACEFUL_TERMINATION_TIMEOUT|LOG_LEVEL|RUST_LOG"
)


class TgiLauncher(Launcher):
    memory_variable_names = re.compile(_TUNING + r"|(PYTORCH|NCCL|CUBLAS|CUDA_MODULE)_\w+")

    def without_inert_settings(self, spec: RunSpec, machine: Machine) -> tuple[RunSpec, str | None]:
        spec, note = super().without_inert_settings(spec, machine)
        if spec.settings.cudagraph_mode not in ("FULL", "FULL_AND_PIECEWISE"):
            return spec, note
        settings = spec.settings.replace(cudagraph_mode="FULL_DECODE_ONLY")
        return (
            spec.model_copy(update={"settings": settings}),
            "TGI captures graphs for decoding only, so each FULL mode runs as FULL_DECODE_ONLY.",
        )

    def launch(self, spec: RunSpec, version: str | None, machine: Machine) -> Launch:
        if version and Version(version) < Version(OLDEST_RELEASE):
            raise InputError(
                f"kvscope starts TGI {OLDEST_RELEASE} or later, not {version}. "
                "Start that one yourself, and give its log to `kvscope import`."
            )
        options = given_options(spec.extra_args, spec.env)
        _check_options(options)
        _check_model(spec)
        if any(burst.shared_prefix_tokens for burst in spec.bursts):
            raise InputError(
                "TGI takes prompts only as text, so a shared prefix cannot have an exact length. "
                "Remove shared_prefix_tokens, or send such prompts with a `command` workload."
            )
        input_tokens, args = _input_limit(spec, options)
        settings, notes = _with_defaults(spec.settings, input_tokens, version)
        flags, env = launcher_flags(settings, version)
        concurrency = max((burst.concurrency for burst in spec.bursts), default=0)
        if concurrency > _ADMITTED_REQUESTS and "--max-concurrent-requests" not in options:
            args += ["--max-concurrent-requests", str(concurrency)]
        if machine.backend == "cpu":
            notes.append("Without a GPU, TGI needs a build for CPUs, and may keep no KV pool.")
        return Launch(
            settings,
            (*flags, *args, *spec.extra_args),
            _PRIVATE_ENV | env | spec.env,
            tuple(notes),
            port_variables=("MASTER_PORT", "PROMETHEUS_PORT"),
            socket_variables=("SHARD_UDS_PATH",),
        )

    def environment(self, inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
        kept = {
            name: value for name, value in inherited.items() if not _NOT_INHERITED.fullmatch(name)
        }
        return kept | launch.env

    def empty_cache_env(self, folder: Path) -> dict[str, str]:
        return {
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "FLASHINFER_WORKSPACE_BASE": str(folder),
        }

    def model_args(self, model: str) -> tuple[str, ...]:
        return "--model-id", model

    def address_args(self, host: str, port: int) -> tuple[str, ...]:
        return "--hostname", host, "--port", str(port)

    def is_router(self, process_name: str) -> bool:
        return process_name.startswith("text-generation")

    def api_key(self, args: Sequence[str], env: Mapping[str, str]) -> str | None:
        return given_options(args, env).get("--api-key")

    def completion(self, model: str, prompt: Sequence[int], output_tokens: int) -> Call:
        """TGI takes only text. Each number makes a token or more, and `truncate` cuts the rest."""
        body = {
            "inputs": " ".join(map(str, prompt)),
            "parameters": {
                "truncate": len(prompt),
                "max_new_tokens": output_tokens,
                "do_sample": False,
                "details": True,
            },
        }
        return Call("/generate_stream", body, as_openai_event=_as_openai_event)


def _as_openai_event(event: dict[str, Any]) -> dict[str, Any]:
    if "error" in event:  # TGI reports these inside the stream, after HTTP 200
        return event
    details = event.get("details") or {}
    usage = {
        "prompt_tokens": details.get("input_length"),  # not in TGI 2.2
        "completion_tokens": details.get("generated_tokens"),
    }
    return {"choices": [event.get("token")], "usage": usage if details else None}


def _check_options(options: Mapping[str, str]) -> None:
    settings = {flag: name for name, flag in FLAGS.items()}
    for flag in options:
        if flag in settings:
            advice = f"Write it under `settings` or `sweep`, as `{settings[flag]}`."
        elif _OUR_FLAGS.fullmatch(flag):
            advice = "Remove it: kvscope sets the model and keeps the server private."
        else:
            continue
        raise InputError(f"TGI's {flag} cannot be given in extra_args or env. {advice}")


def _check_model(spec: RunSpec) -> None:
    if spec.model_path and not spec.model_path.is_dir():
        raise InputError(
            f"TGI cannot start from the file {spec.model}, as it has no dummy weights. "
            "Give a Hub id, or a folder with weights and a tokenizer."
        )
    words = (spec.model_source, *spec.extra_args)
    if spec.engine.image and not spec.engine.command and any(len(w.split()) > 1 for w in words):
        raise InputError(
            "TGI's image splits its arguments at spaces. "
            "Use a model path and extra_args without any."
        )


def _input_limit(spec: RunSpec, options: Mapping[str, str]) -> tuple[int | None, list[str]]:
    """The longest prompt if it is known, and the flag for it if that is ours to give."""
    total = None if spec.settings.max_model_len == AUTO_FIT else spec.settings.max_model_len
    given = options.get("--max-input-tokens", options.get("--max-input-length"))
    if given is None:  # TGI 2.2 would not derive it from the total
        return (total - 1, ["--max-input-tokens", str(total - 1)]) if total else (None, [])
    if not given.isdecimal() or (total and int(given) >= total):
        raise InputError(f"--max-input-tokens must be a number below max_model_len, not '{given}'.")
    if any(max(burst.prompt_lengths) > int(given) for burst in spec.bursts):
        raise InputError(
            f"The workload's prompts are longer than --max-input-tokens {given}. "
            "Shorten them or raise the limit."
        )
    return int(given), []


def _with_defaults(
    settings: Settings, input_tokens: int | None, version: str | None
) -> tuple[Settings, list[str]]:
    traits, notes = launch_traits(version), []
    # Left unset, TGI counts the GPUs that its environment names.
    settings = settings.replace(tensor_parallel_size=settings.tensor_parallel_size or 1)
    if largest := settings.max_cudagraph_capture_size:
        sizes = [*(2**power for power in range(largest.bit_length())), largest]
        settings = settings.replace(cudagraph_capture_sizes=sizes, max_cudagraph_capture_size=None)
    prefill = settings.max_num_batched_tokens
    chunks = traits.has_prefill_chunking and settings.enable_chunked_prefill is not False
    if prefill and input_tokens and prefill < input_tokens and not chunks:
        raise InputError(
            f"Without chunked prefill, TGI needs max_num_batched_tokens ({prefill}) to hold the "
            f"longest prompt ({input_tokens}). Raise it, or put --max-input-tokens in extra_args."
        )
    if (
        not prefill
        and traits.prefill_follows_batch_size
        and (input_tokens or settings.max_num_seqs)
    ):
        prefill = (input_tokens or _OLD_INPUT_TOKENS) + _OLD_PREFILL_MARGIN
        settings = settings.replace(max_num_batched_tokens=prefill)
        notes.append(
            f"max_num_batched_tokens is set to the longest prompt plus {_OLD_PREFILL_MARGIN}, "
            f"since TGI {version} would let it grow with the batch size."
        )
    return settings, notes
