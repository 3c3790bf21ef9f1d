"""Settings as the flags and variables of TGI's launcher, and those read back into settings."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NoReturn

from profiler.core.errors import InputError
from profiler.core.request import Request, parse_request
from profiler.core.settings import AUTO_FIT, FORMER_FLAGS, SETTING_NAMES, Settings
from profiler.engines.registry import get_engine
from profiler.engines.tgi.releases import first_release_with, launch_traits

FLAGS = {
    "max_model_len": "--max-total-tokens",
    "max_num_batched_tokens": "--max-batch-prefill-tokens",
    "max_num_seqs": "--max-batch-size",
    "gpu_memory_utilization": "--cuda-memory-fraction",
    "tensor_parallel_size": "--num-shard",
    "cudagraph_capture_sizes": "--cuda-graphs",
    "dtype": "--dtype",
    "kv_cache_dtype": "--kv-cache-dtype",
    "quantization": "--quantize",
    "revision": "--revision",
    "trust_remote_code": "--trust-remote-code",
}
_AS_WRITTEN = ("awq", "compressed-tensors", "eetq", "exl2", "fp8", "gptq", "marlin")
VALUES = {
    "dtype": {"float16": "float16", "bfloat16": "bfloat16"},
    "kv_cache_dtype": {"fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn", "fp8_e5m2": "fp8_e5m2"},
    "quantization": {
        **{name: name for name in _AS_WRITTEN},
        "bitsandbytes": "bitsandbytes-nf4",
        "bitsandbytes-8bit": "bitsandbytes",
        "bitsandbytes-fp4": "bitsandbytes-fp4",
    },
}
QUANTIZATIONS = frozenset(VALUES["quantization"])
_NEED_NO_FLAG = (
    ("max_model_len", AUTO_FIT),
    ("dtype", "auto"),
    ("kv_cache_dtype", "auto"),
    ("load_format", "auto"),
    ("pipeline_parallel_size", 1),
    ("cudagraph_mode", "FULL_DECODE_ONLY"),
    ("enforce_eager", False),
    ("trust_remote_code", False),
    ("skip_tokenizer_init", False),
    ("enable_extensible_kv_cache", False),
)
_POOL_ADVICE = "Its pool takes what gpu_memory_utilization leaves."
_ADVICE = {
    "kv_cache_memory_bytes": _POOL_ADVICE,
    "num_gpu_blocks_override": _POOL_ADVICE,
    "block_size": "Its block size follows from ATTENTION, which `env` can set.",
    "cudagraph_mode": "Its graphs are NONE or FULL_DECODE_ONLY.",
    "load_format": "It loads real weights only.",
    "pipeline_parallel_size": "It has tensor parallelism only.",
}
_LAUNCHER = "text-generation-launcher"
_OUR_FLAGS = {flag: f"--{name}" for name, flag in FLAGS.items()} | {"--model-id": "--model"}
_OUR_WORDS = {
    ("--cuda-graphs", "0"): ["--cudagraph_mode", "NONE"],
    ("--kv-cache-dtype", "fp8_e4m3fn"): ["--kv_cache_dtype", "fp8_e4m3"],
    ("--quantize", "bitsandbytes"): ["--quantization", "bitsandbytes-8bit"],
    ("--quantize", "bitsandbytes-nf4"): ["--quantization", "bitsandbytes"],
}


def launcher_flags(settings: Settings, version: str | None) -> tuple[list[str], dict[str, str]]:
    """The flags, and the variables for the settings that have no flag."""
    _check_release(settings, version)
    traits = launch_traits(version)
    flags, env = [], {}
    for name, value in settings.given().items():
        if (name, value) in _NEED_NO_FLAG:
            continue
        if (name, value) in (("cudagraph_mode", "NONE"), ("enforce_eager", True)):
            flags += ["--cuda-graphs", "0"]
        elif name == "enable_prefix_caching":
            if traits.prefix_caching_variable:
                env[traits.prefix_caching_variable] = str(int(value))
        elif name == "enable_chunked_prefill":
            env["PREFILL_CHUNKING"] = str(int(value))
        elif name in FLAGS:
            flags += [FLAGS[name]] if value is True else [FLAGS[name], _written(name, value)]
        else:
            what = f"{name} {value}" if name == "cudagraph_mode" else name
            _refuse(f"TGI has no {what}. {_ADVICE.get(name, '')}")
    quantization = settings.quantization or "bitsandbytes"
    if "--dtype" in flags and not quantization.startswith("bitsandbytes"):
        _refuse(f"TGI takes no dtype beside quantization {quantization}.")
    return flags, env


def given_options(args: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """By flag. The launcher also reads each from the variable of the same name."""
    options = {f"--{name.lower().replace('_', '-')}": env[name] for name in env if name.isupper()}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("-"):
            flag, equals, value = arg.partition("=")
            options[flag] = value if equals else following
    return options


def _written(name: str, value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if name in VALUES and value not in VALUES[name]:
        _refuse(f"TGI has no {name} {value}; it has {', '.join(VALUES[name])}.")
    return VALUES.get(name, {}).get(str(value), str(value))


def _check_release(settings: Settings, version: str | None) -> None:
    needs = {
        "kv_cache_dtype": (settings.kv_cache_dtype not in (None, "auto"), "has_kv_cache_dtype"),
        "enable_prefix_caching": (settings.enable_prefix_caching, "prefix_caching_variable"),
        "enable_chunked_prefill": (settings.enable_chunked_prefill, "has_prefill_chunking"),
        "max_model_len auto": (settings.max_model_len == AUTO_FIT, "fits_context_to_pool"),
        "quantization compressed-tensors": (
            settings.quantization == "compressed-tensors",
            "has_compressed_tensors",
        ),
    }
    for what, (is_asked, trait) in needs.items():
        if is_asked and not getattr(launch_traits(version), trait):
            _refuse(f"TGI {version} has no {what}: it needs {first_release_with(trait)} or later.")


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"{cause.strip()} Change or remove the setting.")


def with_setting_names(words: Sequence[str]) -> list[str]:
    """TGI's flags under the names of our settings. Other words stay as they are."""
    split: list[str] = []
    for word in words:
        try:
            parts = shlex.split(word.replace("\\\n", " ")) if f"{_LAUNCHER} " in word else [word]
        except ValueError as error:
            raise InputError(f"Cannot read the launcher's line: {error}.") from error
        for part in parts:
            split += part.split("=", 1) if re.match(r"--[\w-]+=", part) else [part]
    ours: list[str] = []
    for before, word in zip(["", *split], split, strict=False):
        if (before, word) in _OUR_WORDS:
            ours[-1:] = _OUR_WORDS[before, word]
        elif not word.endswith(_LAUNCHER):
            ours.append(_OUR_FLAGS.get(word, word))
    return ours


def with_every_setting(request: Request) -> Request:
    """A setting may hide among the flags, or in the variable that stands for its flag."""
    variables = [
        pair for pair in given_options((), request.env).items() if pair[0] in FLAGS.values()
    ]
    engine = get_engine(request.engine)
    from_env = engine.parse_command([word for pair in variables for word in pair])
    line = engine.parse_command([request.model, *request.extra_args])
    settings = from_env.settings | request.settings.given() | line.settings
    # As flags, vLLM's further arguments get a warning, so that one request can serve both engines.
    further = [name for name in settings if name in FORMER_FLAGS or name not in SETTING_NAMES]
    flags = [f"--{name.replace('_', '-')}" for name in further if settings.pop(name) is not False]
    return parse_request(
        dict(request) | {"settings": settings, "extra_args": [*line.extra_args, *flags]},
        [request.engine],
    )
